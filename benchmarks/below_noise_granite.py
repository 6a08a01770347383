"""Faults below the noise in real Granite, on a CPU. Each trial scores the checkpoint's short probes in prefill.

That is a part of what `--quick` asks, and any failure in it fails the whole. `quick` runs the whole.

python benchmarks/below_noise_granite.py causes     three mistakes, through the stack and edited on disk
python benchmarks/below_noise_granite.py experts    drawn experts, dead and halved
python benchmarks/below_noise_granite.py healthy    other settings of the stack
python benchmarks/below_noise_granite.py vllm       the program that VLLM names
python benchmarks/below_noise_granite.py quick      a checkpoint with its experts renumbered; needs GSM8K
"""

import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import typer
from safetensors.torch import load_file, save_file

import true_shapes
from below_noise_runs import ROOT, Saved
from moeval import GSM8K, Stack, gate
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.engines.stack.faults.injection import moe_layers
from moeval.formats.row import RowKey
from moeval.formats.run import Run, TaskRun
from moeval.gate.case import Case, data_from_environment
from moeval.report import terminal
from moeval.store.references import Store
from moeval.verdict.probe_requests import logprobs_of, probe_request

GRANITE = Model(name=true_shapes.GRANITE)
LAYERS, EXPERTS, DRAWN = 24, 32, 20
Edit = Callable[[dict[str, Any], dict[str, torch.Tensor]], None]

app = typer.Typer(add_completion=False)


def case_of(model: Model) -> tuple[Case, RowKey]:
    case = Case(model, Stack(device="cpu"), (GSM8K(),), data_from_environment(), ROOT / "references", checks=("quick",))
    checkpoint, [task] = gate.load(case)
    return case, gate.key_of(case, checkpoint, task)


def trial(session: Any, key: RowKey, name: str, faulty: bool, **about: Any) -> None:
    probes = Store(ROOT / "references").find(key).calibrated.probes
    short = [probe for probe in probes.header.texts.probes if not probe.length]
    requests = [probe_request(probe.prompt, probe.tokens, "prefill", True, True) for probe in short]
    scored = [logprobs_of(p.id, "prefill", r) for p, r in zip(short, session.answer(requests, id), strict=True)]
    run = TaskRun(
        protocol=key.protocol, score=None, items=[], checkpoint_logprobs=scored, checkpoint_probes=probes.digest
    )
    Saved(name=name, faulty=faulty, about={"asked": "short probes in prefill", **about}, key=key, run=run).save()


@contextmanager
def edited(edit: Edit) -> Iterator[Model]:
    source = Checkpoint(GRANITE)
    config = json.loads((source.folder / "config.json").read_text())
    with tempfile.TemporaryDirectory() as name:
        folder, weights = Path(name), load_file(source.folder / "model.safetensors")
        edit(config, weights)
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        source.tokenizer.save_pretrained(folder)
        yield GRANITE.model_copy(update={"path": folder})


def routed_scale(factor: float, _: Any, weights: dict[str, torch.Tensor]) -> None:
    weights |= {name: weight * factor for name, weight in weights.items() if "output_linear" in name}


def setting(name: str, factor: float, config: dict[str, Any], _: Any) -> None:
    config[name] *= factor


def renumbered(_: Any, weights: dict[str, torch.Tensor]) -> None:
    orders = [torch.randperm(EXPERTS, generator=torch.Generator().manual_seed(layer)) for layer in range(LAYERS)]
    weights |= {name: w[orders[int(name.split(".")[2])]] for name, w in weights.items() if "block_sparse_moe" in name}


def dead(layer: int, expert: int, _: Any, weights: dict[str, torch.Tensor]) -> None:
    weights[f"model.layers.{layer}.block_sparse_moe.output_linear.weight"][expert] = 0


@app.command()
def causes() -> None:
    key, stack = case_of(GRANITE)[1], Stack(device="cpu", max_seq_len=256)
    mistakes = {
        "routed_scale=0.99": ("routed_scale", partial(routed_scale, 0.99)),
        "attention_scale=1.02": ("attention_scale", partial(setting, "attention_multiplier", 1.02)),
        "rope_base=0.9": ("rope", partial(setting, "rope_theta", 0.9)),
    }
    for fault, (kind, edit) in mistakes.items():
        with stack.open(Checkpoint(GRANITE), fault=fault) as session:
            trial(session, key, f"{fault}, in the stack", True, right={"kind": kind}, in_view=True)
        with edited(edit) as model, stack.open(Checkpoint(model)) as session:
            trial(session, key, f"{fault}, on disk", True, right={"kind": kind}, in_view=True)


class Replay:
    """The layers below a fault give what they gave in the healthy run, which comes first, so they are not run again."""

    def __init__(self, runner: Any) -> None:
        self.below, self.calls, self.kept = 0, 0, {}
        for number, (layer, moe) in enumerate(moe_layers(runner)):
            for module in (layer.self_attn, moe):
                module.forward = partial(self.call, number, module.forward)

    def call(self, layer: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self.calls += 1
        output = self.kept[self.calls] if layer < self.below else forward(*arguments, **keywords)
        copy = output.clone() if torch.is_tensor(output) else (output[0].clone(), *output[1:])
        self.kept.setdefault(self.calls, copy)
        return copy if layer < self.below else output


@app.command()
def experts(seed: int = typer.Option(..., help="Choose it after the rules are fixed."), on_disk: int = 1) -> None:
    key, stack = case_of(GRANITE)[1], Stack(device="cpu", max_seq_len=256)
    drawn = [divmod(pair, EXPERTS) for pair in random.Random(seed).sample(range(LAYERS * EXPERTS), DRAWN)]

    def about(layer: int, expert: int) -> dict[str, Any]:
        return {"right": {"kind": "expert", "layer": layer, "expert": expert}, "in_view": False, "seed": seed}

    with stack.open(Checkpoint(GRANITE)) as session, torch.inference_mode():
        runner = session.executor.ranks.runner
        replay = Replay(runner)
        trial(session, key, "stack", False)
        for harm, factor in (("halved", 0.5), ("dead", 0.0)):
            for layer, expert in drawn:
                weight = moe_layers(runner)[layer][1].weights.down.weight[expert]
                whole, replay.below, replay.calls = weight.clone(), layer, 0
                weight *= factor
                session.flush_cache()
                trial(session, key, f"expert {expert} of layer {layer} {harm}", True, harm=harm, **about(layer, expert))
                weight.copy_(whole)
    for layer, expert in drawn[:on_disk]:
        with edited(partial(dead, layer, expert)) as model, stack.open(Checkpoint(model)) as session:
            trial(session, key, f"expert {expert} of layer {layer} dead, on disk", True, **about(layer, expert))


@app.command()
def healthy() -> None:
    """All are judged by the bfloat16 row, as a server that declares bfloat16 would be."""
    key = case_of(GRANITE)[1]
    settings = {
        "stack, vanilla, small steps": {"moe_backend": "vanilla", "max_num_tokens": 1500},
        "stack, float32": {"dtype": "float32"},
    }
    for name, own in settings.items():
        with Stack(device="cpu", max_seq_len=256, **own).open(Checkpoint(GRANITE)) as session:
            trial(session, key, name, False)


@app.command()
def vllm() -> None:
    sys.path.append(str(ROOT / "tests"))
    from servers import launch

    checkpoint = Checkpoint(GRANITE)
    server = launch.vllm(checkpoint.folder, "--max-model-len", "256", startup_timeout=1800, timeout=3600)
    with server.open(checkpoint, strict=True) as session:
        trial(session, case_of(GRANITE)[1], "vLLM", False)


@app.command()
def quick() -> None:
    runs: list[Run] = []
    with edited(renumbered) as model:
        case, key = case_of(model)
        result = gate.check(case, keep=runs.append)
    print(terminal.render(result))
    about = {"asked": "--quick", "outcome": result.outcome, "tokens": result.tokens}
    Saved(
        name="stack, experts renumbered on disk", faulty=False, about=about, key=key, run=runs[0].tasks["gsm8k"]
    ).save()


if __name__ == "__main__":
    app()
