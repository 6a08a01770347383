import functools
import ssl

import pytest

from moeval.engines.server import transport

_tls_context = functools.cache(ssl.create_default_context)


@pytest.fixture(autouse=True)
def certificates_read_once(monkeypatch):
    """httpx reads them for each client, which takes longer than most of these tests."""
    monkeypatch.setattr(ssl, "create_default_context", _tls_context)


@pytest.fixture
def pauses(monkeypatch):
    """The waits between retries, which are then skipped."""
    asked, pause = [], transport.Transport._pause
    monkeypatch.setattr(transport.Transport, "_pause", lambda *arguments: asked.append(pause(*arguments)) or 0)
    return asked
