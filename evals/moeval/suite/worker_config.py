"""What the controller reads from disk for those who run the cases, so that a remote worker needs none of its files."""

import pytest

from moeval.formats.session import Call
from moeval.suite.lists import Entry
from moeval.util.schema import Frozen


class WorkerConfig(Frozen):
    listed: list[Entry] = []
    waived: list[Entry] = []
    past_seconds: dict[str, float] = {}
    reusable: dict[str, list[Call]] = {}


WORKER_CONFIG = pytest.StashKey[WorkerConfig]()


def worker_config_of(config: pytest.Config) -> WorkerConfig:
    if WORKER_CONFIG not in config.stash:
        config.stash[WORKER_CONFIG] = WorkerConfig.model_validate_json(
            getattr(config, "workerinput", {}).get("moeval", "{}")
        )
    return config.stash[WORKER_CONFIG]
