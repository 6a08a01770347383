"""A server that speculates is judged by the base row, and its acceptance length by its own counters."""

import shlex
import shutil
from dataclasses import dataclass, replace

import pytest
from typer.testing import CliRunner

from moeval import Generate, Score, Server, Task, gate
from moeval.cli.app import app
from moeval.gate import commands
from moeval.refresh import probes
from moeval.refresh.recording import Options, refresh
from moeval.util.errors import BadInput, EngineError
from moeval.verdict import acceptance
from unit.engines.cases import answer, case
from unit.engines.fake_server import Fake, Handler, listening
from unit.engines.toy import Toy

TASK = Task("canary_choice", samples=4, num_fewshot=0)


@dataclass
class Drafting(Fake):
    share: float = 0.5  # of the tokens after the first, that come from drafts
    strangers: int = 0  # tokens for other clients, with each of our requests
    generated: int = 0
    accepted: int = 0

    def post(self, path, body):
        status, reply = super().post(path, body)
        if status == 200:
            count = (reply.get("usage") or reply["meta_info"])["completion_tokens"]
            accepted = int(self.share * (count - 1))
            self.generated, self.accepted = self.generated + count + self.strangers, self.accepted + accepted
            if self.dialect == "llama":
                reply["timings"] = {"draft_n": count, "draft_n_accepted": accepted} if self.share else {}
            elif "meta_info" in reply and self.share:
                reply["meta_info"]["spec_verify_ct"] = count - 1 - accepted
        return status, reply

    def metrics(self):
        totals = {"iteration_tokens_total_count": self.generated, "generation_tokens_total": self.generated}
        if self.share:
            totals["spec_decode_num_draft_tokens_total"] = 2 * self.accepted
            totals["spec_decode_num_accepted_tokens_total"] = self.accepted
        return "".join(f'vllm:{name}{{engine="0"}} {value}.0\n' for name, value in totals.items()).encode()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probes, "TOKENS", 4)
        refresh(case(Toy(), folder, TASK), Options(noise_floor=0.02))
    return folder


@pytest.fixture
def served(recorded, tmp_path, monkeypatch):
    fake, listing = Drafting(), Handler.do_GET
    monkeypatch.setattr(acceptance, "_TOKENS", 7)
    monkeypatch.setattr(
        Handler, "do_GET", lambda h: h.send(200, {}, fake.metrics()) if h.path == "/metrics" else listing(h)
    )
    with listening(fake) as url:
        server = Server(url=url, concurrency=1, spec_dec_algo="Eagle3")
        yield fake, case(server, shutil.copytree(recorded, tmp_path / "references"), TASK, checks=("acceptance",))


def record(case, *extra):
    return CliRunner().invoke(app, shlex.split(commands.command("refresh", case, "--acceptance", *extra))[1:])


@pytest.mark.parametrize("dialect", ["vllm", "sglang", "llama"])
def test_a_recorded_length_passes_until_the_drafter_breaks(served, dialect):
    fake, healthy = served
    fake.dialect, file = dialect, healthy.references / f"{TASK.name}.yaml"
    before = file.read_text()
    assert record(healthy).exit_code == 0
    assert file.read_text().startswith(before)
    result = gate.check(healthy)
    [finding] = result.tasks[TASK.name].stated
    assert (result.outcome, finding.figures["length"]) == ("PASS", pytest.approx(2, abs=0.1))
    assert "no probe went through draft and verify with a draft accepted" in result.tasks[TASK.name].notes
    fake.share = 0
    result = gate.check(healthy)
    assert (result.outcome, [cause.kind for cause in result.causes]) == ("REGRESSION", ["drafter"])
    assert "no drafts are made" in result.causes[0].text


def test_a_lossless_method_uses_the_base_row_and_another_does_not(served):
    _, healthy = served
    result = gate.check(replace(healthy, checks=("paired", "drift", "acceptance")))
    notes = " ".join(result.tasks[TASK.name].notes)
    assert (result.outcome, result.precision.spec_dec_algo) == ("PASS", "EAGLE3")
    assert "acceptance length is not gated" in notes
    assert "no probe went" not in notes
    lossy = Server(**healthy.engine.settings | {"spec_dec_algo": "relaxed"})
    assert gate.check(replace(healthy, engine=lossy, checks=("paired",))).tasks[TASK.name].reference is None
    for_one_model = Server(**healthy.engine.settings | {"spec_dec_algo": "deepseek_mtp"})
    assert gate.check(replace(healthy, engine=for_one_model, checks=("paired",))).tasks[TASK.name].reference


def test_a_row_of_its_own_comes_first_and_a_bare_one_can_hold_a_length(served):
    fake, healthy = served
    file = healthy.references / f"{TASK.name}.yaml"
    lines = len((text := file.read_text()).splitlines())
    file.write_text(text + "  - accuracy: 20  # published\n    spec_dec_algo: Eagle3\n")
    assert record(healthy).exit_code == 0
    assert "# published\n    spec_dec_algo: Eagle3\n    acceptance_length:" in file.read_text()
    fake.share = 0.2
    result = gate.check(healthy)
    assert (result.outcome, result.tasks[TASK.name].reference) == ("REGRESSION", f"{file}:{lines + 1}")
    before = file.read_text()
    assert (record(healthy).exit_code, file.read_text()) == (1, before)
    assert record(healthy, "--reason", "smaller").exit_code == 0
    assert file.read_text().count("drafter:") == 1
    file.write_text(file.read_text().replace("  length: 1", "  length: 2"))
    with pytest.raises(BadInput, match="not the mean"):
        gate.check(healthy)


@pytest.mark.parametrize(
    ("changes", "why"), [({"strangers": 9}, "other clients"), ({"dialect": "trtllm"}, "not count")]
)
def test_counters_that_are_absent_or_not_ours_are_not_judged(served, changes, why):
    fake, healthy = served
    vars(fake).update(changes)
    with pytest.raises(EngineError, match=why):
        gate.check(healthy)


def test_the_placeholders_that_llama_server_gives_drafted_tokens_are_not_read(served):
    def as_drafted(_, reply):
        for entry in (reply["choices"][0]["logprobs"] or {"content": []})["content"][1:3]:
            entry |= {"logprob": 0.0, "top_logprobs": []}

    fake, healthy = served
    fake.dialect, prompt = "llama", (40, 41, 42)
    [true] = answer(healthy.engine, Generate(prompt, 4, top=2))
    fake.tamper = as_drafted
    other = (true.tokens[0], true.tokens[1] + 1)
    listed, same, parted = answer(
        healthy.engine, Generate(prompt, 4, top=2), Score(prompt, true.tokens, True), Score(prompt, other, True)
    )
    assert (listed.tokens, listed.unread, listed.top) == (true.tokens, (1, 2), (true.top[0], {}, {}, true.top[3]))
    assert (same.tokens, same.unread, parted.unread) == (true.tokens, (1, 2), (1,))
