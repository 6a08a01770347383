"""Real Granite on a CPU, on the stack and on stock lm-eval's `hf` model. Model loading is left out."""

import time
from statistics import fmean
from typing import Annotated, Any

import typer
from lm_eval.models.huggingface import HFLM

from moeval import Stack, Task, gate
from moeval.engines.checkpoint import Model
from moeval.formats.run import Item
from moeval.gate.case import Case, data_from_environment
from moeval.tasks.loaded import Question
from true_shapes import GRANITE


def stock_answers(stock: HFLM, questions: list[Question]) -> list[Any]:
    instances = [instance for question in questions for instance in question.instances]
    return getattr(stock, instances[0].request_type)(instances, disable_tqdm=True)


def agreement(items: list[Item], answers: list[Any], tokenizer: Any) -> str:
    if ours := [value for item in items for value in item.choices or ()]:
        gap = fmean(abs(value - likelihood) for value, (likelihood, _) in zip(ours, answers, strict=True))
        return f"log-likelihoods differ by {gap:.3f} on average"
    texts = [item.text for item in items]
    tokens = [sum(map(len, tokenizer(side)["input_ids"])) for side in (answers, texts)]
    same = sum(a == b for a, b in zip(texts, answers, strict=True))
    return f"{same} equal answers; {tokens[0]} tokens of answer against the stack's {tokens[1]}"


def main(task: str, samples: int, batch_sizes: Annotated[list[int], typer.Argument(help="Stock's.")]) -> None:
    case = Case(Model(name=GRANITE), Stack(device="cpu"), (Task(task, samples=samples),), data_from_environment())
    checkpoint, [loaded] = gate.load(case)
    questions = list(loaded.questions(loaded.subset(samples)))
    run = gate.run(case)
    print(f"the stack: {run.seconds:.1f} s, score {run.tasks[task].score:.2f}", flush=True)
    for size in batch_sizes:
        stock = HFLM(str(checkpoint.folder), dtype=run.precision.dtype, device="cpu", batch_size=size)
        started = time.perf_counter()
        answers = stock_answers(stock, questions)
        seconds = time.perf_counter() - started
        checked = agreement(run.tasks[task].items, answers, checkpoint.tokenizer)
        print(f"stock, batches of {size}: {seconds:.1f} s, {seconds / run.seconds:.2f} times; {checked}", flush=True)


if __name__ == "__main__":
    typer.run(main)
