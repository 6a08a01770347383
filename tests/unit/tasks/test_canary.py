import itertools
from pathlib import Path

import pytest

from moeval import canary
from moeval.canary import problems, tasks

REFERENCES = Path(__file__).parents[3] / "references"


def contents(folder):
    files = [*folder.glob("canary_*.yaml"), *folder.glob("evidence/canary_*/*")]
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_the_package_ships_the_repositorys_references():
    assert contents(canary.REFERENCES) == contents(REFERENCES) != {}


def test_the_checkpoint_is_under_8_mb():
    assert 0 < sum(file.stat().st_size for file in canary.CHECKPOINT.iterdir()) < 8e6


@pytest.mark.parametrize(
    ("name", "make"), [("canary_math", problems.math_problem), ("canary_choice", problems.choice_problem)]
)
def test_no_test_question_is_repeated_or_trained_on(name, make):
    held_out = {doc["question"] for doc in tasks.splits(name)["test"]}
    assert len(held_out) == 2048
    assert held_out.isdisjoint(doc["question"] for doc in itertools.islice(problems.problems(make, "train"), 20_000))
