"""Puts chats, text and streams to a server, through the OpenAI endpoints that its users call."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import Field

from moeval.engines.server.client import Client
from moeval.engines.server.dialects.protocol import Query, as_bias
from moeval.engines.server.transport import Failed, NoEndpoint, RequestRejected, Silent, insist
from moeval.engines.server.wire import Body, Wire, read_body
from moeval.formats.front_end import AsAUser, Built, Delivered, FromText
from moeval.formats.requests import Reply, Tokens
from moeval.util.errors import EngineError

_IDS = {"return_token_ids": True}
_LISTED = 5
_NEUTRAL = ("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty")
Read = TypeVar("Read")


class _Listed(Wire):
    id: int | None = None
    token: str
    logprob: float
    top_logprobs: list["_Listed"] = []


class _Logprobs(Wire):
    content: list[_Listed] | None = None
    tokens: list[str] = []
    top_logprobs: list[dict[str, float] | None] | None = None


class _Said(Wire):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(Wire):
    text: str | None = None
    message: _Said | None = None
    delta: _Said | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Usage(Wire):
    prompt_tokens: int
    completion_tokens: int = 0


class _Whole(Body):
    choices: Annotated[list[_Choice], Field(min_length=1)]
    usage: _Usage
    prompt_token_ids: list[int] | None = None


class _Chunk(Body):
    choices: list[_Choice] = []
    usage: _Usage | None = None


class _Rendered(Body):
    prompt: str


class _Tokenized(Body):
    tokens: list[int]


async def answer(client: Client, request: FromText | AsAUser) -> Reply:
    try:
        reply = await (_built(client, request) if isinstance(request, FromText) else _delivered(client, request))
    except (RequestRejected, NoEndpoint, Failed) as error:
        plain = tuple(client.names.tokenizer.encode("1, 2, 3, 4, 5"))
        await client.complete(Query(plain))  # a server that is down has not declined
        return Reply((), (), "stop", text="", declined=str(error))
    if isinstance(reply, Delivered) and (reply.count or 0) > request.max_tokens:
        raise EngineError(f"the server generated {reply.count} tokens where max_tokens was {request.max_tokens}")
    return reply


async def _post(
    client: Client, path: str, body: dict[str, Any], read: Callable[[bytes], Read], *extras: Any, optional: bool
) -> Read:
    """With the first of `extras` that the server takes. Status 5xx is a refusal only of an `optional` feature."""
    body, call = {"model": client.dialect.target.model, "temperature": 0} | body, client.transport.call
    for extra in extras:
        try:
            return read(await call(path, body | extra, retry_failures=False))
        except EngineError as error:
            if isinstance(error, Silent):
                raise
    send = partial(call, path, body)
    return read(await (send(retry_failures=False) if optional else insist(send)))


async def _built(client: Client, request: FromText) -> Built:
    body: dict[str, Any] = {"messages": request.messages} if request.messages else {"prompt": request.text}
    if request.tools:
        body["tools"] = request.tools
    if request.thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    path = "/v1/chat/completions" if request.messages else "/v1/completions"
    lists = {"logprobs": True, "top_logprobs": _LISTED} if request.messages else {"logprobs": _LISTED}
    read, optional = partial(read_body, _Whole), bool(request.tools) or request.thinking is not None
    whole = await _post(client, path, body | {"max_tokens": 1}, read, _IDS | lists, lists, optional=optional)
    choice, count = whole.choices[0], whole.usage.prompt_tokens
    prompt = tuple(whole.prompt_token_ids or choice.prompt_token_ids or ()) or None
    if prompt is None and client.dialect.target.owner == "llamacpp":
        prompt = await _as_llama_builds_it(client, body, count)
    return Built((), (), "length", text="", count=count, prompt=prompt, likeliest=_likeliest(choice.logprobs))


async def _as_llama_builds_it(client: Client, body: dict[str, Any], count: int) -> Tokens | None:
    """These endpoints answer apart from the request itself, so they count only if they agree with its length."""
    post = partial(_post, client, optional=True)
    with suppress(EngineError):
        text = body.get("prompt") or (await post("/apply-template", body, partial(read_body, _Rendered))).prompt
        tokens = (
            await post("/tokenize", {"content": text, "add_special": True}, partial(read_body, _Tokenized))
        ).tokens
        return tuple(tokens) if len(tokens) == count else None
    return None


def _likeliest(logprobs: _Logprobs | None) -> dict[str, float]:
    if logprobs and logprobs.content:
        return {entry.token: entry.logprob for entry in reversed(logprobs.content[0].top_logprobs)}
    return (logprobs.top_logprobs[0] or {}) if logprobs and logprobs.top_logprobs else {}


async def _delivered(client: Client, request: AsAUser) -> Delivered:
    path = "/v1/chat/completions" if request.messages else "/v1/completions"
    lists = {"logprobs": True, "top_logprobs": _LISTED} if request.messages else {"logprobs": 1}
    counted: dict[str, Any] = {"stream_options": {"include_usage": True}} if request.stream else {}
    read, extras = partial(_chunks, stream=request.stream), (counted | lists | _IDS, counted | lists, counted)
    chunks = await _post(client, path, _body(client, request), read, *extras, optional=bool(request.favoured))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    said = [part for choice in choices for part in (choice.message, choice.delta) if part]
    listed = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content or ()]
    names = [name for choice in choices if choice.logprobs for name in choice.logprobs.tokens]
    tokens = [token for choice in choices for token in choice.token_ids or ()]
    tokens = tokens or [entry.id for entry in listed if entry.id is not None]
    count = [None, *(chunk.usage.completion_tokens for chunk in chunks if chunk.usage)][-1]
    text = "".join(choice.text or "" for choice in choices) + "".join(part.content or "" for part in said)
    reasoning = "".join(part.reasoning or part.reasoning_content or "" for part in said)
    return Delivered(
        tuple(tokens) if count == len(tokens) else (),
        (),
        "stop" if any(choice.finish_reason == "stop" for choice in choices) else "length",
        text=text or reasoning,
        count=count,
        names=tuple(names or (entry.token for entry in listed)),
        values=tuple((entry.logprob, *(each.logprob for each in entry.top_logprobs)) for entry in listed),
        parsed=bool(reasoning) or any(part.tool_calls for part in said),
    )


def _chunks(content: bytes, *, stream: bool) -> list[_Chunk]:
    events = [content]
    if stream:
        events = [line.removeprefix(b"data:").strip() for line in content.splitlines() if line.startswith(b"data:")]
    if not (chunks := [read_body(_Chunk, event) for event in events if event != b"[DONE]"]):
        raise RequestRejected("the server does not stream")
    return chunks


def _body(client: Client, request: AsAUser) -> dict[str, Any]:
    """Penalties that the server has by default are switched off, by the fields that it is known to take."""
    taken = client.dialect.sent()
    body = {field: taken[field] for field in _NEUTRAL if field in taken} | {"max_tokens": request.max_tokens}
    if request.messages:
        body["messages"] = request.messages
    else:
        body["prompt"] = request.prompt
    if request.thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    if sampling := request.sampling:
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        body |= {"top_k": sampling.top_k} if "top_k" in taken else {}
    given = {"stream": request.stream, "stop": request.stop, "logit_bias": as_bias(request.favoured)}
    return body | {field: value for field, value in given.items() if value}
