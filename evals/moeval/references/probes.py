"""Records drift probes: which prompts, their continuations, and how far healthy implementations lie from them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch

from moeval.engines.protocol import Engine, Generate, Score
from moeval.engines.specs import Transformers
from moeval.engines.trusted import forward, tracing
from moeval.engines.trusted.tracing import Trace
from moeval.errors import BadInput
from moeval.measure import ask, build_questions
from moeval.models import Checkpoint
from moeval.references.evidence import DIGEST_LENGTH, Coverage, Distances, Probe, Probes
from moeval.report.progress import Progress, counter
from moeval.runs import PATHS
from moeval.tasks.loaded import LoadedTask, Question
from moeval.verdict.drift import log_odds

LEAST_PROBES = 32
TOKENS = 64
_POOL = 256
_NEIGHBOURS = 4
_SPARES_PER_ROUND, _ROUNDS = 8, 2
# Two implementations that share no kernel, one on each path.
_HEALTHY = {
    False: {"experts_implementation": "eager", "attn_implementation": "eager"},
    True: {"experts_implementation": "grouped_mm", "attn_implementation": "auto"},
}


def candidates(task: LoadedTask, count: int, progress: Progress) -> tuple[list[Question], list[Question]]:
    """The prompts that become probes, and spare ones. Neighbours in sorted order share the longest prefixes."""
    pool = build_questions(task, task.subset(max(_POOL, 2 * count)), progress)
    pool.sort(key=_prompt)
    runs = math.ceil(count / _NEIGHBOURS)
    starts = [len(pool) * run // runs for run in range(runs)]
    chosen = {question.id: question for start in starts for question in pool[start : start + _NEIGHBOURS]}
    longest = max(pool, key=lambda question: len(_prompt(question)))  # the likeliest to exceed a window
    chosen[longest.id] = longest
    spares = sorted((question for question in pool if question.id not in chosen), key=lambda q: q.tokens_hash)
    return list(chosen.values()), spares


def record_trusted(
    checkpoint: Checkpoint, engine: Engine, task: LoadedTask, count: int, progress: Progress
) -> Probes | None:
    """Probes from transformers in float32, and healthy distances at `engine`'s precision."""
    chosen, spares = candidates(task, count, progress)
    if len(chosen) < LEAST_PROBES:
        return None
    on_device = {key: value for key, value in engine.settings.items() if key in ("device", "max_batch_size")}
    dtype = "float32" if _float32_fits(checkpoint, on_device.get("device")) else checkpoint.dtype
    with Transformers(**on_device, dtype=dtype, quant_algo=None).open(checkpoint) as session:
        traced, coverage = _trace_for_coverage(session, chosen, spares, f"{task.name}: probes", progress)

    expected, rounded, unrounded, names = np.array([trace.logprobs for _, trace in traced]), [], [], []
    for decode, implementation in _HEALTHY.items():
        requests = [(q.id, Score(_prompt(q), tuple(trace.tokens), decode)) for q, trace in traced]
        with Transformers(**engine.settings | implementation).open(checkpoint) as session:
            used, stage = session.config, f"{task.name}: healthy distance"
            rounded.append([reply.logprobs for reply in ask(session, requests, stage, progress)])
            if dtype == "float32" != used.dtype:
                forward.keep_logits_unrounded(session.model)
                unrounded.append([reply.logprobs for reply in ask(session, requests, f"{stage}, unrounded", progress)])
        names.append(
            f"{used.experts_implementation} experts, {used.attn_implementation} attention, "
            f"{'decode' if decode else 'prefill'}"
        )
    finer: Sequence[Distances | None] = _distances(unrounded, expected) if unrounded else [None] * len(traced)
    measured = zip(traced, _distances(rounded, expected), finer, strict=True)
    return Probes(
        dtype=dtype,
        asked_for=count,
        healthy_from=names,
        healthy_p99=round(float(np.percentile(np.abs(rounded - expected), 99)), 6),
        coverage=coverage,
        probes=[_probe(*pair, usual.healthy, usual.healthy_odds, fine) for pair, usual, fine in measured],
    )


def _distances(measured: Sequence[Any], expected: np.ndarray) -> list[Distances]:
    """For each probe. `measured` is [implementation, probe, token]."""
    plain, in_odds = (
        np.abs(scale(measured) - scale(expected)).mean((0, 2)).round(7) for scale in (np.asarray, log_odds)
    )
    return [Distances(healthy=a, healthy_odds=b) for a, b in zip(plain.tolist(), in_odds.tolist(), strict=True)]


def record_own(
    checkpoint: Checkpoint,
    engine: Engine,
    task: LoadedTask,
    count: int,
    healthy: tuple[float, float, list[str]],
    progress: Progress,
    healthy_unrounded: float | None = None,
) -> Probes | None:
    """Probes from the engine under test. One engine cannot measure a healthy mean and p99, so they are given."""
    chosen, _ = candidates(task, count, progress)
    if len(chosen) < LEAST_PROBES:
        return None
    requests = [(question.id, Generate(_prompt(question), TOKENS, ignore_eos=True)) for question in chosen]
    with engine.open(checkpoint, strict=True) as session:
        replies = ask(session, requests, f"{task.name}: probes", progress)
        scored, unrounded = replies, None
        if healthy_unrounded is not None and "prefill" in getattr(session, "drift_paths", PATHS):
            pairs = zip(chosen, replies, strict=True)
            again = [(q.id, Score(_prompt(q), reply.tokens, probe=True, unrounded=True)) for q, reply in pairs]
            finer = ask(session, again, f"{task.name}: probes, unrounded", progress)
            if all(reply.unrounded for reply in finer):
                scored, unrounded = finer, Distances(healthy=healthy_unrounded)
    traces = [
        Trace(list(reply.tokens), list(values.logprobs), [[]] * TOKENS, [[]] * TOKENS)
        for reply, values in zip(replies, scored, strict=True)
    ]
    distance, p99, source = healthy
    return Probes(
        dtype=engine.precision(checkpoint).dtype,
        asked_for=count,
        healthy_from=source,
        healthy_p99=p99,
        coverage=None,
        probes=[
            _probe(question, trace, distance, None, unrounded) for question, trace in zip(chosen, traces, strict=True)
        ],
    )


def _trace_for_coverage(
    session: Any, chosen: list[Question], spares: list[Question], stage: str, progress: Progress
) -> tuple[list[tuple[Question, Trace]], Coverage]:
    def follow(questions: Sequence[Question]) -> list[tuple[Question, Trace]]:
        prompts = [_prompt(question) for question in questions]
        if max(map(len, prompts), default=0) + TOKENS > session.max_length:
            raise BadInput(f"a probe needs {TOKENS} tokens after its prompt, and the model holds {session.max_length}")
        traces = tracing.trace(session, prompts, TOKENS, counter(progress, stage, len(prompts)))
        return list(zip(questions, traces, strict=True))

    traced, every = follow(chosen), tracing.all_experts(session)
    unreached = every.difference(*(trace.experts for _, trace in traced))
    for start in range(0, _ROUNDS * _SPARES_PER_ROUND, _SPARES_PER_ROUND):
        kept = len(traced)
        for question, trace in follow(spares[start : start + _SPARES_PER_ROUND] if unreached else []):
            if trace.experts & unreached:
                traced.append((question, trace))
                unreached -= trace.experts
        if len(traced) == kept:
            break
    return traced, Coverage(total=len(every), never_reached=sorted(unreached))


def _float32_fits(checkpoint: Checkpoint, device: str | None) -> bool:
    stored_bytes = 1 if checkpoint.quant_algo else getattr(torch, checkpoint.dtype).itemsize
    needed = sum(file.stat().st_size for file in checkpoint.weight_files()) * 4 / stored_bytes
    on_gpu = device != "cpu" and torch.cuda.is_available()
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    return needed < 0.6 * free  # the rest is for the KV cache and activations


def _prompt(question: Question) -> tuple[int, ...]:
    return question.requests[0].prompt


def _probe(
    question: Question,
    trace: Trace,
    healthy: float,
    healthy_odds: float | None = None,
    unrounded: Distances | None = None,
) -> Probe:
    return Probe(
        id=question.id,
        digest=question.tokens_hash[:DIGEST_LENGTH],
        tokens=trace.tokens,
        logprobs=[round(value, 6) for value in trace.logprobs],
        rivals=trace.rivals,
        rival_gaps=[[round(gap, 1) for gap in gaps] for gaps in trace.rival_gaps],
        healthy=round(healthy, 7),
        healthy_odds=healthy_odds,
        unrounded=unrounded,
    )
