"""Replies to item scores, through lm-eval's filters and metrics."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from lm_eval.models.utils import postprocess_generated_text

from moeval.engines.protocol import Generate, Reply, Request
from moeval.errors import BadInput
from moeval.runs import Item
from moeval.tasks.loaded import LoadedTask, Question
from moeval.tasks.subsets import split_id


def score_item(task: LoadedTask, question: Question, replies: Sequence[Reply]) -> Item:
    leaf = task.leaves[split_id(question.id)[0]]
    responses = [_response(task, *pair) for pair in zip(question.requests, replies, strict=True)]
    for instance, response in zip(question.instances, responses, strict=True):
        instance.resps = [response]
    metrics = {}
    for ensemble in leaf._filters:
        ensemble.apply(question.instances)
        filtered = [instance.filtered_resps[ensemble.name] for instance in question.instances]
        for metric, value in leaf.process_results(question.instances[0].doc, filtered).items():
            if leaf.aggregation().get(metric) is leaf.aggregation()[task.metric_of(leaf)]:
                metrics[f"{metric},{ensemble.name}"] = float(value)
    # With no filter named, the score is the mean over filters: strict and flexible match, for GSM8K.
    chosen = task.task.metric or task.metric_of(leaf)
    score = fmean(value for name, value in metrics.items() if chosen in (name, name.partition(",")[0]))
    if not 0 <= score <= 1:
        raise BadInput(f"task {task.name!r}: metric {chosen!r} gave {score} on {question.id}, outside 0 to 1")
    generated = isinstance(responses[0], str)
    return Item(
        id=question.id,
        prompt_hash=question.prompt_hash,
        tokens_hash=question.tokens_hash,
        score=score,
        metrics=metrics,
        finish_reason=replies[0].finish_reason,
        text=responses[0] if generated else None,
        choices=None if generated else [likelihood for likelihood, _ in responses],
    )


def chance(task: LoadedTask, question: Question) -> float:
    """The score of a model that guesses."""
    leaf = task.leaves[split_id(question.id)[0]]
    if leaf.OUTPUT_TYPE == "multiple_choice":
        return 1 / len(leaf.doc_to_choice(question.instances[0].doc))
    choices = leaf.config.doc_to_choice
    return 1 / len(choices) if isinstance(choices, list) else 0.0


def _response(task: LoadedTask, request: Request, reply: Reply) -> Any:
    if isinstance(request, Generate):
        text = task.encoder.tokenizer.decode(list(reply.tokens), skip_special_tokens=True)
        return postprocess_generated_text(text, list(request.stop), None)
    return sum(reply.logprobs), reply.tokens == request.tokens
