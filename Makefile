PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when first imported, and once: the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-quick test-lowest lint gpu-check gpu-rehearsal

train: .venv/installed
	$(BIN)/torchrun --nproc-per-node 2 -m vktrain train quickstart shadow=twin precision=bf16

test-quick: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow"

test: .venv/installed
	$(BIN)/pytest -n 2

# The lowest versions that pyproject.toml admits, on Python 3.10. It needs uv, and fetches a CUDA build of torch.
LOWEST := .venv-lowest/bin/python
test-lowest:
	uv venv --clear --seed --python 3.10 .venv-lowest
	uv pip install --python $(LOWEST) --resolution lowest-direct -e '.[accelerate,deepspeed,tensorboard,wandb]'
	uv pip install --python $(LOWEST) build hypothesis markdown-it-py pytest pytest-xdist tomli zstandard
	$(LOWEST) -m pytest -n 2 -p tests.compatibility.lowest
	uv pip install --python $(LOWEST) --upgrade-package accelerate accelerate s3fs transformers
	$(LOWEST) -m pytest -n 2 -p tests.compatibility.lowest @.venv-lowest/put-off

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs a GPU, and a CUDA build of torch. For some of its parts: make gpu-check PARTS="shadow peers"
gpu-check: .venv/installed
	$(BIN)/python benchmarks/gpu_check.py $(PARTS)

gpu-rehearsal: .venv/installed
	$(BIN)/python benchmarks/gpu_check.py --rehearse --out runs/gpu-rehearsal $(PARTS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	touch $@
