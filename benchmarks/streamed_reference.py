"""Records probes for Qwen3-30B-A3B's shape with random weights, on a GPU, and gates the stack against them.

python benchmarks/streamed_reference.py FOLDER    writes 61 GB there, and needs MMLU
"""

import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil
import torch
import transformers
import typer

import true_shapes
from moeval import MMLU, Generate, Reply, Stack, gate
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.gate.case import Case, data_from_environment
from moeval.refresh import recording
from moeval.report import terminal

RESULT = Path(__file__).parent / "results" / "streamed_reference.json"


class Watch:
    """Time and memory from the end of generating the probes' tokens."""

    def __init__(self) -> None:
        self.started = 0.0
        self.host_bytes: list[int] = []

    def __call__(self, stage: str, done: int, total: int) -> None:
        if "by layer" not in stage:
            self.started = time.perf_counter()
            return
        self.host_bytes.append(psutil.Process().memory_info().rss)
        if done in (1, total):
            print(f"{stage} {done}: {time.perf_counter() - self.started:.0f} s", flush=True)


class StackElsewhere(Stack):
    """Generates in a process of its own, as a server would, so that this one's GPU memory is the reference's alone."""

    def open(self, checkpoint: Checkpoint, *, strict: bool = True, fault: str | None = None) -> Any:
        def answer(requests: list[Generate], advance: Any) -> list[Reply]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                replies = pool.submit(_answer, checkpoint.model, requests).result()
            advance(len(requests))
            return replies

        return nullcontext(SimpleNamespace(max_length=8192, answer=answer))


def _answer(model: Model, requests: list[Generate]) -> list[Reply]:
    with Stack().open(Checkpoint(model)) as session:
        return session.answer(requests, lambda _: None)


def main(folder: Path, tokenizer: str = true_shapes.GRANITE) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        config = true_shapes.qwen3_30b()
        true_shapes.write_weights(true_shapes.write(Path(scratch), config, tokenizer), config)
        print("the checkpoint is written", flush=True)
        model, references = Model(name="random", path=Path(scratch)), Path(scratch) / "references"
        case = Case(model, Stack(), (MMLU(),), data_from_environment(), references, checks=("drift",))
        [row] = recording.refresh(
            replace(case, engine=StackElsewhere()), recording.Options(probes_only=True), watch := Watch()
        )
        assert row.new.drift
        result: dict[str, Any] = {
            "device": torch.cuda.get_device_name(),
            "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
            "checkpoint_gb": round(sum(file.stat().st_size for file in Path(scratch).glob("*.safetensors")) / 1e9, 1),
            "probes": len(row.new.drift.probes),
            "seconds": round(time.perf_counter() - watch.started, 1),
            "device_gb": round(torch.cuda.max_memory_reserved() / 1e9, 2),
            "host_gb": {
                "at the start": round(watch.host_bytes[0] / 1e9, 2),
                "most": round(max(watch.host_bytes) / 1e9, 2),
            },
        }
        print(result, flush=True)
        for fault in (None, "top_k_short=1"):
            judged = gate.check(replace(case, fault=fault))
            print(terminal.render(judged), flush=True)
            findings = {
                f.phase: f.model_dump(by_alias=False, include={"scale", "ratio", "lower_bound", "noise_floor"})
                for f in judged.tasks["mmlu"].drift
            }
            result[fault or "healthy"] = {"outcome": judged.outcome, **findings}
            RESULT.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
