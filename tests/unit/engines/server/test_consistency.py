"""The consistency check through a server's requests."""

import pytest

import serving_zoo
from moeval import Server, Task, gate
from moeval.refresh.baseline import BaselineServer
from moeval.util.errors import EngineError
from unit.engines.cases import UNUSED, case
from unit.engines.fake_server import Fake, listening


class Caching(Fake):
    """It has a prefix cache for each salt, and a hit changes the answer if it is `faulty`."""

    def __init__(self, faulty, **how):
        super().__init__("llama", **how)
        self.faulty, self.held = faulty, set()

    def complete(self, body):
        key = (body.get("cache_salt"), tuple(body["prompt"][:64]))
        hit = key in self.held and len(body["prompt"]) > 64
        self.held.add(key)
        status, reply = Fake("llama", noise=3 * (hit and self.faulty)).complete(body)
        reply["usage"]["prompt_tokens_details"] = {"cached_tokens": 64 * hit}
        return status, reply


def checked(fake):
    with listening(fake) as url:
        task = Task("canary_math", num_fewshot=0)
        result = gate.check(case(Server(url=url, concurrency=2), UNUSED, task, checks=("consistency",)))
    return result.tasks[task.name]


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr("moeval.verdict.consistency.texts.DECODED", 8)
    monkeypatch.setattr("moeval.verdict.consistency.traffic.DECODED", 8)
    monkeypatch.setattr("moeval.verdict.consistency.texts.TOKENS", 8)


def test_a_healthy_server_is_made_cold_by_salts_and_its_hits_are_confirmed():
    fake = Caching(faulty=False)
    result = checked(fake)
    assert (result.outcome, result.causes) == ("MEASURED", [])
    [unconfirmed] = [note for note in result.notes if "did not confirm" in note]
    assert "in a crowd" in unconfirmed
    assert "cache" not in unconfirmed
    assert all(any(field in body for body in fake.bodies) for field in ("logit_bias", "cache_prompt"))
    assert not any(body["temperature"] and "seed" in body for body in fake.bodies)


@pytest.mark.parametrize("ignores", [(), ("cache_salt",)])
def test_a_fault_of_its_cache_is_named_even_if_it_ignores_the_salt(ignores):
    result = checked(Caching(faulty=True, ignores=ignores))
    assert (result.outcome, result.causes[0].kind) == ("REGRESSION", "cached")


@pytest.mark.parametrize("dialect", ["vllm", "llama"])
def test_a_decode_so_wrong_that_prefill_never_chooses_its_tokens_fails(dialect):
    result = checked(Fake(dialect, decode_noise=4))
    assert (result.outcome, result.causes[0].kind) == ("REGRESSION", "decode")


@pytest.mark.parametrize(("error", "expected"), [(0, []), (0.05, ["chunked"])])
def test_where_decode_gives_prefills_bits_a_batch_invariant_server_must_give_them_in_chunks(error, expected):
    class Chunking(serving_zoo.Zoo):
        def reused(self, prompt, salt):
            return super().reused(prompt, salt)[0], error * (len(prompt) > 1024)

    result = serving_zoo.checked("plain", "consistency", zoo=Chunking, batch_invariant=True, max_num_tokens=1024)
    assert [cause.kind for cause in result.causes] == expected


@pytest.mark.slow
def test_a_baseline_with_that_fault_judges_nothing():
    new, task = Fake("llama"), Task("canary_math", num_fewshot=0, samples=2)
    with listening(new) as url, listening(Caching(faulty=True)) as old:
        judged = case(Server(url=url, concurrency=2), UNUSED, task, checks=("paired",), baseline=BaselineServer(old))
        with pytest.raises(EngineError, match=r"the baseline at .*fails the consistency check.*cached prefix"):
            gate.check(judged)
    assert all(body["max_tokens"] == 1 for body in new.bodies)
