"""Times `moeval check` and `moeval run` on a GPU, at true shapes with random weights. Needs MMLU and GSM8K.

python benchmarks/end_to_end.py record FOLDER              Qwen3-30B-A3B's first layers, and their reference
python benchmarks/end_to_end.py gate FOLDER OUT.json       every default check, with all 48 layers
python benchmarks/end_to_end.py fail-fast FOLDER OUT.json  the same with a fault
python benchmarks/end_to_end.py command FOLDER OUT.json    the checkpoint as it is on the disk, cold and warm
python benchmarks/end_to_end.py tasks SHAPE OUT.json       no checks; SHAPE is qwen3_30b or qwen35_35b

Words after `--` go to moeval. This process imports no torch where it can help it, since a timed one follows.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TASKS = ("--task", "mmlu", "--task", "gsm8k")
LARGE_STEPS = ("--set", "max_num_tokens=16384", "--set", "kv_cache_config.free_gpu_memory_fraction=0.95")
Words = Annotated[list[str] | None, typer.Argument()]
app = typer.Typer(add_completion=False)


def timed(out: Path, *words: object, **variables: str) -> dict[str, Any]:
    """Runs moeval under the stopwatch."""
    here, started = Path(__file__).parent, time.perf_counter()
    subprocess.run(
        [sys.executable, here / "stopwatch.py", out, *map(str, words)], env=os.environ | variables, check=True
    )
    result = json.loads(out.read_text())
    seconds = result["seconds"]
    seconds["until the process ended"] = round(time.perf_counter() - started, 2)
    out.write_text(json.dumps(result, indent=1) + "\n")
    return result


def case_of(folder: Path) -> tuple[object, ...]:
    return folder / "checkpoint", *TASKS, "--references", folder / "references"


@app.command()
def record(folder: Path, layers: int = 2, tokenizer: str = GRANITE, shape: str = "{}", longest: int = 8192) -> None:
    """A layer takes 1.25 GB. SHAPE is JSON that changes the configuration, to try the benchmark out."""
    import transformers

    import true_shapes
    from moeval import GSM8K, MMLU, Stack
    from moeval.engines.checkpoint import Model
    from moeval.gate.case import Case, data_from_environment
    from moeval.refresh import recording

    config, checkpoint = true_shapes.qwen3_30b(), folder / "checkpoint"
    config.update({"num_hidden_layers": layers} | json.loads(shape))
    named = len(transformers.AutoTokenizer.from_pretrained(tokenizer))

    def adjust(name: str, weight: Any) -> None:
        if "embed_tokens" in name:
            weight *= 10 * layers / 2  # or the layers would drown them, and every token take the same experts
        elif "lm_head" in name:
            weight[named:] /= 8  # answers keep to tokens that the tokenizer has

    true_shapes.write_weights(true_shapes.write(checkpoint, config, tokenizer), config, adjust)
    if (folder / "references").exists():  # the weights are seeded, so an earlier recording holds
        return
    stack = Stack(kv_cache_config={"max_tokens": 2**16}, cuda_graph_config=None)
    case = Case(Model(name=str(checkpoint)), stack, (MMLU(), GSM8K()), data_from_environment(), folder / "references")
    started = time.perf_counter()

    def progress(stage: str, done: int, total: int) -> None:
        if done == total:
            print(f"{time.perf_counter() - started:.0f} s: {stage}", flush=True)

    recording.refresh(case, recording.Options(probes_only=True, longest_probe=longest), progress)


@app.command()
def gate(folder: Path, out: Path, words: Words = None, layers: int = 48) -> None:
    config = json.loads((folder / "checkpoint/config.json").read_text()) | {"num_hidden_layers": layers}
    (deep := folder / "checkpoint/deep").mkdir(exist_ok=True)
    (deep / "config.json").write_text(json.dumps(config))
    timed(out, "check", *case_of(folder), "--engine", "watched:Watched", *LARGE_STEPS, *words or ())


@app.command()
def fail_fast(folder: Path, out: Path, words: Words = None, layers: int = 48, fault: str = "top_k_short=1") -> None:
    gate(folder, out, ["--fail-fast", "--fault", fault, *(words or ())], layers)


@app.command()
def command(folder: Path, out: Path, words: Words = None) -> None:
    """Cold, there are no compiled kernels, and the system is asked to drop the weights from its page cache."""
    files, runs = sorted((folder / "checkpoint").glob("*.safetensors")), {}
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with tempfile.TemporaryDirectory() as kernels:
        for state in ("cold", "warm"):
            cached = {"share of the weights in the page cache": round(_cached_share(files), 3)}
            part = Path(kernels) / "times.json"
            runs[state] = cached | timed(part, "check", *case_of(folder), *words or (), TRITON_CACHE_DIR=kernels)
            size = {"checkpoint GB": round(sum(file.stat().st_size for file in files) / 1e9, 1)}
            out.write_text(json.dumps(size | runs, indent=1) + "\n")


def _cached_share(files: list[Path]) -> float:
    """By mincore(2). A sandbox may claim that every page is there."""
    import ctypes
    import mmap

    import numpy as np

    mincore, pages = ctypes.CDLL(None).mincore, []
    for file in files:
        mapped = np.memmap(file, mode="r")
        pages.append(np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8))
        if mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages[-1].ctypes):
            raise OSError(f"mincore failed on {file}")
    return float((np.concatenate(pages) & 1).mean())


@app.command()
def tasks(shape: str, out: Path, words: Words = None, tokenizer: str = GRANITE, changes: str = "{}") -> None:
    import true_shapes

    config = getattr(true_shapes, shape)()
    config = type(config).from_dict(config.to_dict() | json.loads(changes))
    with tempfile.TemporaryDirectory() as folder:
        model = true_shapes.write(Path(folder), config, tokenizer)
        timed(out, "run", model, *TASKS, "--engine", "watched:Watched", *LARGE_STEPS, *words or ())


if __name__ == "__main__":
    app()
