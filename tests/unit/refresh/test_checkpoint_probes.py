import shutil
import zipfile
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from moeval import Stack, Task, canary, gate
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.formats.causes import Accepted
from moeval.formats.run import UNSEEN_WEIGHTS
from moeval.gate.case import Case
from moeval.refresh.checkpoint import passes, recording, sharing
from moeval.refresh.checkpoint.sharing import found_or_recorded
from moeval.refresh.replacing import old_row
from moeval.store.references import Store
from moeval.util.errors import BadInput, EngineError
from moeval.util.yamlfile import read_yaml

CHOICE, MATH = (("canary", "--task", task, "--probes-only") for task in canary.TASKS)
QUICK = Case(Model(name="canary"), Stack(), (Task("canary_choice"),), checks=("drift",))


@pytest.fixture(autouse=True)
def few_short_probes(refresh, monkeypatch):
    monkeypatch.setattr(sharing, "found_or_recorded", found_or_recorded)
    for name, value in {"TOKENS": 12, "_FEWEST": 6, "_EACH_EXPERT": 1}.items():
        monkeypatch.setattr(f"moeval.refresh.checkpoint.texts.{name}", value)


def key():
    checkpoint, [task] = gate.load(QUICK)
    return gate.key_of(QUICK, checkpoint, task)


def files(repository):
    return sorted(path.name.split(".")[1] for path in repository.glob("references/evidence/checkpoints/*"))


def origin(repository, task):
    return read_yaml(repository / f"references/{task}.yaml")["canary"][0]["moeval"]


@pytest.mark.slow
def test_tasks_and_precisions_share_one_file_which_goes_with_its_last_row(repository, refresh, monkeypatch):
    assert "6 short, long ones up to 256 tokens" in refresh(*CHOICE, "--longest-probe", "256").output
    with monkeypatch.context() as patch:
        patch.delattr(passes, "exact")
        refresh(*CHOICE, "--set", "dtype=float32")
        patch.delattr(passes, "scores")
        refresh(*MATH)
    assert files(repository) == ["bfloat16", "float32", "probes"]
    assert origin(repository, "canary_choice")["calibration"] == origin(repository, "canary_math")["calibration"]

    refresh(*MATH, "--longest-probe", "0")
    assert files(repository) == ["bfloat16", "bfloat16", "float32", "probes", "probes"]
    refresh(*CHOICE, "--longest-probe", "0")
    assert files(repository) == ["bfloat16", "float32", "probes", "probes"]


@pytest.mark.slow
def test_a_row_keeps_what_it_accepts_and_a_damaged_file_is_named_and_recorded_again(repository, refresh):
    refresh("canary", "--task", "canary_choice", "--samples", "4", "--longest-probe", "0")
    row = repository / "references/canary_choice.yaml"
    row.write_text(row.read_text() + "      accept: {cause: bos, up_to: 1, reason: our front end adds one}\n")
    file = repository / "references" / origin(repository, "canary_choice")["probes"]
    assert all(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(BadInput, match=f"{file.name} is truncated, corrupt or edited"):
        gate.check(QUICK)
    file.unlink()
    with pytest.raises(EngineError, match=f"{file.name} is lost"):
        gate.check(QUICK)

    assert refresh(*CHOICE, "--longest-probe", "0").exit_code == 0
    assert read_yaml(row)["canary"][0]["num_samples"] == len(old_row(Store(row.parent), key()).items) == 4
    notes = gate.check(replace(QUICK, fault="bos_doubled")).tasks["canary_choice"].notes
    assert "accepted: bos up to 1, because: our front end adds one" in notes
    assert any(note.startswith("as accepted, in prefill: BOS doubled") for note in notes)
    row.write_text(row.read_text().replace("cause: bos", "cause: boss"))
    with pytest.raises(BadInput, match=r"canary_choice.yaml:2: 'boss' is not a cause .* did you mean 'bos'"):
        gate.check(QUICK)


@pytest.mark.slow
def test_another_engine_keeps_the_probes_while_it_passes_them(repository, refresh, monkeypatch):
    refresh(*CHOICE, "--longest-probe", "0")
    by_stack = ("canary", "--task", "canary_choice", "--samples", "4", "--engine", "stack")
    with monkeypatch.context() as as_a_server:
        as_a_server.setattr("moeval.gate.driving.weights_of", lambda *_: UNSEEN_WEIGHTS)
        assert (refresh(*by_stack).exit_code, files(repository)) == (0, ["bfloat16", "probes"])
    opened = Stack.open
    monkeypatch.setattr(Stack, "open", lambda *given, **_: opened(*given, fault="bos_doubled"))
    assert "it fails against the old row" in refresh(*by_stack).output
    assert "no longer has the checkpoint's probes" in refresh(*by_stack, "--reason", "ours doubles it").output
    assert files(repository) == []


def test_one_edited_weight_makes_it_another_checkpoint(tmp_path):
    def identity():
        return recording.identity(Checkpoint(Model(name="canary", path=folder)))

    folder = shutil.copytree(canary.CHECKPOINT, tmp_path / "copy")
    assert (before := identity()) == recording.identity(Checkpoint(Model(name="canary")))
    weights = load_file(folder / "model.safetensors")
    max(weights.values(), key=lambda weight: weight.numel()).view(-1)[5000] += 1
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert identity() != before


def test_a_cause_that_no_check_names_cannot_be_accepted():
    with pytest.raises(BadInput, match="those are routed_scale"):
        replace(QUICK, accept=(Accepted(cause="everything", up_to=1, reason="why not"),))
