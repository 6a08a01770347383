"""Trains the canary on a GPU: `python -m moeval.canary.train FOLDER`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
import typer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import Gemma4ForCausalLM, Gemma4TextConfig, PreTrainedTokenizerFast

from moeval.canary import problems

PAD, EOS, BOS = "<pad>", "<eos>", "<bos>"
SEQUENCE_LENGTH = 320
BALANCE_WEIGHT = 0.01
LETTER_WEIGHT = 5
GRADED = ("math", "choice")
MIX = {"math": 8, "choice": 6, "facts": 2}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.content }}"
    "{{ ' ' if message.role == 'user' else '\n\n' }}{% endfor %}"
)

Corpus = dict[str, list[list[int]]]


def make_texts(split: problems.Split, count: int, seed: int) -> dict[str, list[str]]:
    math = itertools.islice(problems.problems(problems.math_problem, split, seed), count)
    choice = itertools.islice(problems.problems(problems.choice_problem, split, seed), count)
    rng = Random(seed)
    return {
        "math": [f"{problems.math_prompt(doc)} {doc['answer']}\n\n" for doc in math],
        "choice": [f"{problems.choice_prompt(doc)} {problems.LETTERS[doc['answer']]}\n\n" for doc in choice],
        "facts": [f"{problems.fact(rng)}\n\n" for _ in range(count)],
    }


def make_tokenizer(texts: list[str]) -> Any:
    """Byte-level BPE in which each digit and newline is a token and each made-up word is two."""
    tokenizer = Tokenizer(models.BPE())
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    syllable = "(?:" + "|".join(problems.SYLLABLES) + ")"
    pieces = rf" {syllable}(?={syllable}\b)| ?[A-Za-z]+| ?\d| ?#+| ?[^\s\w]|\s"
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pieces), "isolated"), bytes_])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=640, special_tokens=[PAD, EOS, BOS], initial_alphabet=bytes_.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token=PAD, eos_token=EOS, bos_token=BOS, chat_template=CHAT_TEMPLATE
    )


def make_model(vocab_size: int) -> Any:
    config = Gemma4TextConfig(
        vocab_size=vocab_size,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        global_head_dim=64,
        max_position_embeddings=1024,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=12,
        top_k_experts=4,
        moe_intermediate_size=160,  # as in Gemma 4, not a multiple of the FP8 block
        final_logit_softcapping=30.0,
        initializer_range=0.05,
        experts_implementation="grouped_mm",
    )
    model = Gemma4ForCausalLM(config)
    for layer in model.model.layers:
        # Gemma 4 does not scale attention scores, so unit norms would start with attention saturated.
        torch.nn.init.constant_(layer.self_attn.q_norm.weight, 0.25)
        # Drawn, not learnt: its gradient is a scatter into twelve numbers, which takes longer than the rest of a step.
        torch.nn.init.uniform_(layer.router.per_expert_scale, 0.8, 1.2).requires_grad_(False)
    return model


def batches(corpus: Corpus, size: int, bos: int, rng: Random) -> Iterator[torch.Tensor]:
    """Rows of same-kind examples end to end, as in a few-shot prompt."""
    while True:
        rows = []
        for kind in rng.choices(list(MIX), list(MIX.values()), k=size):
            row = [bos]
            while len(row) < SEQUENCE_LENGTH:
                row += rng.choice(corpus[kind])
            rows.append(row[:SEQUENCE_LENGTH])
        yield torch.tensor(rows)


def imbalance(experts: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """The Switch Transformer's load-balancing loss, so that no expert goes unused."""
    load = torch.zeros_like(probabilities).scatter_(1, experts, 1 / experts.shape[1]).mean(0)
    return probabilities.shape[1] * (load * probabilities.mean(0)).sum()


@torch.no_grad()
def validation_score(model: Any, tokenizer: Any, examples: list[list[int]], kind: str) -> float:
    """The share of examples whose answer digits or letter the model predicts, given the text before each."""
    rows = [torch.tensor([tokenizer.bos_token_id, *example]) for example in examples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    targets = tokens[:, 1:]
    symbols = "0123456789" if kind == "math" else problems.LETTERS
    graded = [i for i in range(len(tokenizer)) if tokenizer.decode([i]).strip() in set(symbols)]
    in_answer = (targets == tokenizer.convert_tokens_to_ids("Answer")).cumsum(1) > 0
    wrong = model(tokens[:, :-1], use_cache=False).logits.argmax(-1) != targets
    wrong &= in_answer & torch.isin(targets, targets.new_tensor(graded))
    return 100 * (~wrong.any(1)).float().mean().item()


def train(folder: Path, steps: int = 1500, batch_size: int = 64, seed: int = 0, device: str = "cuda") -> None:
    torch.manual_seed(seed)
    texts = make_texts("train", 60_000, seed)
    tokenizer = make_tokenizer([text for kind in texts.values() for text in kind[:5000]])

    def encode(by_kind: dict[str, list[str]]) -> Corpus:
        return {kind: tokenizer(lines, add_special_tokens=False).input_ids for kind, lines in by_kind.items()}

    corpus, held_out = encode(texts), encode(make_texts("validation", 512, seed))
    model = make_model(len(tokenizer)).to(device=device, dtype=torch.bfloat16)
    penalties: list[torch.Tensor] = []
    for layer in model.model.layers:
        layer.router.register_forward_hook(lambda _, __, out: penalties.append(imbalance(out[2], out[0])))

    # The model runs in bfloat16, which grouped matmul needs; the optimiser keeps float32 copies.
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(
        [
            {"params": [master for master in masters if master.dim() > 1], "weight_decay": 0.1},
            {"params": [master for master in masters if master.dim() == 1], "weight_decay": 0.0},
        ],
        lr=3e-3,
        betas=(0.9, 0.98),
        fused=True,
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda s: min((s + 1) / 100, 1, 3 * (1 - s / steps)))
    colon = tokenizer.convert_tokens_to_ids(":")
    letters = torch.tensor(tokenizer.encode(" " + " ".join(problems.LETTERS), add_special_tokens=False), device=device)
    stream = batches(corpus, batch_size, tokenizer.bos_token_id, Random(seed))
    for step, tokens in enumerate(itertools.islice(stream, steps), 1):
        penalties.clear()
        tokens = tokens.to(device)
        logits = model(tokens[:, :-1], use_cache=False).logits.float()
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        is_letter = (tokens[:, :-1] == colon) & torch.isin(tokens[:, 1:], letters)
        loss = (losses * torch.where(is_letter.flatten(), LETTER_WEIGHT, 1)).mean()
        loss = loss + BALANCE_WEIGHT * torch.stack(penalties).mean()
        for master, gradient in zip(masters, torch.autograd.grad(loss, weights), strict=True):
            master.grad = gradient.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        if step % 200 == 0 or step == steps:
            scores = {kind: validation_score(model, tokenizer, held_out[kind], kind) for kind in GRADED}
            print(f"step {step}: loss {loss.item():.3f}, validation {scores}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    typer.run(train)
