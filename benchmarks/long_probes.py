"""Records long probes up to 131,072 tokens on a GPU, for two layers of Qwen3-30B-A3B's shape with random weights.

python benchmarks/long_probes.py FOLDER    writes 4 GB there
"""

import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import typer

import true_shapes
from moeval import Stack, Task, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.refresh import recording
from moeval.report import terminal

RESULT = Path(__file__).parent / "results" / "long_probes.json"


def main(folder: Path, tokenizer: str = true_shapes.GRANITE, longest: int = 131072, layers: int = 2) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        config = true_shapes.qwen3_30b()
        config.num_hidden_layers, config.max_position_embeddings = layers, longest
        true_shapes.write_weights(true_shapes.write(Path(scratch), config, tokenizer), config)
        model, references = Model(name="random", path=Path(scratch)), Path(scratch) / "references"
        stack = Stack(max_seq_len=longest, kv_cache_config={"max_tokens": 4 * longest}, cuda_graph_config=None)
        case = Case(model, stack, (Task("canary_math"),), references=references, checks=("drift",))
        started = time.perf_counter()
        recording.refresh(case, recording.Options(probes_only=True, longest_probe=longest))
        result = {
            "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
            "layers": layers,
            "longest": longest,
            "seconds": round(time.perf_counter() - started),
            "device_gb": round(torch.cuda.max_memory_allocated() / 1e9, 1),
        }
        print(result, flush=True)
        for fault in (None, f"garbage_past={longest // 2}"):
            judged = gate.check(replace(case, fault=fault))
            print(terminal.render(judged), flush=True)
            [length] = [finding.text for finding in judged.tasks["canary_math"].stated if finding.label == "length"]
            result[fault or "healthy"] = {"outcome": judged.outcome, "length": length}
            RESULT.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)
