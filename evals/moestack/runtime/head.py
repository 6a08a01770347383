"""The model's last product, which can leave its float32 sums unrounded."""

import torch

from moestack.twins.products import linear


class Head(torch.nn.Linear):
    unrounded = False  # a switch and not an argument, so that a `setup` that wraps this module still works

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.unrounded or hidden.dtype == torch.float32:
            return linear(hidden, self.weight)
        if hidden.is_cuda:
            return torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        return linear(hidden.float(), self.weight.float())
