"""What a case's child process does."""

from contextlib import ExitStack
from pathlib import Path

from moeval.case import Case
from moeval.errors import Unavailable
from moeval.report.progress import bars, silent
from moeval.verdict.results import Result

# None of these may start CUDA as it is imported.
PRELOAD = (
    "moeval.gate",
    "moeval.engines.trusted.session",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)


def check(case: Case, needs_gpu: bool, terminal: str | None) -> Result:
    import torch

    from moeval import gate

    if needs_gpu and not torch.cuda.is_available():
        raise Unavailable(f"needs a GPU; torch {torch.__version__} cannot use this machine's")
    with ExitStack() as stack:
        progress = stack.enter_context(bars(stack.enter_context(Path(terminal).open("w")))) if terminal else silent
        return gate.check(case, progress)
