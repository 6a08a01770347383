"""Audits of the tiny models."""

import contextlib
from functools import partial

import tiny_models
from moestack.runtime.executor import Executor
from moeval.engines.stack.audit import auditor
from moeval.formats.audit import Audit

PRECISIONS = {
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "FP8": {"dtype": "bfloat16", "quant_algo": "FP8_BLOCK_SCALES"},
}


def audit_of(kind, *hooks, work=None, **settings):
    """`hooks` change the built model, as a fault does."""
    folder, _ = tiny_models.saved(kind)
    config = tiny_models.runner_config(folder, hooks=(*hooks, auditor.install), **{"max_batch_size": 4} | settings)
    with contextlib.closing(Executor(config)) as stack:
        stack.run(work or tiny_models.requests())
        return Audit.of_ranks(stack.ranks.on_each(partial(auditor.collect, True)))


def with_outliers(runner):
    """What trained models have: massive channels, tokens that are one massive value, and tokens near zero."""
    embedding = runner.model.model.embed_tokens.weight
    embedding[::7, 5] *= 500
    embedding[1::7] *= 1e-4
    embedding[2::21] = 0
    for name, weight in runner.model.named_parameters():
        if "layernorm" in name:
            weight[5] *= 8
            weight[9] *= 12
            weight[20:30] *= 1e-3
