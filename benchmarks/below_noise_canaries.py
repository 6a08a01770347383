"""Healthy engines and faults below the noise on both canaries, each through the whole of `--quick`.

python benchmarks/below_noise_canaries.py stack      the settings of detection_plan.py, on a GPU if there is one
python benchmarks/below_noise_canaries.py servers    the programs that VLLM and LLAMA_SERVER name
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import typer

import detection_plan as plan
from below_noise_runs import ROOT, Saved
from moeval import Stack, Task, Transformers, canary, gate
from moeval.engines.checkpoint import Model
from moeval.formats.run import Run
from moeval.gate.case import Case
from moeval.util.errors import Unavailable

FAULTS = {
    "routed_scale=0.99": "routed_scale",
    "attention_scale=1.02": "attention_scale",
    "rope_base=0.9": "rope",
    "dead_expert_in_one_layer": "expert",
    "dead_expert": "expert",
    "top_k_short=1": "top_k",
    "wrong_activation": "activation",
    "bos_doubled": "bos",
    "bos_missing": "bos",
    "positions_in_bfloat16": "length",
}
OWN_FAULTS = {
    canary.NAME: {"window_short=1": "window", "garbage_past=512": "length"},
    canary.chat.NAME: {"renormalisation_lost": "renormalisation", "garbage_past=2048": "length"},
}

app = typer.Typer(add_completion=False)


def trial(model: str, name: str, engine: Any, fault: str | None = None, **about: Any) -> None:
    task, runs = Task(canary.DEFAULT_TASKS[model][0]), list[Run]()
    case = Case(Model(name=model), engine, (task,), references=ROOT / "references", checks=("quick",), fault=fault)
    try:
        result = gate.check(case, keep=runs.append)
    except Unavailable as error:
        print(f"{model}, {name}: not run: {error}", flush=True)
        return
    if not runs:
        print(f"{model}, {name}: not run: it has no row", flush=True)
        return
    checkpoint, [loaded] = gate.load(case)
    about |= {"asked": "--quick", "outcome": result.outcome, "device": runs[0].engine.device.partition(":")[0]}
    about["by size"] = any(finding.failed for finding in result.tasks[task.name].drift)
    key = gate.key_of(case, checkpoint, loaded)
    Saved(name=name, faulty=bool(fault), about=about, key=key, run=runs[0].tasks[task.name]).save()


@app.command()
def stack(workers: int = 1) -> None:
    healthy = [*plan.CANARY_HEALTHY, plan.Trial("float16", {"dtype": "float16"})]
    healthy.sort(key=lambda each: not {"tp_size", "device"} & set(each.settings))  # the slow ones first
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(trial, model, f"stack, {each.name}", Stack(**each.settings))
            for each in healthy
            for model in canary.CHECKPOINTS
        ]
        for model in canary.CHECKPOINTS:
            futures.append(pool.submit(trial, model, "transformers", Transformers()))
            for fault, kind in (FAULTS | OWN_FAULTS[model]).items():
                futures.append(pool.submit(trial, model, fault, Stack(), fault, right={"kind": kind}, in_view=True))
        for future in futures:
            future.result()


@app.command()
def servers() -> None:
    sys.path.append(str(ROOT / "tests"))
    from servers import launch, qwen3_gguf

    with tempfile.TemporaryDirectory() as folder:
        for precision in ("f16", "bf16"):
            gguf = qwen3_gguf.convert(canary.chat.CHECKPOINT, Path(folder) / f"{precision}.gguf", precision)
            trial(canary.chat.NAME, f"llama.cpp, {precision}", launch.llama(gguf, cache=precision))
    for model, checkpoint in canary.CHECKPOINTS.items():
        trial(model, "vLLM", launch.vllm(checkpoint))


if __name__ == "__main__":
    app()
