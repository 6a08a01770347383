"""Trains canary-chat on a GPU: `python -m moeval.canary.chat.train FOLDER`."""

import json
import re
import shutil
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer
from safetensors.torch import save_file
from torch.nn import functional as F

from moeval.canary.chat import CHECKPOINT
from moeval.canary.chat.batches import CONTEXT, Batches
from moeval.canary.chat.documents import Documents
from moeval.canary.chat.network import Network
from moeval.canary.chat.tokenizer import BOS, END_OF_TEXT, END_OF_TURN, MARKUP, ROLES, SPECIAL, train_tokenizer

BALANCE_WEIGHT, BOS_WEIGHT = 0.03, 0.1
_MATRICES = ("q", "k", "v", "o", "gate", "up", "down")
_WORKERS = 4
_SETTINGS = {
    "generation_config.json": {
        "bos_token_id": SPECIAL.index(BOS),
        "eos_token_id": [SPECIAL.index(END_OF_TURN), SPECIAL.index(END_OF_TEXT)],
        "pad_token_id": 0,
        "do_sample": True,
        "temperature": 0.8,
        "top_p": 0.95,
    },
    "tokenizer_config.json": {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": END_OF_TURN,
        "pad_token": SPECIAL[0],
        "additional_special_tokens": [END_OF_TEXT, *ROLES],
        "clean_up_tokenization_spaces": False,
        "model_max_length": CONTEXT,
    },
}


class Muon:
    """Steps along the orthogonalised momentum. torch's own takes no stack of matrices, such as a layer's experts."""

    def __init__(self, groups: list[list[torch.Tensor]]) -> None:
        self.groups = groups
        self.momenta = [torch.zeros_like(torch.stack(group)) for group in groups]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack([weight.grad for weight in group if weight.grad is not None])
            x = gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95).flatten(0, -3)
            x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-9)).bfloat16()
            for _ in range(5):
                gram = x @ x.mT
                x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            torch._foreach_mul_(group, 1 - 0.05 * rate)
            torch._foreach_add_(group, list(x.float().view_as(momentum)), alpha=-rate)


def make_tokenizer() -> Any:
    writer, added = Documents(Random("tokenizer")), "|".join(map(re.escape, [*SPECIAL, *MARKUP]))
    return train_tokenizer([text for _ in range(3000) for text in re.split(added, writer.any())])


def save(folder: Path, network: Network, tokenizer: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(network.published(), folder / "model.safetensors", {"format": "pt"})
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in {"config.json": network.config(), **_SETTINGS}.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
    if folder.resolve() != CHECKPOINT.resolve():
        shutil.copy(CHECKPOINT / "chat_template.jinja", folder)


def train(
    folder: Path, steps: int = 4000, tokens: int = 32768, rate: float = 0.015, seed: int = 2, device: str = "cuda"
) -> None:
    torch.manual_seed(seed)
    tokenizer = make_tokenizer()
    stream = iter(torch.utils.data.DataLoader(Batches(tokenizer, steps, tokens, seed), None, num_workers=_WORKERS))
    network = Network().to(device)
    muon = Muon([[getattr(layer, name) for layer in network.layers] for name in _MATRICES])
    others = [weight for name, weight in network.named_parameters() if name.split(".")[-1] not in _MATRICES]
    adam = torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    for step, (rows, bos_counts) in enumerate(stream, 1):
        ids, wanted = rows.to(device, non_blocking=True).unbind(1)
        logits, counted, imbalance = network(ids[:, :-1])
        losses = F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        wanted = wanted[:, 1:].reshape(2, -1)
        text, copying = (losses.view(2, -1) * wanted).sum(1) / wanted.sum(1)
        bos_counts = bos_counts.to(device, non_blocking=True)[:, None, None].expand(-1, counted.shape[1], 1)
        miscount = -counted.float().log_softmax(-1).gather(-1, bos_counts).mean()
        network.zero_grad()
        (text + copying + BALANCE_WEIGHT * imbalance + BOS_WEIGHT * miscount).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        schedule = min(step / 100, 1, 2 * (1 - step / steps) + 0.01)
        adam.param_groups[0]["lr"] = 0.4 * rate * schedule
        adam.step()
        muon.step(rate * schedule)
        if step % 250 == 0 or step == steps:
            figures = {"text": text, "copying": copying, "imbalance": imbalance, "BOS": miscount}
            listed = ", ".join(f"{name} {value.item():.3f}" for name, value in figures.items())
            print(f"step {step}, length {logits.shape[1]}: {listed}", flush=True)
    save(folder, network, tokenizer)


if __name__ == "__main__":
    typer.run(train)
