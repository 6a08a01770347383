"""A place that cannot be written is refused before the work whose result goes there."""

import pytest

from moeval.store.references import Store
from moeval.util.errors import BadInput
from moeval.util.files import require_writable, require_writable_folder

READ_ONLY = "/proc/self"  # for root too


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "file").write_text("kept")
    (tmp_path / "dangling").symlink_to("nowhere")
    return tmp_path


@pytest.mark.parametrize("name", ["file", "new", "new/deeper/new", "new/../file"])
def test_asking_changes_nothing(folder, name):
    before = tree(folder)
    require_writable(folder / name)
    require_writable_folder(folder / "new" / "deeper")
    Store(folder / "references").require_writable("task")
    assert tree(folder) == before


@pytest.mark.parametrize("require", [require_writable, require_writable_folder])
@pytest.mark.parametrize("name", ["file/x", "file/x/y", "dangling/x", f"{READ_ONLY}/x", "new/" + "x" * 300, "x" * 300])
def test_a_place_that_cannot_be_written_is_named(folder, require, name):
    before = tree(folder)
    with pytest.raises(BadInput, match=f"cannot write {folder / name}: "):
        require(folder / name)
    assert tree(folder) == before


def test_a_file_and_a_folder_do_not_stand_in_for_each_other(folder):
    with pytest.raises(BadInput, match="is a folder"):
        require_writable(folder)
    with pytest.raises(BadInput, match="Not a directory"):
        require_writable_folder(folder / "file")


@pytest.mark.parametrize(
    ("name", "target"),
    [("task.yaml", f"{READ_ONLY}/status"), ("evidence", READ_ONLY), ("evidence/task", READ_ONLY), (".task.lock", ".")],
)
def test_a_store_needs_every_place_that_a_record_writes_to(tmp_path, name, target):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).symlink_to(target)
    with pytest.raises(BadInput, match="cannot write"):
        Store(tmp_path).require_writable("task")


def test_the_folders_own_lock_is_tried_too(tmp_path):
    (tmp_path / ".refresh.lock").mkdir()
    with pytest.raises(BadInput, match=r"cannot write .*refresh\.lock"):
        Store(tmp_path).require_writable("gsm8k")
