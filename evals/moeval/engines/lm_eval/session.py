"""Answers requests with a model class from lm-eval's registry."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM

from moeval.engines.checkpoint import Checkpoint
from moeval.engines.lm_eval.loading import TRTLLM, VLLM, descends_from, load
from moeval.engines.protocol import BuiltInSession
from moeval.engines.teardown import released
from moeval.formats.capabilities import Capabilities
from moeval.formats.requests import Advance, Generate, Reply, Request, Score, Tokens
from moeval.formats.run import UNKNOWN, EngineReport
from moeval.util.errors import BadInput, EngineError, MoevalError, first_line

_REQUESTS_AT_ONCE = 2048  # enough to fill any batch, and few enough for progress to show


class LmEvalSession(BuiltInSession):
    def __init__(self, model: Any, tokenizer: Any, requested: dict[str, Any], arguments: dict[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.requested = requested
        self.arguments = arguments
        self.takes_tokens = isinstance(model, TemplateLM)
        # TensorRT-LLM's row i scores token i + 1, and lm-eval reads token i from it. A subclass may have mended that.
        self.misreads_scores = getattr(getattr(model, "_parse_logprobs", None), "__module__", None) == TRTLLM
        # Nothing in lm-eval's interface gives the log-probabilities of generated tokens.
        self.capabilities = Capabilities(phases=("prefill",) if self.takes_tokens else (), prefills_each_token=True)
        self.max_length = model.max_length if self.takes_tokens else sys.maxsize
        if descends_from(type(model), VLLM):
            self.max_length -= 1  # it would cut the first token off a full request that it is to score

    def report(self) -> EngineReport:
        settings = {"precision": "declared", "class": type(self.model).__name__, **self.arguments}
        device = str(getattr(self.model, "device", None) or "its own device")
        return EngineReport(name="lm-eval", device=device, requested=self.requested, settings=settings)

    def answer(self, requests: Sequence[Request], advance: Advance) -> list[Reply]:
        if self.misreads_scores and any(isinstance(request, Score) for request in requests):
            raise BadInput(
                "lm-eval's trtllm reads a prompt's log-probabilities one row off, so it cannot score choices or drift; "
                "use Server with trtllm-serve, or tasks that generate (GSM8K, MMLU with protocol=trtllm) "
                "and --checks score,paired"
            )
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
                except MoevalError:
                    raise
                except Exception as error:  # each engine raises its own
                    cause = f"{type(error).__name__}: {first_line(error)}"
                    raise EngineError(f"lm-eval's {type(self.model).__name__} failed: {cause}") from error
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
            chosen: list[int] = []
            values: list[float] = []
            for _ in part:
                (_, tokens), (total, greedy) = next(sums)
                chosen += tokens if greedy else [UNKNOWN] * len(tokens)
                values += [total] + [0.0] * (len(tokens) - 1)
            replies.append(Reply(tuple(chosen), tuple(values)))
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
        model, arguments = load(checkpoint, name, arguments)
        session = LmEvalSession(model, checkpoint.tokenizer, requested, arguments)
        del model
        with released(session):
            yield session
