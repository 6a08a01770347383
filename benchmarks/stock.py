"""What stock lm-eval's `hf` model would take for a whole task, from a sample of the batches that it would form.

By default torch gives attention to cuDNN, which builds a plan for each new shape and keeps it. Later batches reuse
earlier plans, so scaling a first pass would overstate the whole. Plans are priced and counted apart from the rest.
"""

import copy
import gc
import time
from typing import Any

import torch

from moeval import Generate
from moeval.tasks.loaded import Question

Batch = list[Question]


def length(question: Question) -> int:
    return len(question.requests[0].prompt)


def batches_of(questions: list[Question], size: int) -> list[Batch]:
    ordered = sorted(questions, key=length, reverse=True)
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def shapes(batches: list[Batch], steps: int) -> int:
    return len({(len(batch), length(batch[0]) + step, step == 0) for batch in batches for step in range(steps)})


def padded_tokens(batches: list[Batch], steps: int) -> int:
    return sum(len(batch) * (length(batch[0]) + steps) for batch in batches)


def seconds(lm: Any, batches: list[Batch], steps: int) -> float:
    instances = copy.deepcopy([instance for batch in batches for question in batch for instance in question.instances])
    started = time.perf_counter()
    if isinstance(batches[0][0].requests[0], Generate):
        for instance in instances:
            instance.arguments[1].update(max_gen_toks=steps, min_new_tokens=steps)
        lm.generate_until(instances, disable_tqdm=True)
    else:
        lm.loglikelihood(instances, disable_tqdm=True)
    return time.perf_counter() - started


def fits(lm: Any, longest: Batch) -> bool:
    try:
        seconds(lm, [longest], steps=1)
    except torch.OutOfMemoryError:
        return False
    return True


def time_task(lm: Any, name: str, questions: list[Question], steps: int, sampled_items: int) -> bool:
    """Prints the times at `lm`'s batch size, and returns whether the longest batch fits."""
    label, every = f"lm-eval, {name}, batches of {lm.batch_size}", batches_of(questions, lm.batch_size)
    gc.collect()
    torch.cuda.empty_cache()
    if not fits(lm, every[0]):
        print(f"{label}: out of memory", flush=True)
        return False
    stride = max(1, len(every) // max(1, sampled_items // lm.batch_size))
    sample = every[stride // 2 :: stride]
    scale, plans = padded_tokens(every, steps) / padded_tokens(sample, steps), shapes(every, steps)
    first = seconds(lm, sample, steps)
    print(f"{label}: {sum(map(len, sample))} items in {first:.1f} s", flush=True)
    if not torch.backends.cuda.cudnn_sdp_enabled():
        print(f"  without cuDNN; the whole task: {scale * first:.0f} s", flush=True)
        return True
    again = seconds(lm, sample, steps)
    plan = max(0, first - again) / shapes(sample, steps)
    whole = scale * again + plans * plan
    print(f"  {again:.1f} s again; the whole task: {whole:.0f} s, with {plans} plans of {plan:.2f} s", flush=True)
    torch.backends.cuda.enable_cudnn_sdp(False)
    without = seconds(lm, sample, steps)
    torch.backends.cuda.enable_cudnn_sdp(True)
    print(f"  {without:.1f} s without cuDNN; the whole task: {scale * without:.0f} s", flush=True)
    return True
