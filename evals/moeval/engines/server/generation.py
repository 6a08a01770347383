"""Generated answers that are sampled, restricted to some tokens, or listed token by token."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial

from moeval.engines.server import front_end
from moeval.engines.server.client import Client
from moeval.engines.server.dialects.protocol import Completion, Query
from moeval.engines.server.transport import Failed, RequestRejected, insist
from moeval.formats.front_end import AsAUser, FromText
from moeval.formats.requests import Generate, Reply
from moeval.formats.run import UNKNOWN

_TRIAL_TOKENS = 4  # more than one, since a server that drafts may restrict only the first


class Generation:
    def __init__(self, client: Client) -> None:
        self.client = client
        self._restriction: str | None = None  # empty once every way has been tried in vain
        self._trying = asyncio.Lock()

    async def answer(self, request: Generate) -> Reply:
        if isinstance(request, FromText | AsAUser):
            return await front_end.answer(self.client, request)
        if not (request.top or request.allowed):
            completion = await self.client.generate(request)
            return Reply((), (), completion.finish_reason, text=completion.text)
        listed = min(request.top, self.client.top_logprobs)
        query = Query(request.prompt, request.max_tokens, request.stop, listed, sampling=request.sampling)
        if request.allowed:
            if not (restriction := await self._way_to_restrict()):
                return _declined(f"it does not follow {' or '.join(self.client.dialect.restrictions)}")
            query = replace(query, allowed=request.allowed, restriction=restriction)
        try:
            return _with_lists(await self.client.complete(query, retry_failures=False), listed)
        except (RequestRejected, Failed) as error:
            # Lists and restrictions are optional. A server that fails without them is broken, and has not declined.
            with suppress(RequestRejected, Failed):
                await insist(partial(self.client.complete, Query(query.prompt, sampling=query.sampling)))
            return _declined(str(error))

    async def _way_to_restrict(self) -> str:
        """Found by trying, and only once it is needed."""
        async with self._trying:
            if self._restriction is None:
                ways = self.client.dialect.restrictions
                self._restriction = next(iter([way for way in ways if await self._restricts(way)]), "")
        return self._restriction

    async def _restricts(self, way: str) -> bool:
        tokenizer = self.client.names.tokenizer
        letter = tokenizer.encode("Z", add_special_tokens=False)[-1]
        query = Query(tuple(tokenizer.encode("1, 2, 3, 4, 5")), _TRIAL_TOKENS, allowed=(letter,), restriction=way)
        try:
            text = (await self.client.complete(query, retry_failures=False)).text
        except (RequestRejected, Failed) as error:
            self.client.declined[way] = str(error)
            return False
        return text.replace(" ", "") == "Z" * _TRIAL_TOKENS


def _declined(why: str) -> Reply:
    return Reply((), (), "stop", text="", declined=why)


def _with_lists(completion: Completion, listed: int) -> Reply:
    """Tokens that the server left out of its lists come last, as unread."""
    if not listed:
        return Reply((), (), completion.finish_reason, text=completion.text)
    positions = [position for position in completion.positions if position.logprob is not None or position.drafted]
    left_out = [UNKNOWN] * (completion.completion_tokens - len(positions))
    if completion.trimmed_end is not None and completion.finish_reason == "stop":
        left_out[-1:] = [completion.trimmed_end]
    tokens = [position.tokens[0] if len(position.tokens) == 1 else UNKNOWN for position in positions]
    drafted = [at for at, position in enumerate(positions) if position.drafted]
    return Reply(
        (*tokens, *left_out),
        (*(position.logprob or 0.0 for position in positions), *[0.0] * len(left_out)),
        completion.finish_reason,
        completion.text,
        unread=(*drafted, *range(len(tokens), len(tokens) + len(left_out))),
        top=(*(position.top(listed) for position in positions), *[{}] * len(left_out)),
    )
