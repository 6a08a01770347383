"""The examples in the README and the manual run, and its tables list what exists."""

import re
import shutil
from pathlib import Path

import pytest

from moestack.config import StackConfig
from moeval import Stack, Task, canary, gate
from moeval.engines.checkpoint import Model
from moeval.engines.stack.faults import CATALOG
from moeval.formats.task import TASK_SETTINGS
from moeval.gate.case import Case
from moeval.util.settings import flatten

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, holding):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block for block in blocks if holding in block]


@pytest.mark.usefixtures("few_probes")
def test_the_test_classes_run(pytester):
    classes = [code for page in ("README.md", "docs/writing-tests.md") for code in examples(page, "(AccuracySuite)")]
    pytester.makepyfile(**{f"test_{number}": code for number, code in enumerate(classes)})
    shutil.copytree(canary.REFERENCES, pytester.path / "references")
    result = pytester.runpytest_inprocess("--moeval-in-process", "-m", "not gpu")
    assert (result.ret, result.parseoutcomes()["passed"]) == (0, 3)


@pytest.mark.usefixtures("few_probes")
def test_the_kernel_of_ones_own_passes_and_fails_once_it_is_wrong(pytester):
    [code] = examples("docs/stack.md", "def my_experts")
    pytester.makepyfile(right=code, wrong=code.replace("weights.experts", "weights.experts - 1"))
    pytester.syspathinsert()

    def outcome(module):
        stack, tasks = Stack(moe_backend=f"{module}:my_experts"), (Task("canary_math"),)
        return gate.check(Case(Model(name="canary"), stack, tasks, None, canary.REFERENCES, checks=("drift",))).outcome

    assert (outcome("right"), outcome("wrong")) == ("PASS", "REGRESSION")


@pytest.mark.parametrize(
    ("page", "names"),
    [("stack", flatten(StackConfig().model_dump())), ("tasks", TASK_SETTINGS), ("detection", CATALOG)],
)
def test_every_setting_and_fault_is_listed(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if not re.search(f"`{re.escape(name)}[`=]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
