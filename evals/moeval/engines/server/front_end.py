"""Puts chats, text and streams to a server, through the OpenAI endpoints that its users call."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import Field

from moeval.engines.server.client import Client
from moeval.engines.server.dialects.protocol import Query
from moeval.engines.server.transport import Failed, RequestRejected
from moeval.engines.server.wire import Body, Wire, read_body
from moeval.formats.front_end import Built, FromText, Streamed
from moeval.formats.requests import Reply, Tokens
from moeval.util.errors import EngineError

_IDS = {"return_token_ids": True}
_LISTED = 5


class _Listed(Wire):
    id: int | None = None
    token: str
    logprob: float
    top_logprobs: list["_Listed"] = []


class _Logprobs(Wire):
    content: list[_Listed] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class _Choice(Wire):
    text: str = ""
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


async def answer(client: Client, request: FromText | Streamed) -> Reply:
    try:
        return await (_built(client, request) if isinstance(request, FromText) else _streamed(client, request))
    except EngineError as error:  # as status 404, from a server with no such endpoint
        await client.complete(Query(request.prompt))  # a server that is down has not declined
        return Reply((), (), "stop", text="", declined=str(error))


async def _post(client: Client, path: str, body: dict[str, Any], *extras: dict[str, Any]) -> bytes:
    """With the first of `extras` that the server takes."""
    body = {"model": client.dialect.target.model, "temperature": 0} | body
    for extra in extras:
        with suppress(RequestRejected, Failed):
            return await client.transport.call(path, body | extra, retry_failures=False)
    return await client.transport.call(path, body, retry_failures=False)


async def _built(client: Client, request: FromText) -> Built:
    body: dict[str, Any] = {"messages": request.messages} if request.messages else {"prompt": request.text}
    if request.tools:
        body["tools"] = request.tools
    if request.thinking is not None:
        body["chat_template_kwargs"] = {"enable_thinking": request.thinking}
    path = "/v1/chat/completions" if request.messages else "/v1/completions"
    lists = {"logprobs": True, "top_logprobs": _LISTED} if request.messages else {"logprobs": _LISTED}
    whole = read_body(_Whole, await _post(client, path, body | {"max_tokens": 1}, _IDS | lists, lists))
    choice, count = whole.choices[0], whole.usage.prompt_tokens
    prompt = tuple(whole.prompt_token_ids or choice.prompt_token_ids or ()) or None
    if prompt is None and client.dialect.target.owner == "llamacpp":
        prompt = await _as_llama_builds_it(client, body, count)
    return Built((), (), "length", text="", count=count, prompt=prompt, likeliest=_likeliest(choice.logprobs))


async def _as_llama_builds_it(client: Client, body: dict[str, Any], count: int) -> Tokens | None:
    """These endpoints answer apart from the request itself, so they count only if they agree with its length."""
    with suppress(EngineError):
        text = body.get("prompt") or read_body(_Rendered, await _post(client, "/apply-template", body)).prompt
        tokens = read_body(_Tokenized, await _post(client, "/tokenize", {"content": text, "add_special": True})).tokens
        return tuple(tokens) if len(tokens) == count else None
    return None


def _likeliest(logprobs: _Logprobs | None) -> dict[str, float]:
    if logprobs and logprobs.content:
        return {entry.token: entry.logprob for entry in reversed(logprobs.content[0].top_logprobs)}
    return (logprobs.top_logprobs[0] or {}) if logprobs and logprobs.top_logprobs else {}


async def _streamed(client: Client, request: Streamed) -> Reply:
    body = {"prompt": request.prompt, "max_tokens": request.max_tokens, "stream": True}
    counted = {"stream_options": {"include_usage": True}, "logprobs": 1}
    content = await _post(client, "/v1/completions", body, counted | _IDS, counted)
    events = [line.removeprefix(b"data:").strip() for line in content.splitlines() if line.startswith(b"data:")]
    if not (chunks := [read_body(_Chunk, event) for event in events if event != b"[DONE]"]):
        raise RequestRejected("the server does not stream")
    choices, tokens = [choice for chunk in chunks for choice in chunk.choices], list[int]()
    for choice in choices:
        listed = choice.logprobs.content if choice.logprobs else None
        tokens += choice.token_ids or [entry.id for entry in listed or () if entry.id is not None]
    counts = [chunk.usage.completion_tokens for chunk in chunks if chunk.usage]
    named = tuple(tokens) if counts[-1:] == [len(tokens)] else ()
    return Reply(named, (), "stop", text="".join(choice.text for choice in choices))
