"""What a case's child process does."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from moeval.case import Case
from moeval.errors import Unavailable
from moeval.models import Checkpoint
from moeval.report import nights
from moeval.report.progress import bars, silent
from moeval.report.records import Call
from moeval.runs import Run
from moeval.suite import stamps

# None of these may start CUDA as it is imported.
PRELOAD = (
    "moeval.gate",
    "moeval.engines.trusted.session",
    "moeval.suite.work",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def check(
    case: Case, stamp: dict[str, str], earlier: Sequence[Call], needs_gpu: bool, terminal: str | None
) -> tuple[Call, dict[str, bytes]]:
    """The call's record, and its run file if it ran. One of `earlier` with the same stamp stands in for running."""
    import torch

    from moeval import gate

    if needs_gpu and not torch.cuda.is_available():
        raise Unavailable(f"needs a GPU; torch {torch.__version__} cannot use this machine's")
    started, checkpoint = time.monotonic(), Checkpoint(case.model)
    stamp = stamp | stamps.of_case(case, checkpoint)
    if same := stamps.reusable(case, stamp, earlier):
        return same.model_copy(update={"reused": True}), {}
    runs: list[Run] = []
    with ExitStack() as stack:
        progress = stack.enter_context(bars(stack.enter_context(Path(terminal).open("w")))) if terminal else silent
        result = gate.check(case, progress, keep=runs.append)
    packed = dict(map(nights.pack, runs))
    call = Call(
        result=result,
        stamp=stamp,
        seconds=time.monotonic() - started,
        run=next(iter(packed), None),
        checkpoint_dtype=checkpoint.dtype,
        extra_acc_spec=case.extra_acc_spec,
    )
    return call, packed
