"""Greedy completions of token ids, from a server whose abilities are found by trying them."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from moeval.engines.server.config import ServerConfig, redact
from moeval.engines.server.replies import Completion, Models, Names
from moeval.engines.server.transport import Refused, Transport
from moeval.errors import BadInput, EngineError, suggestion

M = TypeVar("M", bound=BaseModel)

# A field that is left out takes the server's default, which may come from the checkpoint's generation_config.json.
_GREEDY = {"temperature": 0, "top_p": 1, "n": 1, "seed": 0, "presence_penalty": 0, "frequency_penalty": 0}
# Beyond OpenAI's fields. Each is sent if the server accepts it; trtllm-serve refuses those that it does not know.
_EXTENSIONS = {
    "top_k": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "skip_special_tokens": False,
    "return_tokens_as_token_ids": True,
}
_SHORTER_LISTS = (5, 1)


class Client:
    def __init__(self, transport: Transport, config: ServerConfig, tokenizer: Any) -> None:
        self.transport = transport
        self.config = config
        self.names = Names(tokenizer)
        self.fields: dict[str, Any] = _GREEDY | {"stream": False, "echo": False}
        self.top_logprobs = 0
        self.echoes = False
        self.completions = 0

    async def probe(self, model: str) -> None:
        """Status 200 does not show that a field was honoured, so the lists that come back are counted."""
        self.fields["model"] = self.config.model or await self._served_name(model)
        prompt = self.names.tokenizer.encode("1, 2, 3, 4, 5")
        try:
            await self.complete(prompt, 1)
        except Refused as error:
            raise EngineError(f"the server does not complete a prompt of token ids: {error}") from None
        for field, value in _EXTENSIONS.items():
            if await self._attempt(prompt, **{field: value}):
                self.fields[field] = value
        for count in (self.config.top_logprobs, *(n for n in _SHORTER_LISTS if n < self.config.top_logprobs)):
            if (reply := await self._attempt(prompt, logprobs=count)) and (steps := self.names.steps(reply)):
                self.top_logprobs = count if len(steps[0].listed) > 1 else 1
                break
        if self.top_logprobs and (reply := await self._attempt(prompt, logprobs=1, echo=True)):
            self.echoes = len(self.names.steps(reply)) >= len(prompt)

    async def complete(self, prompt: Sequence[int], max_tokens: int, **fields: Any) -> Completion:
        body: dict[str, Any] = {"stop": []} | self.fields | self.config.extra_body | fields
        content = await self.transport.call("/v1/completions", body | {"prompt": prompt, "max_tokens": max_tokens})
        completion = self._parse(Completion, content)
        self.completions += 1
        usage = completion.usage
        if usage.prompt_tokens != len(prompt):
            raise EngineError(
                f"the server counted {usage.prompt_tokens} tokens in a prompt of {len(prompt)}: "
                "it cuts prompts short, or adds to them"
            )
        if completion.choice.finish_reason == "length" and usage.completion_tokens < max_tokens:
            raise EngineError(
                f"the server ran out of room after {usage.completion_tokens} of {max_tokens} tokens, "
                f"on a prompt of {len(prompt)}; raise its context length"
            )
        return completion

    async def _attempt(self, prompt: Sequence[int], **fields: Any) -> Completion | None:
        try:
            return await self.complete(prompt, 1, **fields)
        except Refused:
            return None

    async def _served_name(self, model: str) -> str:
        served = [entry.id for entry in self._parse(Models, await self.transport.call("/v1/models")).data]
        if len(served) == 1 or model in served:
            return model if model in served else served[0]
        raise BadInput(
            f"the server lists {len(served)} models and not {model!r}; set `model` to one{suggestion(model, served)}"
        )

    def _parse(self, schema: type[M], content: bytes) -> M:
        try:
            return schema.model_validate_json(content)
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            place = ".".join(map(str, problem["loc"])) or "its body"
            raise EngineError(redact(f"malformed reply from {self.transport.url}: {place}: {problem['msg']}")) from None
