"""What docs/engines.md shows is what runs."""

import re
from pathlib import Path

import pytest

from moeval import Server, Task, gate
from moeval.engines.server.config import ServerConfig
from moeval.engines.stack import autodeploy
from moeval.formats.result import Outcome
from unit.engines.cases import case

ROOT = Path(__file__).parents[3]
MANUAL = (ROOT / "docs/engines.md").read_text()


def example(holding):
    [code] = [block for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if holding in block]
    return code


@pytest.mark.usefixtures("few_probes")
def test_the_engine_of_ones_own_passes_the_canarys_references():
    names = {}
    exec(example("class Naive("), names)
    choice = gate.check(case(names["Naive"](dtype="float32"), ROOT / "references"))
    assert (choice.outcome, len(choice.tasks["canary_choice"].drift)) == (Outcome.PASS, 1)
    math = case(names["Naive"](), ROOT / "references", Task("canary_math", items=["canary_math/0"]), checks=("paired",))
    [change] = gate.check(math).tasks["canary_math"].changes
    assert change.new_score == change.old_score == 1


def test_the_four_recipes_are_valid():
    servers = []
    exec(
        example("llama-server -m"),
        {"MODEL": "org/model", "Server": lambda **settings: servers.append(Server(**settings))},
    )
    assert ["{port}" in server.settings["command"] for server in servers] == [True] * 4


@pytest.mark.parametrize("name", ["test_two_gpus", "test_vllm"])
def test_a_recipe_for_two_gpus_leases_two(name):
    names = {"MODEL": "org/model", "pytest": pytest}
    exec(example(f"def {name}("), names)
    assert [mark.kwargs for mark in names[name].pytestmark if mark.name == "gpu"] == [{"count": 2}]


def test_every_server_setting_and_ignored_key_is_listed():
    names = [*ServerConfig.model_fields, *autodeploy.IGNORED, *autodeploy.IGNORED_TRANSFORMS]
    assert [name for name in names if f"`{name}`" not in MANUAL] == []
