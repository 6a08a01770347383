from types import SimpleNamespace

from moeval import Engine, EngineReport, Stack
from moeval.engines.checkpoint import Checkpoint, Model
from moeval.engines.protocol import capabilities_of, traits_of, weights_of
from moeval.formats.capabilities import Capabilities, Traits

CANARY = Checkpoint(Model(name="canary"))


def test_a_session_that_states_nothing_gets_the_defaults_and_its_drift_paths():
    assert capabilities_of(SimpleNamespace()) == Capabilities()
    assert capabilities_of(SimpleNamespace(drift_paths=["decode"])) == Capabilities(phases=("decode",))


def test_a_built_in_session_can_be_narrowed_or_wrapped():
    with Stack().open(CANARY) as session:
        session.drift_paths = ("prefill",)
        assert (capabilities_of(session).phases, capabilities_of(session).flushes_cache) == (("prefill",), True)
    reports = [EngineReport(name=name, device="cpu") for name in ("stack", "mine")]
    assert [weights_of(SimpleNamespace(), report, CANARY) for report in reports] == [CANARY.fingerprint(), "unseen"]


def test_stated_traits_stand_beside_those_that_settings_imply():
    class Mine(Engine):
        traits = Traits(random_weights=True)
        open = None

    assert traits_of(Mine(device="cpu")) == Traits(random_weights=True, uses_local_gpu=False)
