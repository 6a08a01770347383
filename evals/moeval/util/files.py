"""Reading files within a limit, and writing them whole."""

import codecs
import gzip
import io
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moeval.util.errors import BadInput

_PIECE_BYTES = 2**18


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = None if path.stat().st_size > limit else _read_within(file, limit)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if content is None:
        raise BadInput(f"{path} is larger than the limit of {limit // 2**20} MB")
    return content


def read_gzip(path: Path, limit: int, advice: str = "") -> bytes:
    try:
        with gzip.open(path) as file:
            content = _read_within(file, limit)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"{path} is truncated or corrupt{advice or f': {error}'}") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if content is None:
        raise BadInput(f"{path} unpacks to more than the limit of {limit // 2**20} MB")
    return content


def _read_within(file: io.BufferedIOBase, limit: int) -> bytes | None:
    """In pieces, since `read(limit)` reserves the whole limit before it reads."""
    content = io.BytesIO()
    while content.tell() <= limit and (piece := file.read(_PIECE_BYTES)):
        content.write(piece)
    return content.getvalue() if content.tell() <= limit else None


def read_text(path: Path, limit: int) -> str:
    return read_verbatim(path, limit).replace("\r\n", "\n")


def read_verbatim(path: Path, limit: int) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None


def rewrite_text(path: Path, text: str, limit: int) -> None:
    """For a file that people keep: it holds on to its BOM and line ends, and a link to it stays a link."""
    before = read_bytes(path, limit) if path.exists() else b""
    if 2 * before.count(b"\r\n") > before.count(b"\n"):
        text = text.replace("\n", "\r\n")
    content = text.encode("utf-8-sig" if before.startswith(codecs.BOM_UTF8) else "utf-8")
    if len(content) > limit:
        raise BadInput(f"cannot write {path}: it would be larger than the limit of {limit // 2**20} MB")
    write_atomically(link_target(path), content)


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a run after a crash, sees the old file or the new one."""
    with writing(path):
        _replace(path, content)


def require_writable(path: Path) -> None:
    """Fails now where `write_atomically` would fail later, and leaves nothing behind."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise BadInput(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'not a regular file'}")
        _try_writing(path)


def require_writable_folder(folder: Path) -> None:
    """The same, for a folder that will get files and need not exist yet."""
    with writing(folder):
        _try_writing(folder / "trial")


def link_target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _try_writing(path: Path) -> None:
    """Permission bits miss read-only mounts and full disks. Missing folders are made apart, where nobody uses them."""
    existing = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    names = [name for name in path.absolute().relative_to(existing).parts if name != ".."]
    with tempfile.TemporaryDirectory(prefix=".", dir=existing) as scratch:
        _replace(Path(scratch, *names), b"\n")


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
