"""The model's last product, which can leave its float32 sums unrounded."""

import torch

from moestack.twins.products import linear


class Head(torch.nn.Linear):
    unrounded = False  # a switch and not an argument, so that what a `setup` patches here is still called

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.unrounded or hidden.dtype == torch.float32:
            return linear(hidden, self.weight, self.bias)
        if hidden.is_cuda:
            logits = torch.mm(hidden, self.weight.T, out_dtype=torch.float32)
        else:
            logits = linear(hidden.float(), self.weight.float())
        return logits if self.bias is None else logits + self.bias
