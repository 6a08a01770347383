"""What the controller reads from disk for those who run the cases, so that a remote worker needs none of its files."""

import pytest

from moeval.report.records import Call
from moeval.schema import Frozen
from moeval.suite.lists import Entry


class Orders(Frozen):
    listed: list[Entry] = []
    waived: list[Entry] = []
    past_seconds: dict[str, float] = {}
    reusable: dict[str, list[Call]] = {}


ORDERS = pytest.StashKey[Orders]()


def orders_of(config: pytest.Config) -> Orders:
    if ORDERS not in config.stash:
        config.stash[ORDERS] = Orders.model_validate_json(getattr(config, "workerinput", {}).get("moeval", "{}"))
    return config.stash[ORDERS]
