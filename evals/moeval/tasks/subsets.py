"""Seeded subsets of a task's items. A smaller subset always lies inside a larger one."""

import hashlib
import math
from collections.abc import Mapping

from moeval.formats.item_ids import in_file_order


def _shuffled(leaf: str, size: int) -> list[str]:
    # By hash, which unlike `random.shuffle` is the same in every Python.
    return sorted((f"{leaf}/{row}" for row in range(size)), key=lambda id_: hashlib.sha256(id_.encode()).digest())


def proportional(sizes: Mapping[str, int], count: int) -> list[str]:
    """One item of every leaf first, then each leaf in proportion to its size."""
    places = [(rank / size, id_) for leaf, size in sizes.items() for rank, id_ in enumerate(_shuffled(leaf, size))]
    return in_file_order(id_ for _, id_ in sorted(places)[:count])


def equal_per_leaf(sizes: Mapping[str, int], count: int) -> list[str]:
    """TensorRT-LLM's rule: the same number from every leaf, rounded up."""
    each = math.ceil(count / len(sizes))
    return in_file_order(id_ for leaf, size in sizes.items() for id_ in _shuffled(leaf, size)[:each])
