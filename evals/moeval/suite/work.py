"""What a case's child process does."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from moeval.case import Case
from moeval.errors import EngineError, Unavailable
from moeval.models import Checkpoint
from moeval.references.store import Store
from moeval.report import nights
from moeval.report.progress import bars, silent
from moeval.report.records import Call
from moeval.runs import Run
from moeval.suite import gpus, stamps

# None of these may start CUDA as it is imported.
PRELOAD = (
    "moeval.gate",
    "moeval.engines.trusted.session",
    "moeval.references.from_night",
    "moeval.suite.work",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def check(
    case: Case, stamp: dict[str, str], earlier: Sequence[Call], needs_gpu: bool, terminal: str | None
) -> tuple[Call, dict[str, bytes]]:
    """The call's record, and its run file if it ran. One of `earlier` with the same stamp stands in for running."""
    from moeval import gate

    if needs_gpu:
        _require_cuda()
    started, checkpoint = time.monotonic(), Checkpoint(case.model)
    stamp = stamp | stamps.of_case(case, checkpoint)
    if same := stamps.reusable(case, stamp, earlier):
        return same.model_copy(update={"reused": True}), {}
    packed: dict[str, bytes] = {}
    probes: dict[str, str] = {}

    def keep(run: Run) -> None:
        from moeval.references import from_night

        packed.update([nights.pack(run)])
        for key in from_night.keys_of(run, checkpoint.dtype, case.extra_acc_spec):
            probes[key.task] = from_night.probe_digest(Store(case.references).find(key))

    with ExitStack() as stack:
        progress = stack.enter_context(bars(stack.enter_context(Path(terminal).open("w")))) if terminal else silent
        try:
            result = gate.check(case, progress, keep)
        except Unavailable:
            if gpus.visible():  # a case with no marker learns only here that it needed its card
                _refuse_broken_cuda()
            raise
    call = Call(
        result=result,
        stamp=stamp,
        seconds=time.monotonic() - started,
        run=next(iter(packed), None),
        references=str(case.references),
        checkpoint_dtype=checkpoint.dtype,
        extra_acc_spec=case.extra_acc_spec,
        probes=probes,
    )
    return call, packed


def _require_cuda() -> None:
    import torch

    _refuse_broken_cuda()
    if not torch.cuda.is_available():
        raise Unavailable(f"needs a GPU, and torch {torch.__version__} is built without CUDA")


def _refuse_broken_cuda() -> None:
    import torch

    if not torch.cuda.is_available() and torch.version.cuda:
        raise EngineError(
            f"nvidia-smi lists a GPU, and torch {torch.__version__} cannot use it; "
            f"check that the driver supports CUDA {torch.version.cuda}"
        )
