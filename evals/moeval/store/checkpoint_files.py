"""`evidence/checkpoints/`: the probes that a checkpoint's rows share. Each file is named after its content."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from moeval.util.errors import BadInput, EngineError
from moeval.util.files import read_bytes

if TYPE_CHECKING:
    from moeval.formats.checkpoint_probes import Packed

FOLDER = "evidence/checkpoints"
_DIGITS = 16


def slug(model: str) -> str:
    return re.sub(r"[^\w-]+", "-", model, flags=re.ASCII).strip("-")[-80:]


def name(model: str, part: str, content: bytes) -> str:
    """Relative to the references folder. `part` is `probes`, or a calibration's dtype."""
    return f"{FOLDER}/{slug(model)}.{part}.{hashlib.sha256(content).hexdigest()[:_DIGITS]}.npz"


def read(path: Path, location: str) -> "Packed":
    from moeval.formats.arrays import MAX_BYTES
    from moeval.formats.checkpoint_probes import Packed

    if not path.is_file():
        raise EngineError(f"{location}: its probes file {path} is lost; restore it or refresh the row")
    content = read_bytes(path, MAX_BYTES)
    if not path.stem.endswith(hashlib.sha256(content).hexdigest()[:_DIGITS]):
        raise BadInput(
            f"{location}: its probes file {path} is truncated, corrupt or edited; restore it or refresh the row"
        )
    return Packed(content, str(path))


def stored(folder: Path, model: str, part: str) -> Iterator["Packed"]:
    """Those that are whole. A refresh records anew what it does not find."""
    for path in sorted((folder / FOLDER).glob(f"{slug(model)}.{part}.*.npz")):
        try:
            yield read(path, "")
        except (BadInput, EngineError):
            continue


def remove_unused(folder: Path, paths: Iterable[Path]) -> None:
    if paths := list(paths):
        rows = b"".join(file.read_bytes() for file in folder.glob("*.yaml") if file.is_file())
        for path in paths:
            if path.suffix == ".npz" and path.name.encode() not in rows:
                path.unlink(missing_ok=True)
