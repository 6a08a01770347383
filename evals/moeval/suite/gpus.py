"""Which GPUs this process may use. Asking nvidia-smi, unlike asking torch, leaves CUDA untouched."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import pytest

from moeval.util.errors import BadInput, EngineError, Unavailable

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,compute_cap,name", "--format=csv,noheader,nounits"]
_NO_GPU = (6, 9, 12)  # its exit statuses for no device, no driver and no library, as in a GPU image on a CPU host


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    memory_gb: float
    sm: int
    selector: str  # its entry in CUDA_VISIBLE_DEVICES


@dataclass(frozen=True)
class GpuRequest:
    count: int = 1
    memory_gb: float = 0
    min_sm: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.count, int) and self.count > 0 and self.memory_gb >= 0 and self.min_sm >= 0):
            raise TypeError

    def met_by(self, gpu: Gpu) -> bool:
        return gpu.memory_gb >= self.memory_gb and gpu.sm >= self.min_sm

    def lacking(self, gpus: Sequence[Gpu]) -> str | None:
        if sum(map(self.met_by, gpus)) >= self.count:
            return None
        wanted = f"{self.count} GPUs" if self.count > 1 else "a GPU"
        wanted += f" with {self.memory_gb:g} GB" if self.memory_gb else ""
        wanted += f" of sm{self.min_sm} or later" if self.min_sm else ""
        found = ", ".join(f"{gpu.name} ({gpu.memory_gb:.0f} GB, sm{gpu.sm})" for gpu in gpus)
        return f"needs {wanted}; found {found or 'none'}"


def require(requested: GpuRequest, gpus: Sequence[Gpu]) -> None:
    """Raises Unavailable if the cards are absent, and a plain EngineError if they cannot be listed."""
    if (lacking := requested.lacking(gpus)) is None:
        return
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not (gpus or hidden) and (listing := _listing()) and listing.returncode not in (0, *_NO_GPU):
        said = next(iter((listing.stdout + listing.stderr).strip().splitlines()), "no output")
        raise EngineError(f"needs a GPU, and nvidia-smi fails with status {listing.returncode}: {said}")
    raise Unavailable(lacking)


def request_of(item: pytest.Item) -> GpuRequest | None:
    """What satisfies all the test's `gpu` markers, its class's too."""
    try:
        requests = [astuple(GpuRequest(*mark.args, **mark.kwargs)) for mark in item.iter_markers("gpu")]
    except TypeError:
        raise BadInput("the gpu marker takes the numbers count (1 or more), memory_gb and min_sm") from None
    return GpuRequest(*map(max, zip(*requests, strict=True))) if requests else None


def visible() -> list[Gpu]:
    """The GPUs inside CUDA_VISIBLE_DEVICES. As in CUDA, an entry that names none ends the list."""
    if (listing := _listing()) is None:
        return []
    by_index = {}
    for line in listing.stdout.splitlines() if listing.returncode == 0 else []:
        index, uuid, mebibytes, capability, name = map(str.strip, line.split(",", 4))
        memory_gb = int(mebibytes) * 2**20 / 1e9 if mebibytes.isdecimal() else 0  # unified memory has no figure
        by_index[index] = Gpu(uuid, name, memory_gb, int(capability.replace(".", "")), selector=uuid)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(by_index.values())
    chosen = {}
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        named = [gpu for index, gpu in by_index.items() if entry == index or (entry and gpu.uuid.startswith(entry))]
        if len(named) != 1:
            break
        chosen[named[0].uuid] = replace(named[0], selector=entry)
    return list(chosen.values())


def _listing() -> subprocess.CompletedProcess[str] | None:
    return subprocess.run(_QUERY, capture_output=True, text=True, check=False) if shutil.which(_QUERY[0]) else None
