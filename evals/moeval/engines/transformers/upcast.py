"""16-bit matmuls on a CPU that has no instructions for them.

torch sums such a matmul in float32 and rounds once. Upcasting the operands first does the same, four times as fast.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MATMULS = (torch.nn.functional.linear, torch._grouped_mm, torch.matmul, torch.Tensor.matmul)


class Upcast(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _MATMULS and args[0].dtype in (torch.bfloat16, torch.float16):
            wide = (part.float() if torch.is_tensor(part) and part.is_floating_point() else part for part in args)
            return func(*wide, **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


def for_prefill(tokens: torch.Tensor) -> AbstractContextManager[Any]:
    """A decode step has too few rows to repay upcasting the weights."""
    slow = tokens.is_cpu and tokens.shape[1] > 1 and not torch.cpu._is_avx512_bf16_supported()
    return Upcast() if slow else nullcontext()
