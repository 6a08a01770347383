"""Named scratch buffers that all layers share, in eager runs and in graphs."""

import math

import torch


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffers: dict[str, torch.Tensor] = {}
        self._captured: dict[int, torch.Tensor] = {}

    def get(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """An uninitialised tensor, good until the next call with the same name."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self.buffers or len(self.buffers[name]) < size:
            self.buffers[name] = torch.empty(size, dtype=torch.uint8, device=self.device)
        buffer = self.buffers[name]
        if buffer.is_cuda and torch.cuda.is_current_stream_capturing():
            # A graph holds the address only. This keeps the memory its own, should the name move to a larger buffer.
            self._captured[buffer.data_ptr()] = buffer
        return buffer[:size].view(dtype).view(shape)
