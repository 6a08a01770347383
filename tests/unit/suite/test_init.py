import shutil
import subprocess

import pytest

from moeval.cli.init import init
from moeval.errors import BadInput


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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_our_workflows_and_the_one_that_init_writes_pass_actionlint(tmp_path, pytestconfig):
    init(tmp_path)
    workflows = [file for root in (pytestconfig.rootpath, tmp_path) for file in root.glob(".github/workflows/*.yml")]
    assert len(workflows) >= 4
    linted = subprocess.run(["actionlint", *workflows], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert (linted.stdout, linted.returncode) == ("", 0)
