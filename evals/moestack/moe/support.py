"""What each backend can serve, as pure functions."""

from dataclasses import dataclass

from moestack.errors import Refused

OWN = ("triton", "grouped", "vanilla")  # in order of preference
# Names from TensorRT-LLM's configurations. They work once something registers them with transformers.
FOREIGN = ("cutlass", "cutedsl", "deepgemm", "trtllm", "wideep")
_HOPPER_KERNELS = ("deepgemm", "sonicmoe")  # transformers fetches these through the `kernels` package


@dataclass(frozen=True)
class Machine:
    capability: tuple[int, int] | None = None  # of its GPUs; None on a CPU
    gpus: int = 0
    interpreter: bool = False  # whether Triton's is on
    packages: frozenset[str] = frozenset()  # of `triton` and `kernels`, those installed
    registered: frozenset[str] = frozenset()  # transformers' experts implementations


@dataclass(frozen=True)
class Workload:
    dtype: str
    hidden: int
    width: int
    fp8: bool = False
    stacked: bool = True


def obstacle(backend: str, work: Workload, machine: Machine) -> str | None:
    """Why `backend` cannot serve `work` here, or None if it can."""
    capability = machine.capability
    if backend == "vanilla":
        return None
    if not work.stacked:
        return "needs transforms.fuse_moe"
    if ":" in backend:
        return None
    if backend == "triton":
        return _triton_obstacle(work, machine)
    if backend != "grouped" and backend not in machine.registered:
        if backend in FOREIGN:
            return "is not installed; give your binding as moe_backend=package.module:function"
        known = ", ".join([*OWN, *sorted(machine.registered)])
        raise Refused(f"unknown moe_backend {backend!r}; there are {known}, and package.module:function")
    if work.fp8:
        return "has no FP8 path"
    if backend in _HOPPER_KERNELS:
        if capability is None or capability < (9, 0):
            return "needs a GPU of compute capability 9.0"
        if "kernels" not in machine.packages:
            return "is not installed: it needs the `kernels` package"
        if work.dtype != "bfloat16":
            return "needs bfloat16"
    if backend in ("grouped", "grouped_mm"):
        if capability is not None and capability < (8, 0):
            return "needs compute capability 8.0"
        if work.hidden % 8 or work.width % 8:
            return "needs sizes that 8 divides"
    return None


def _triton_obstacle(work: Workload, machine: Machine) -> str | None:
    if "triton" not in machine.packages:
        return "is not installed"
    if machine.capability is None:
        if not machine.interpreter:
            return "needs a CUDA GPU"
        if work.dtype == "bfloat16" or work.fp8:
            return "needs a CUDA GPU for bfloat16 and FP8, which Triton's interpreter does not compute faithfully"
        return None
    least = (8, 9) if work.fp8 else (8, 0)
    return f"needs compute capability {least[0]}.{least[1]}" if machine.capability < least else None


def capturable(backend: str, work: Workload, machine: Machine) -> bool:
    """Whether one of the built-in backends runs with no host synchronisation, as a CUDA graph requires."""
    if backend == "grouped":  # torch has one kernel for it here; elsewhere it loops on the host
        return work.dtype == "bfloat16" and machine.capability is not None and machine.capability[0] in (9, 10)
    return backend == "triton"
