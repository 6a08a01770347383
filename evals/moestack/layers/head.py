"""The model's last matmul, with its logits kept in float32."""

from typing import Any

import torch

from moestack.matmul import linear


class Float32Head:
    """Built before a `setup` runs, so it still has a weight if that replaces `lm_head`."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.weight = model.lm_head.weight.detach()

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.is_cuda:
            logits = torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        else:
            logits = linear(hidden.float(), self.weight.float())
        # The head under test has the last word wherever rounding cannot explain the difference.
        own = self.model.lm_head(hidden).float()
        return logits.where(own.isclose(logits, rtol=torch.finfo(hidden.dtype).eps, atol=0), own)
