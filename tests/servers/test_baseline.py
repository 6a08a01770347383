"""One real llama.cpp server against another, on canary-chat's probes."""

import json

import pytest

from moeval import Server, Task, canary, gate
from moeval.canary import chat
from moeval.engines.checkpoint import Model
from moeval.engines.server.process import serve
from moeval.gate.case import Case
from moeval.gate.driving import measure
from moeval.refresh import baseline, self_recorded
from moeval.report.terminal import render
from servers import launch, qwen3_gguf

pytestmark = launch.needs_llama

EXPERTS = json.loads((chat.CHECKPOINT / "config.json").read_text())["num_experts_per_tok"]


def running(folder, precision, *flags):
    gguf = qwen3_gguf.convert(chat.CHECKPOINT, folder / "canary-chat.gguf", precision)
    return serve(launch.llama(gguf, *flags, cache=precision, context=1024).settings["command"], folder / "log", 120)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Its probes are recorded once, and its consistency check, which takes minutes, is left out."""
    record, recorded = self_recorded.record, []

    def once(*arguments):
        recorded[:] = recorded or [record(*arguments)]
        return recorded[0]

    def unchecked(case, checkpoint, task, row, progress):
        return measure(case, checkpoint, [], progress, strict=True)

    with running(tmp_path_factory.mktemp("old"), "f16") as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_recorded, "record", once)
        patch.setattr(baseline, "_consistent_run", unchecked)
        yield baseline.BaselineServer(server.url)


@pytest.mark.parametrize(("experts", "outcome"), [(EXPERTS, "PASS"), (EXPERTS - 1, "REGRESSION")])
def test_other_kernels_pass_and_an_expert_too_few_fails(old, tmp_path, experts, outcome):
    with running(tmp_path, "bf16", "--override-kv", f"qwen3moe.expert_used_count=int:{experts}") as new:
        engine, tasks = Server(url=new.url, concurrency=4), (Task(chat.TASKS[0]),)
        case = Case(Model(name=chat.NAME), engine, tasks, None, canary.REFERENCES, checks=("drift",), baseline=old)
        result = gate.check(case)
    print(render(result))
    assert result.outcome == outcome
