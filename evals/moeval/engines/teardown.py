"""Gives a model's memory back when its session ends, even if someone still holds the session."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Holder = TypeVar("Holder")


@contextmanager
def released(holder: Holder) -> Iterator[Holder]:
    try:
        yield holder
    finally:
        vars(holder).clear()
        gc.collect()
        torch.cuda.empty_cache()
