"""Reading the YAML that users write, and writing files whole."""

import os
import uuid
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from moeval.errors import BadInput, first_line


def yaml_codec() -> YAML:
    """Round-trips comments and quotes, in TensorRT-LLM's indentation."""
    codec = YAML()
    codec.preserve_quotes = True
    codec.width = 4096
    codec.indent(mapping=2, sequence=4, offset=2)
    return codec


def read_yaml(path: Path) -> Any:
    try:
        return yaml_codec().load(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text") from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise BadInput(f"{path}{line}: not valid YAML: {' '.join(problem.split()):.160}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a run after a crash, sees the old file or the new one."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
