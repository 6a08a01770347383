"""What a server says of itself, and what is said when it dies. `recorded/` holds real servers' pages, shortened."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

from moeval import Generate, Server
from moeval.util.errors import BadInput, EngineError
from unit.engines.cases import checkpoint
from unit.engines.fake_server import Fake, Handler, listening

SGLANG = {"version": "1.0.1", "dtype": "half", "kv_cache_dtype": "auto", "disable_radix_cache": True, "api_key": "k"}


def recorded(name):
    record = json.loads(Path(__file__).with_name("recorded").joinpath(f"{name}.json").read_text())
    before, after = ("\n".join(lines).encode() for lines in record["metrics"])
    return record["pages"] | {"/metrics": before}, after, record["completion"]


@pytest.fixture
def opened(monkeypatch):
    @contextmanager
    def open_(fake, pages, **settings):
        listing = Handler.do_GET

        def get(handler):
            if handler.path == "/v1/models" and handler.path not in pages:
                return listing(handler)
            return handler.send(200 if handler.path in pages else 404, {}, pages.get(handler.path, {}))

        monkeypatch.setattr(Handler, "do_GET", get)
        with listening(fake) as url, Server(url=url, **settings).open(checkpoint()) as session:
            yield session

    return open_


def test_vllm_reveals_its_cache_and_its_log_the_step(opened, tmp_path):
    pages, after, _ = recorded("vllm")
    (log := tmp_path / "log").write_text("Chunked prefill is enabled with max_num_batched_tokens=512.\n")
    with opened(Fake("vllm"), pages, log=log) as session:
        before = session.controls.counters()
        pages["/metrics"] = after
        report, chunks = session.report(), session.controls.counters()["chunks"] - before["chunks"]
    assert report.settings["revealed"] == {
        "version": "0.32.0",
        "kv_cache_dtype": "auto",
        "prefix_caching": True,
        "context": 1024,
        "block_tokens": 128,
        "cache_tokens": 20480,
        "step_tokens": 512,
    }
    assert (report.counters["cached_tokens"], report.counters["steps"], chunks > 0) == (20224, 1920, True)


def test_llama_reveals_its_slots_and_its_replies_count_cache_hits(opened):
    pages, after, completion = recorded("llama")
    usage = completion["usage"]
    fake = Fake("llama", tamper=lambda body, _: (200, {}, completion) if len(body["prompt"]) > 16 else None)
    with opened(fake, pages) as session:
        session.answer([Generate((40,) * usage["prompt_tokens"], 1)], lambda count: None)
        pages["/metrics"] = after
        assert session.controls.counters()["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
        assert session.report().counters["steps"] == 1296
        assert (session.controls.serving.context, session.controls.serving.most_at_once) == (1023, 4)


def test_of_sglangs_settings_only_the_known_are_kept(opened):
    with opened(Fake("sglang"), {"/server_info": SGLANG | {"page_size": "big"}}, dtype="float16") as session:
        revealed = session.report().settings["revealed"]
    assert revealed == {"version": "1.0.1", "dtype": "half", "kv_cache_dtype": "auto", "prefix_caching": False}


@pytest.mark.parametrize("page", [b"", b"<html>", b"[]", b'vllm:cache_config_info{block_size="0"} NaN\n\xff'])
def test_pages_that_say_nothing_are_no_error(opened, page):
    with opened(Fake("vllm"), {"/metrics": page, "/version": page}) as session:
        assert (session.report().settings["revealed"], session.controls.counters()) == ({}, {})


@pytest.mark.parametrize(
    ("cache", "declared", "advice"),
    [
        ("fp8_e4m3", None, "set kv_cache_quant_algo=FP8,"),
        ("fp8", "NVFP4", "set kv_cache_quant_algo=FP8,"),
        ("auto", "FP8", "set kv_cache_quant_algo=null,"),
        ("fp8_e5m2", "fp8", None),
        ("bfloat16", None, None),
    ],
)
def test_a_cache_that_contradicts_the_declared_precision_is_refused(opened, cache, declared, advice):
    pages, *_ = recorded("vllm")
    pages["/metrics"] = pages["/metrics"].replace(b',cache_dtype="auto"', f',cache_dtype="{cache}"'.encode())
    session = opened(Fake("vllm"), pages, kv_cache_quant_algo=declared)
    if advice:
        with pytest.raises(BadInput, match=advice), session:
            pass
    else:
        with session as taken:
            assert taken.report().settings["revealed"]["kv_cache_dtype"] == cache


@pytest.mark.parametrize(
    ("info", "message"), [({}, "its dtype is 'float16'"), ({"dtype": "auto", "quantization": "fp8"}, "quantisation")]
)
def test_so_are_a_dtype_and_a_quantisation(opened, info, message):
    with pytest.raises(BadInput, match=message), opened(Fake("sglang"), {"/get_server_info": SGLANG | info}):
        pass


def test_a_running_server_that_dies_is_named_with_the_last_request_and_its_log(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEVAL_API_KEY", "the-key")
    (log := tmp_path / "log").write_text(
        "started\nRuntimeError: no room\n" + "busy\n" * 50 + "key the-key\nCUDA error: illegal address\n"
    )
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
    assert "says 'RuntimeError: no room', and ends" in message
    assert "started" not in message
