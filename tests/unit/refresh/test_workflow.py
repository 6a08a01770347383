import shlex

import pytest

from moeval.suite import collecting
from moeval.util.yamlfile import read_yaml


@pytest.fixture
def workflow(pytestconfig):
    return read_yaml(pytestconfig.rootpath / ".github/workflows/refresh.yml")


@pytest.mark.slow
def test_the_default_tests_leave_out_what_is_waived_or_does_not_fit(workflow, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    arguments = shlex.split(workflow["on"]["workflow_dispatch"]["inputs"]["tests"]["default"])
    collected = collecting.collect([*arguments, "-p", "no:cacheprovider"], recording=True)
    skipped = {test.model: test.why for test in collected.unseen if test.skipped}
    assert "needs two GPUs" in skipped["canary"]
    assert "needs a GPU with 80 GB" in skipped["google/gemma-4-26B-A4B-it"]
    assert {case.model.name for _, case in collected.cases} & set(skipped) == {"canary"}


def test_recorded_rows_are_proposed_even_if_another_was_refused(workflow):
    steps = workflow["jobs"]["record"]["steps"]
    after = steps[[step.get("name") for step in steps].index("Record") + 1 :]
    assert all("!cancelled()" in part.get("if", "") for part in [*after, workflow["jobs"]["propose"]])
