import json
import random

import pytest

from moeval.store.results import find_nights
from moeval.suite import shards


@pytest.mark.parametrize("seed", range(5))
def test_shards_hold_every_test_once_and_differ_by_less_than_a_test(seed):
    chance = random.Random(seed)
    seconds = {f"test{index}": chance.lognormvariate(3, 1) for index in range(60)}
    tests = list(seconds)
    split = shards.split(tests, seconds, 4)
    loads = [sum(seconds[test] for test in shard) for shard in split]
    assert sorted(test for shard in split for test in shard) == sorted(tests)
    assert max(loads) - min(loads) < sorted(seconds.values())[30]
    assert shards.split(chance.sample(tests, 60), seconds, 4) == split


def test_shards_follow_past_durations_and_merge_into_one_night(project):
    project.cases(a={}, b={}, c={}, d={})
    project.run("--moeval-out=results")
    [manifest] = (project.path / "results").glob("*/*/session.json")
    past = json.loads(manifest.read_text())
    for case, summary in past["briefs"].items():
        summary["seconds"] = 600 if case.endswith("[c]") else 10
    manifest.write_text(json.dumps(past))

    project.run("--moeval-out=results", "--moeval-night=tonight", "--moeval-shard=1/2")
    assert project.names_run() == ["c"]
    assert project.statuses() == dict.fromkeys("abd", "NOT RUN") | {"c": "PASS"}
    nights = find_nights(project.path / "results")
    assert nights[-1].problems() == ["shard 2/2 left no results"]
    assert shards.past_seconds(nights)["test_model.py::TestModel::test_it[c]"] == 600

    project.run("--moeval-out=results", "--moeval-night=tonight", "--moeval-shard=2/2")
    assert project.names_run() == ["a", "b", "d"]
    assert project.statuses() == dict.fromkeys("abcd", "PASS")
    assert find_nights(project.path / "results")[-1].problems() == []


def test_a_shard_may_be_empty_or_all_waived_while_another_has_something_to_judge(project):
    project.cases(a={}, b={"do": "measure"})
    it = "test_model.py::TestModel::test_it"
    project.pytester.maketxtfile(first=f"{it}[a] SKIP", both=f"{it} SKIP")

    def status(shard, *options):
        return project.run("--moeval-strict", f"--moeval-shard={shard}/3", *options).ret

    assert [status(1, "--moeval-waives=first.txt"), status(3), status(3, "-n", "1")] == [0, 0, 0]
    assert [status(1, "--moeval-waives=both.txt"), status(2, "--moeval-no-reference")] == [1, 1]
