"""What a server says of itself, and what is said when it dies."""

import pytest

from moeval import Generate, Server
from moeval.util.errors import EngineError
from unit.engines.cases import checkpoint
from unit.engines.fake_server import Fake, listening


def test_a_running_server_that_dies_is_named_with_the_last_request_and_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEVAL_API_KEY", "the-key")
    (log := tmp_path / "log").write_text("started\n" + "busy\n" * 50 + "key the-key\nCUDA error: illegal address\n")
    fake = Fake(tamper=lambda body, reply: (0, {}, b"") if body["max_tokens"] == 7 else None)
    with (
        listening(fake) as url,
        pytest.raises(EngineError) as raised,
        Server(url=url, log=log, retries=0).open(checkpoint()) as session,
    ):
        session.answer([Generate((40, 41, 42), 7)], lambda count: None)
    message = str(raised.value)
    assert message.startswith("the server has died or cannot be reached")
    assert all(part in message for part in ('"max_tokens": 7', '"prompt": "3 tokens"'))
    assert message.endswith("busy | key $MOEVAL_API_KEY | CUDA error: illegal address")
    assert "started" not in message
