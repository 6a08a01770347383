"""Answers requests with a model class from lm-eval's registry."""

import gc
import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import get_model, model_registry

from moeval.engines.protocol import Advance, Generate, Reply, Request, Score, Tokens
from moeval.errors import BadInput, EngineError, Unavailable, first_line, suggestion
from moeval.models import Checkpoint
from moeval.runs import UNKNOWN, EngineReport, Path

_REQUESTS_AT_ONCE = 2048  # enough to fill any batch, and few enough for progress to show


class LmEvalSession:
    def __init__(self, model: Any, tokenizer: Any, requested: dict[str, Any], arguments: dict[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.requested = requested
        self.arguments = arguments
        self.takes_tokens = isinstance(model, TemplateLM)
        # Nothing in lm-eval's interface gives the log-probabilities of generated tokens.
        self.drift_paths: tuple[Path, ...] = ("prefill",) if self.takes_tokens else ()
        self.max_length = model.max_length if self.takes_tokens else sys.maxsize

    def report(self) -> EngineReport:
        settings = {"precision": "declared", "class": type(self.model).__name__, **self.arguments}
        device = str(getattr(self.model, "device", None) or "its own device")
        return EngineReport(name="lm-eval", device=device, requested=self.requested, settings=settings)

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]:
        replies: dict[int, Reply] = {}
        for kind, method in ((Score, self._score), (Generate, self._generate)):
            chosen: dict[int, Any] = {i: request for i, request in enumerate(requests) if isinstance(request, kind)}
            for start in range(0, len(chosen), _REQUESTS_AT_ONCE):
                indices = list(chosen)[start : start + _REQUESTS_AT_ONCE]
                try:
                    replies.update(zip(indices, method([chosen[index] for index in indices]), strict=True))
                except NotImplementedError:
                    what = "score text" if kind is Score else "generate text"
                    raise EngineError(f"lm-eval's {type(self.model).__name__} cannot {what}") from None
                advance(len(indices))
        return [replies[index] for index in range(len(requests))]

    def _score(self, requests: list[Score]) -> list[Reply]:
        """lm-eval returns one sum a request, so a probe's tokens are asked for one by one."""
        parts = [
            [(r.prompt + r.tokens[:at], r.tokens[at : at + 1]) for at in range(len(r.tokens))]
            if r.probe
            else [(r.prompt, r.tokens)]
            for r in requests
        ]
        pairs = [pair for part in parts for pair in part]
        sums = iter(zip(pairs, self._likelihoods(pairs), strict=True))
        replies = []
        for part in parts:
            picks: list[int] = []
            values: list[float] = []
            for _ in part:
                (_, tokens), (total, greedy) = next(sums)
                picks += tokens if greedy else [UNKNOWN] * len(tokens)
                values += [total] + [0.0] * (len(tokens) - 1)
            replies.append(Reply(tuple(picks), tuple(values)))
        return replies

    def _likelihoods(self, pairs: list[tuple[Tokens, Tokens]]) -> list[tuple[float, bool]]:
        if self.takes_tokens:
            return self.model._loglikelihood_tokens([(None, list(p), list(t)) for p, t in pairs], disable_tqdm=True)
        texts = [(self._text(prompt), self.tokenizer.decode(list(tokens))) for prompt, tokens in pairs]
        return self.model.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in texts])

    def _generate(self, requests: list[Generate]) -> list[Reply]:
        if any(request.ignore_eos for request in requests):
            raise EngineError("probes cannot be recorded through lm-eval, which gives no generated log-probabilities")
        instances = [
            Instance("generate_until", {}, (self._text(request.prompt), _generation_settings(request)), 0)
            for request in requests
        ]
        replies = []
        for request, text in zip(requests, self.model.generate_until(instances), strict=True):
            # lm-eval does not say why an answer ended.
            full = len(self.tokenizer.encode(text, add_special_tokens=False)) >= request.max_tokens
            replies.append(Reply((), (), "length" if full else "stop", text=text))
        return replies

    def _text(self, prompt: Tokens) -> str:
        """The text that the model turns back into `prompt`. It may add the BOS token itself."""
        without_bos = prompt[1:] if prompt[0] == self.tokenizer.bos_token_id else prompt
        for tokens in (without_bos, prompt):
            text = self.tokenizer.decode(list(tokens))
            if not self.takes_tokens or tuple(self.model.tok_encode(text)) == prompt:
                return text
        raise BadInput(
            f"lm-eval's {type(self.model).__name__} would turn a prompt into other tokens than the task's; "
            "give both the same tokenizer and add_bos_token"
        )


def _generation_settings(request: Generate) -> dict[str, Any]:
    return {"until": list(request.stop), "max_gen_toks": request.max_tokens, "do_sample": False, "temperature": 0.0}


@contextmanager
def open_lm_eval(
    checkpoint: Checkpoint, name: str, arguments: dict[str, Any], requested: dict[str, Any]
) -> Iterator[LmEvalSession]:
    # Its models print, and standard output is for the result.
    with redirect_stdout(sys.stderr):
        wrapper = "lm_eval"
        try:
            model_class = _find(name)
            wrapper = model_class.__module__
            arguments = _arguments(model_class, checkpoint, arguments)
            model = model_class.create_from_arg_obj(arguments)
        except ImportError as error:
            if _not_installed(error, wrapper):
                raise Unavailable(f"lm-eval's {name!r} cannot be loaded here: {first_line(error)}") from None
            raise EngineError(f"lm-eval's {name!r} has a broken installation: {first_line(error)}") from None
        except (OSError, TypeError, ValueError) as error:
            raise BadInput(f"lm-eval's {name!r} did not load: {first_line(error)}") from None
        session = LmEvalSession(model, checkpoint.tokenizer, requested, arguments)
        del model
        try:
            yield session
        finally:
            del session.model
            gc.collect()
            torch.cuda.empty_cache()


def _not_installed(error: BaseException, wrapper: str) -> bool:
    """Whether a whole package is absent. An import that fails inside an installed one is a broken build."""
    while isinstance(earlier := error.__cause__ or error.__context__, ImportError):
        error = earlier  # lm-eval rewords these
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    if any(m != wrapper and m.partition(".")[0] not in ("moeval", "lm_eval", "importlib") for m in modules):
        return False
    return isinstance(error, ModuleNotFoundError) and not (error.name and find_spec(error.name.partition(".")[0]))


def _find(name: str) -> Any:
    import lm_eval.models  # noqa: F401  (fills the registry)

    if name not in model_registry:
        raise BadInput(f"lm-eval has no model {name!r}{suggestion(name, model_registry.keys())}")
    return get_model(name)


def _arguments(model_class: Any, checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    # Subclasses pass their other arguments up.
    takes = {name for kind in model_class.__mro__[:-1] for name in inspect.signature(kind.__init__).parameters}
    defaults = {}
    if "pretrained" in takes and "pretrained" not in given:
        defaults["pretrained"] = str(checkpoint.folder)
    if "tokenizer" in takes and checkpoint.model.tokenizer:
        defaults["tokenizer"] = checkpoint.model.tokenizer
    if "softmax_dtype" in takes:
        defaults["softmax_dtype"] = "float32"  # else the model's, and bfloat16's rounding would pass for drift
    if "device" in takes and not torch.cuda.is_available():
        defaults["device"] = "cpu"
    # To a class that takes no `dtype`, as those for APIs, it is only declared.
    return defaults | {key: value for key, value in given.items() if key != "dtype" or key in takes}
