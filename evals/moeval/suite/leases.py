"""GPU leases among all pytest processes on a host. They are file locks, so a killed holder's lease ends with it."""

import fcntl
import hashlib
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from moeval.suite.gpus import Gpu, GpuRequest
from moeval.util.errors import BadInput

_POLL_SECONDS = 0.1


@contextmanager
def lease(gpus: Sequence[Gpu], requested: GpuRequest, cases_per_gpu: int = 1) -> Iterator[list[Gpu]]:
    """Wait for `need.count` of `gpus`. They are taken all at once or not at all, so no two cases deadlock."""
    fitting = sorted(filter(requested.met_by, gpus), key=lambda gpu: (gpu.memory_gb, gpu.sm, gpu.uuid))
    queue = hashlib.sha256(" ".join(gpu.uuid for gpu in fitting).encode()).hexdigest()[:16]
    with ExitStack() as held:
        # Only the head of the queue takes cards, or a stream of small cases would starve a large one.
        with _lock(f"queue-{queue}", fcntl.LOCK_EX):
            while not (taken := _take(fitting, requested, cases_per_gpu, held)):
                time.sleep(random.SystemRandom().uniform(0, _POLL_SECONDS))
        yield taken


def _take(gpus: Sequence[Gpu], requested: GpuRequest, cases_per_gpu: int, held: ExitStack) -> list[Gpu]:
    taken: list[Gpu] = []
    for seat in range(cases_per_gpu):  # every card's first seat before any card's second
        for gpu in gpus:
            shared = cases_per_gpu > 1 and requested.memory_gb <= gpu.memory_gb / cases_per_gpu
            if len(taken) < requested.count and gpu not in taken:
                with suppress(BlockingIOError), ExitStack() as locks:
                    locks.enter_context(_lock(gpu.uuid, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB))
                    locks.enter_context(_lock(f"{gpu.uuid}-{seat}", fcntl.LOCK_EX | fcntl.LOCK_NB))
                    held.push(locks.pop_all())
                    taken.append(gpu)
    if len(taken) == requested.count:
        return taken
    held.close()
    return []


@contextmanager
def _lock(name: str, operation: int) -> Iterator[None]:
    # Not the temporary folder: CI jobs and Slurm give each job its own, and the GPUs are the host's.
    path = Path(os.environ.get("MOEVAL_LOCKS", "/tmp")) / f"moeval-{name}.lock"
    try:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            path.chmod(0o444)  # other users lock it too, and reading is enough for that
        file = path.open("rb")
    except OSError as error:  # the folder is not made here: a mistyped one would give locks that no one else sees
        raise BadInput(f"cannot lease GPUs in {path.parent} (MOEVAL_LOCKS): {error.strerror}") from None
    with file:
        fcntl.flock(file, operation)
        yield
