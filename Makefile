PYTHON ?= python3
BIN := .venv/bin
# Modules are compiled when first imported, and once: the tests start hundreds of interpreters.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-quick lint gpu-check gpu-rehearsal

train: .venv/installed
	$(BIN)/torchrun --nproc-per-node 2 -m vktrain train quickstart shadow=twin precision=bf16

test-quick: .venv/installed
	$(BIN)/pytest -n 2 -m "not slow"

test: .venv/installed
	$(BIN)/pytest -n 2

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
