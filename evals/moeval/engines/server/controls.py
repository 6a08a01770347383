"""Puts a server under a condition by what its requests say. Its cache is never flushed, since others may use it."""

import asyncio
import itertools
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from moeval.engines.controls import Controls
from moeval.engines.server.client import Client
from moeval.engines.server.dialects.protocol import Query
from moeval.engines.server.revealed import Revealed, read_counters
from moeval.engines.server.transport import Failed, InvalidText, RequestRejected
from moeval.formats.requests import Generate, Reply, Tokens
from moeval.formats.serving import Conditions, Counters, Serving

_BIAS = 20
_KEPT_BY_SGLANG = 32  # it refuses a prompt a few tokens short of its stated limit, and more with drafts


class ServerControls(Controls):
    def __init__(self, loop: asyncio.Runner, client: Client, revealed: Revealed) -> None:
        self.loop, self.client, self.revealed = loop, client, revealed
        self.conditions: Conditions | None = None  # those in force
        self._salt = ""
        config = client.transport.config
        context = min(filter(None, (revealed.context, config.max_seq_len)), default=None)
        if context and client.dialect.target.owner == "sglang":
            context = max(min(context, revealed.cache_tokens or context) - _KEPT_BY_SGLANG, 2)
        self.serving = Serving(
            context=context and context - 1,  # scoring a prompt generates a token after it
            block_tokens=revealed.block_tokens,
            step_tokens=revealed.step_tokens or config.max_num_tokens,
            cache_tokens=revealed.cache_tokens,
            most_at_once=min(config.concurrency, revealed.most_at_once or config.concurrency),
            shares_context=client.dialect.target.owner == "llamacpp",
            prefix_caching=revealed.prefix_caching,
            caches_scored_prompts=client.scoring == "logprob_start_len",
            drafter=(client.dialect.target.owner or "a server") if config.spec_dec_algo else None,
        )
        self._probe_drafts = 0
        self._at_opening = self.counters()
        self._plain = tuple(client.names.tokenizer.encode("1, 2, 3", add_special_tokens=False))
        self._variations: Iterator[dict[str, Any]] = itertools.cycle(
            [
                {"logit_bias": dict.fromkeys(map(str, self._plain), _BIAS)},
                {"repetition_penalty": 1.5, "repeat_penalty": 1.5},
                {"presence_penalty": 2, "frequency_penalty": 2},
                {},
            ]
        )

    @contextmanager
    def applied(self, conditions: Conditions) -> Iterator[None]:
        taken, shares, sent = self._cache_fields_taken, conditions.cache != "none", itertools.count()
        if conditions.cache == "new":
            self._salt = secrets.token_hex(8)

        def fields() -> dict[str, Any]:
            cold = not shares or (conditions.cache == "new" and next(sent) == 0)
            every = self._cache_fields(self._salt if shares else secrets.token_hex(8), cold=cold)
            return {field: every[field] for field in taken}

        self.conditions, self.client.further_fields = conditions, fields
        try:
            yield
        finally:
            self.conditions, self.client.further_fields = None, dict

    def counters(self) -> Counters:
        client = self.client
        found = self.loop.run(read_counters(client.transport, client.dialect.target.owner, self.serving.step_tokens))
        if self.serving.drafter:
            found = self._with_drafts(found)
        return found if client.cached_tokens is None else found | {"cached_tokens": client.cached_tokens}

    @contextmanager
    def scoring_probes(self) -> Iterator[None]:
        """Counts the drafts that are accepted meanwhile."""
        before = self.counters().get("accepted_tokens", 0)
        yield
        self._probe_drafts += max(self.counters().get("accepted_tokens", 0) - before, 0)

    def since_opening(self) -> dict[str, int]:
        """For the run to record. Those from a server's metrics include other clients' requests."""
        now = self.counters()
        return {
            name: now[name] - self._at_opening[name] for name in now if name in self._at_opening and name != "chunks"
        }

    async def generate(self, request: Generate) -> Reply:
        """Under a condition, what is generated only fills a batch or serves as a probe's tokens."""
        if request.ignore_eos:
            tokens = await self._continued(request)
            return Reply(tokens, (0.0,) * len(tokens), "length", unread=tuple(range(len(tokens))))
        fields = next(self._variations) if self.conditions and self.conditions.varied else {}
        if fields:
            with suppress(RequestRejected, Failed):  # a server need not take them
                query = Query(request.prompt, request.max_tokens, request.stop, fields=fields)
                return Reply((), (), (await self.client.complete(query, retry_failures=False)).finish_reason, text="")
        with suppress(InvalidText):
            completion = await self.client.complete(Query(request.prompt, request.max_tokens, request.stop))
            return Reply((), (), completion.finish_reason, text="")
        return Reply((), (), "length", text="")

    async def _continued(self, request: Generate) -> Tokens:
        """Greedy tokens, less those that the server does not name and those that are part of a character."""
        tokens: Tokens = ()
        while (missing := request.max_tokens - len(tokens)) > 0:
            named = []
            with suppress(InvalidText):
                completion = await self.client.complete(Query(request.prompt + tokens, missing, listed=1))
                named = [position.tokens[0] for position in completion.positions if len(position.tokens) == 1]
            tokens += tuple(itertools.filterfalse(self.client.names.is_fragment, named)) or self._plain
        return tokens[: request.max_tokens]

    def _with_drafts(self, found: Counters) -> Counters:
        """vLLM lists its counters of drafts only if it speculates, so among its others their absence means none."""
        counters: Counters = {"answer_tokens": 0, "probe_drafts": self._probe_drafts}
        if self.client.dialect.target.owner == "vllm" and "steps" in found:
            counters |= {"draft_tokens": 0, "accepted_tokens": 0}
        counters.update(self.client.drafting.items())
        return counters | found

    def _cache_fields(self, salt: str, *, cold: bool) -> dict[str, Any]:
        """Requests share prefixes only under one salt. llama-server has a switch instead."""
        return {self.client.dialect.salt: salt, "cache_prompt": not cold}

    @cached_property
    def _cache_fields_taken(self) -> list[str]:
        taken = []
        for field, value in self._cache_fields(secrets.token_hex(8), cold=True).items():
            self.client.further_fields = {field: value}.copy
            try:
                self.loop.run(self.client.complete(Query(self._plain), retry_failures=False))
                taken.append(field)
            except (RequestRejected, Failed) as error:
                self.client.declined[field] = str(error)
            finally:
                self.client.further_fields = dict
        return taken
