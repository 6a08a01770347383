"""One step's tokens on the device, and where their keys and values lie."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Inputs:
    """What the model and the attention kernel read."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    slots: torch.Tensor  # [rows]; a row's place in the KV cache, or −1 for padding
    starts: torch.Tensor  # [sequences + 1]; each sequence's first row
    lengths: torch.Tensor  # [sequences]; with this step's tokens
    block_tables: torch.Tensor  # [sequences, blocks]
    decodes: int  # the leading sequences, which have one row each
