import shlex
import shutil
import subprocess

import pytest

from moeval.cli.init import init
from moeval.util.errors import BadInput
from moeval.util.yamlfile import read_yaml


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_init_can_be_repeated_and_overwrites_nothing(tmp_path):
    init(tmp_path)
    written = contents(tmp_path)
    assert tmp_path / "references" / "canary_math.yaml" in written
    init(tmp_path)
    assert contents(tmp_path) == written

    shutil.rmtree(tmp_path / "tests")
    (tmp_path / "references" / "canary_math.yaml").write_text("mine")
    edited = contents(tmp_path)
    with pytest.raises(BadInput, match=r"canary_math\.yaml exists"):
        init(tmp_path)
    assert contents(tmp_path) == edited


def test_the_workflow_passes_on_a_cpu_and_fails_once_a_case_skips(project):
    init(project.path)
    steps = read_yaml(project.path / ".github/workflows/moeval-nightly.yml")["jobs"]["accuracy"]["steps"]
    [(_, *arguments)] = (shlex.split(step["run"]) for step in steps if step.get("id") == "night")
    result = project.run(*arguments)
    result.assert_outcomes(passed=2, deselected=1)
    assert result.ret == pytest.ExitCode.OK

    with (project.path / "tests/accuracy/test_moe_accuracy.py").open("a") as file:
        file.write("\n    @pytest.mark.gpu\n    def test_mine(self, gate): ...\n")
    assert project.run(*arguments).ret == pytest.ExitCode.TESTS_FAILED


def test_make_nightly_is_strict_and_reads_the_waives(pytestconfig):
    command = ["make", "--dry-run", "--assume-old=setup", "nightly"]
    recipe = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True).stdout
    assert "--moeval-strict --moeval-waives=tests/accuracy/waives.txt" in recipe


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_our_workflows_and_the_one_that_init_writes_pass_actionlint(tmp_path, pytestconfig):
    init(tmp_path)
    workflows = [file for root in (pytestconfig.rootpath, tmp_path) for file in root.glob(".github/workflows/*.yml")]
    assert len(workflows) >= 4
    linted = subprocess.run(["actionlint", *workflows], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (linted.stdout, linted.returncode) == ("", 0)
