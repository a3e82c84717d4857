"""A pytest plugin for `make test-lowest`, which skips what the lowest versions cannot run.

transformers and s3fs need newer releases of four libraries than vktrain does. So the lowest of those are
tested first, and `pytest @.venv-lowest/put-off` then runs the tests that were skipped for lack of a library.
"""

import re
import sys
from pathlib import Path

import pytest

PUT_OFF = Path(sys.prefix, "put-off")
MISSING = re.compile(r"No module named '(transformers|s3fs|torchao)'|pip install s3fs|was found for torchao")
#: What a failure says if the test's oracle is newer, or if vktrain rightly refuses.
TOO_OLD = re.compile(r"'torch.optim' has no attribute 'Muon'|engine=fsdp needs a newer torch")
#: Parts of tests' names.
SKIPPED = {
    "[dtensor sgd]": "torch's own update is wrong, and the shadow says so",
    "[reentrant-autocast1]": "torch's own gradient is wrong, and the shadow says so",
    "[tensor sequence]": "torch does not clip a Partial gradient, and the shadow says so",
    "test_a_compiled_layer_is_one_graph": "torch has no grouped matmul",
    "the_activation_estimate_is_what_autograd_keeps": "the CPU's flash kernel has no grouped queries",
    "the_estimate_of_a_compiled_layer": "the CPU's flash kernel has no grouped queries",
    "the_rehearsal_of_gpu_check": "the CPU has no _scaled_mm for the mock",
    "one_ranks_fault_stops_all": "torchrun lists only the first rank that fails",
    "what_hf_download_has_fetched": "the client keeps no list of files",
    "a_capsule_holds_strides": "PyPI's torch leaves its build out of the version in its metadata",
    "the_run_directory_has_what_scripts_read": "PyPI's torch leaves its build out of the version in its metadata",
    "whichever_way_tf32_was_turned_on": "torch has only one way",
    "the_attention_kernel_that_runs_is_recorded": "the CPU's flash kernel, which the mock uses, has no grouped queries",
    "one_that_cannot_run_hides_no_other": "it runs engine=fsdp over gloo",
    "internals_are_used[torch]": "it asks for the newest torch",
    "a_plain_install_brings_every_package": "Python 3.10 does not know which distribution has a package",
    "every_state_that_a_kill_can_leave": "the pathlib of Python 3.10 does not call the functions that it patches",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason in (reason for part, reason in SKIPPED.items() if part in item.name):
            item.add_marker(pytest.mark.skip(reason))


def skipped_if_it_cannot_run(report):
    text = report.longreprtext if report.failed else ""
    if cause := MISSING.search(text) or TOO_OLD.search(text):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, cause[0])
    if MISSING.search(text):
        with PUT_OFF.open("a") as file:
            print(report.nodeid, file=file)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skipped_if_it_cannot_run((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skipped_if_it_cannot_run((yield))
