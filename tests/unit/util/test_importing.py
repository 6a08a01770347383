import sys

import pytest

from moeval.util.errors import BadInput
from moeval.util.importing import make_importable, resolve


@pytest.fixture(autouse=True)
def in_a_folder_that_is_not_on_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


def test_a_module_and_a_package_in_the_current_folder_resolve(tmp_path):
    (tmp_path / "mine_too").mkdir()
    (tmp_path / "mine_too/inner.py").write_text("class Kernel: tile = 64")
    (tmp_path / "mine.py").write_text("tile = 32")
    assert (resolve("mine_too.inner:Kernel.tile", "kernel"), resolve("mine:tile", "kernel")) == (64, 32)
    assert sys.path.count(str(tmp_path)) == 1


def test_no_folder_is_added_unless_a_name_needs_it(tmp_path):
    (tmp_path / "mine.py").touch()
    before = list(sys.path)
    make_importable(["mine", "json:loads", "absent:fn", "http://mine:8000", "mine:8000", 3, None])
    assert sys.path == before


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("absent:fn", "", "No module named 'absent'"),
        ("mine:fn", "", "no attribute 'fn'"),
        ("mine:fn", "def fn(:", "mine.py, line 1"),
        ("mine:fn", "import not_installed", "No module named 'not_installed'"),
        ("mine.py:fn", "", "not a package"),
        ("./mine:fn", "", "invalid format"),
    ],
)
def test_a_name_that_does_not_load_is_bad_input_with_its_cause(tmp_path, name, source, cause):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(BadInput, match=f"cannot load kernel .*{cause}"):
        resolve(name, "kernel")
