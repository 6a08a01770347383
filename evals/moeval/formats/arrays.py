"""A JSON header and named arrays in one .npz file, which runs no code when it is opened."""

import io
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np

from moeval.util.errors import BadInput, first_line
from moeval.util.schema import M, Versioned, parse_json

MAX_BYTES = 64 * 2**20  # packed or not


def pack(header: Versioned, arrays: Mapping[str, np.ndarray]) -> bytes:
    file, text = io.BytesIO(), np.frombuffer(header.model_dump_json().encode(), np.uint8)
    np.savez_compressed(file, header=text, **arrays)  # type: ignore[arg-type]
    return file.getvalue()


def unpack(schema: type[M], content: bytes, where: str) -> tuple[M, dict[str, np.ndarray]]:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(content), allow_pickle=False) as file:
            if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES // 2**20} MB")
            arrays = dict(file)
        return parse_json(schema, arrays.pop("header").tobytes(), where), arrays
    except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, EOFError, MemoryError) as error:
        raise BadInput(f"{where} is truncated or corrupt: {first_line(error)}") from None


def coarse(name: str, values: np.ndarray, levels: int) -> dict[str, np.ndarray]:
    """Each row is rounded to `levels` on each side of zero, and has its own scale."""
    scales = (np.abs(values).max(-1, keepdims=True) / levels).astype(np.float16).clip(1e-7)
    return {name: np.round(values / scales).clip(-127, 127).astype(np.int8), f"{name}.scales": scales}


def restored(name: str, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    return arrays[name] * arrays[f"{name}.scales"].astype(np.float32)
