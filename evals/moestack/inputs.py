"""One step's tokens on the device, and where their keys, values and states lie."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

NO_SLOT = -1
SCAN_TERMS = 48  # float32 numbers that the recurrence's kernels hold for each token and head while they run


class Wave(NamedTuple):
    """Sequences that recurrent layers can run at once. One that starts from another's snapshot is in a later wave."""

    sequences: slice
    rows: slice
    stepwise: bool  # whether a state may be kept after any row, and not only at a block's edge or the chunk's end


class States(NamedTuple):
    """Where recurrent layers find their state, and keep it."""

    sources: torch.Tensor  # [sequences]; the slot that each starts from, or NO_SLOT at its first token
    targets: torch.Tensor  # [rows]; the slot for the state after each row, or NO_SLOT
    owners: torch.Tensor  # [rows]; each row's sequence
    waves: tuple[Wave, ...]


class Windowed(NamedTuple):
    """`slots` and `block_tables` in the pool of sliding layers. Blocks that have left the window are not valid."""

    slots: torch.Tensor
    block_tables: torch.Tensor


@dataclass(frozen=True)
class Inputs:
    """What the model and its kernels read."""

    tokens: torch.Tensor  # [rows]
    positions: torch.Tensor  # [rows]
    slots: torch.Tensor  # [rows]; a row's place in the KV cache, or −1 for padding
    starts: torch.Tensor  # [sequences + 1]; each sequence's first row
    lengths: torch.Tensor  # [sequences]; with this step's tokens
    block_tables: torch.Tensor  # [sequences, blocks]
    decodes: int  # the leading sequences, which have one row each
    windowed: Windowed | None = None  # None where sliding layers use the same blocks as the others
    states: States | None = None  # None without recurrent layers, and in a step that is all padding

    def seen_by(self, window: int | None) -> "Inputs":
        """With the slots and block tables of a layer that has this window."""
        return replace(self, **self.windowed._asdict()) if window and self.windowed else self
