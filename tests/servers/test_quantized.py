"""canary-chat with quantised attention on a real vLLM, whose CPU build runs quantised experts only with AMX."""

import pytest

from moeval import Task, Transformers, gate
from moeval.canary import chat
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.refresh import recording
from moeval.refresh.replacing import Options
from moeval.report.terminal import render
from moeval.util.errors import EngineError
from quantized.checkpoints import quantized
from servers import launch


@launch.needs_vllm
@launch.takes_long
@pytest.mark.parametrize("scheme", ["ct-w8a8", "modelopt-fp8"])
def test_vllm(tmp_path, scheme):
    folder, tasks = quantized(chat.NAME, scheme, experts=False).folder, (Task(*chat.TASKS, samples=64),)
    model, references = Model(name=f"{chat.NAME}-{scheme}", path=folder), tmp_path / "references"
    recording.refresh(Case(model, Transformers(), tasks, references=references), Options(longest_probe=512))
    engine, checks = launch.vllm(folder, log=tmp_path / "log"), ("score", "paired", "drift")
    try:
        result = gate.check(Case(model, engine, tasks, references=references, checks=checks))
    except EngineError:
        if "_C::static_scaled_fp8_quant() expected at most 0" in (tmp_path / "log").read_text():
            pytest.skip("on this CPU, vLLM's build has only a stub for its FP8 quantiser")
        raise
    print(render(result))
    assert result.outcome == "PASS"
    assert {drift.phase for task in result.tasks.values() for drift in task.drift} == {"prefill", "decode"}
