"""HTTP with bounded retries, a deadline and a limit on the size of a reply."""

import asyncio
import email.utils
import json
import re
import ssl
import time
import urllib.request
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import certifi
from pydantic_core import to_json

from moeval.engines.server.config import KEY_VARIABLE, ServerConfig, api_key, redact
from moeval.util.errors import EngineError, Refused, first_line

MAX_REPLY_BYTES = 64 * 2**20
LONGEST_WAIT_SECONDS = 120
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30  # seconds
_IDLE_SECONDS = 4  # uvicorn closes a connection after 5
_JSON = {"Content-Type": "application/json"}
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_INVALID_TEXT = re.compile(r"Failed to parse input at pos|produced output that does not match the expected")
Answer = TypeVar("Answer")


class RequestRejected(Refused):
    """The server will not serve a request of this form."""


class NoEndpoint(EngineError):
    pass


class _Transient(EngineError):
    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class _NoReply(_Transient):
    pass


class Silent(EngineError):
    """The server has died or hangs."""


class Failed(_Transient):
    """Status 5xx: the server is in trouble, or this request trips it up."""


class Unsupported(Failed):
    """Status 501: the server says that it lacks the feature."""


class InvalidText(Failed):
    """llama-server gives no reply if the bytes that it generated are not UTF-8."""


class Transport:
    def __init__(self, url: str, config: ServerConfig) -> None:
        self.url = url
        self.config = config
        self.retried = 0
        self._has_answered = False
        self._headers = {"Authorization": f"Bearer {key}"} if (key := api_key()) else {}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made at the first request, since it needs a running loop."""
        tls = _tls_context() if self.url.startswith("https") else True
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=tls),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(),
            proxy=_proxy_for(self.url),
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, path: str, body: dict[str, Any] | None = None, *, retry_failures: bool = True) -> bytes:
        """POST `body`, or GET if there is none. Without `retry_failures`, the first 5xx is raised as Failed."""
        for tried in range(self.config.retries + 1):
            try:
                return await self._once(self.url + path, body)
            except _Transient as error:
                would_repeat = isinstance(error, InvalidText) and body and body.get("temperature") == 0
                if would_repeat or (isinstance(error, Failed) and not retry_failures):
                    raise
                last = error
            if tried < self.config.retries:
                await asyncio.sleep(self._pause(tried, last))
        message = f"{last} (tried {self.config.retries + 1} times)"
        if not self._has_answered:
            raise EngineError(message)
        if isinstance(last, _NoReply):
            raise Silent(f"the server has died or cannot be reached: {message}{_last(body)}")
        raise EngineError(message + _last(body))

    async def once(self, path: str) -> bytes:
        """GET a page that the server may not have."""
        return await self._once(self.url + path, None)

    def _pause(self, tried: int, error: _Transient) -> float:
        self.retried += 1
        return max(min(_FIRST_PAUSE * 2 ** min(tried, 16), _LONGEST_PAUSE), error.retry_after)

    async def _once(self, url: str, body: dict[str, Any] | None) -> bytes:
        content = bytearray()
        method, data, headers = ("POST", to_json(body), _JSON) if body else ("GET", None, None)
        try:
            async with (
                asyncio.timeout(self.config.timeout),
                self._session.request(method, url, data=data, headers=headers, allow_redirects=False) as response,
            ):
                async for chunk in response.content.iter_any():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise EngineError(f"{url} sent a reply of over {MAX_REPLY_BYTES // 2**20} MB")
        except TimeoutError:
            raise Silent(f"{url} did not answer within {self.config.timeout:g} s (timeout){_last(body)}") from None
        except aiohttp.ClientHttpProxyError as error:  # its own text quotes the proxy's password
            raise _NoReply(f"no reply from {url}: the proxy answered {error.status}") from None
        except aiohttp.ClientError as error:
            raise _NoReply(f"no reply from {url}: {redact(first_line(error))}") from None
        if response.status != 200:
            raise _failure(response, content.decode(errors="replace"))
        self._has_answered = True
        return bytes(content)


async def insist(send: Callable[..., Awaitable[Answer]]) -> Answer:
    """For a request that any server should take. `Failed` comes out only where the server gave a reason to decline."""
    try:
        return await send(retry_failures=False)
    except (InvalidText, Unsupported):
        raise
    except Failed:
        return await send()


def _tls_context() -> ssl.SSLContext:
    """It trusts certifi's authorities beside the system's, or those of SSL_CERT_FILE and SSL_CERT_DIR."""
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())
    return context


def _proxy_for(url: str) -> str | None:
    """Read from the environment once: aiohttp would do it in a thread for each request."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    if parts.hostname in _LOOPBACK or urllib.request.proxy_bypass(parts.netloc):  # a proxy cannot reach our loopback
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def excerpt(text: str) -> str:
    """A server's words on one short line."""
    return f"{' '.join(redact(text).split()):.300}"


def _last(body: dict[str, Any] | None) -> str:
    """A clause on the request that went unanswered. Of a prompt it gives only the length."""
    if not body:
        return ""
    short = {
        k: f"{len(v)} tokens" if k in ("prompt", "input_ids") and not isinstance(v, str) else v for k, v in body.items()
    }
    # What is particular to a request comes last in its body.
    return f"; the last request was {redact(json.dumps(dict(reversed(short.items())), default=str)):.600}"


def _failure(response: aiohttp.ClientResponse, text: str) -> EngineError:
    status = response.status
    message = f"{response.url} answered {status}: {excerpt(text)}"
    if status == 500 and _INVALID_TEXT.search(text):
        return InvalidText(f"{message}; llama-server fails so when a model generates bytes that are not UTF-8")
    if status in (404, 405):
        return NoEndpoint(message)
    if status == 429 or status >= 500:
        seconds = min(_retry_after(response.headers.get("Retry-After", "0")), LONGEST_WAIT_SECONDS)
        return {429: _Transient, 501: Unsupported}.get(status, Failed)(message, seconds)
    if status in (401, 403):
        return EngineError(f"{message}; set {KEY_VARIABLE} to its key")
    return RequestRejected(message) if status in (400, 413, 422) else EngineError(message)


def _retry_after(header: str) -> float:
    """The header holds seconds or a date."""
    if header.replace(".", "", 1).isdecimal():
        return float(header)
    try:
        date = email.utils.parsedate_tz(header)
        return email.utils.mktime_tz(date) - time.time() if date else 0
    except (OverflowError, ValueError):
        return 0
