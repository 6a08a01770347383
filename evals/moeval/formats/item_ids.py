"""An item is named by its leaf task and its row there, as in `mmlu_anatomy/3`."""

from collections.abc import Iterable


def split_id(item_id: str) -> tuple[str, int]:
    leaf, _, row = item_id.rpartition("/")
    return leaf, int(row)


def in_file_order(ids: Iterable[str]) -> list[str]:
    return sorted(set(ids), key=split_id)
