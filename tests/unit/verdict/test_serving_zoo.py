"""Mock servers with one fault or one odd habit each. `benchmarks/mock_servers.py` runs them all."""

import pytest

from moeval.util.errors import EngineError
from serving_zoo import FAULTS, HABITS, Zoo, checked

QUICK = ("a stream breaks characters", "whole text loses spaces", "chat ignores the sampling fields")
DEAR = (
    *("a neighbour's penalty", "a stop takes its whole token", "always says stop", "top_p lost beside top_k"),
    *("the first token is greedy", "a block's hash ignores its parent", "generated blocks are cached wrong"),
    *("top_p stuck behind filtered lists", "lists are a position late"),
)
OF_CHAT = [fault for fault, (check, _) in FAULTS.items() if check == "chat" and fault not in QUICK]


@pytest.mark.parametrize("fault", [*QUICK, *(pytest.param(each, marks=pytest.mark.slow) for each in (*OF_CHAT, *DEAR))])
def test_a_fault_is_caught_and_named(fault):
    check, kinds = FAULTS[fault]
    result = checked(fault, check)
    assert result.outcome == "REGRESSION"
    assert result.causes[0].kind in kinds.split()


@pytest.mark.slow
@pytest.mark.parametrize("habit", HABITS)
def test_an_odd_habit_passes_the_chat_check(habit):
    assert checked(habit, "chat").outcome == "MEASURED"


@pytest.mark.slow
def test_lists_that_come_after_every_filter_pass():
    assert checked("lists after every filter", "decoding").outcome == "MEASURED"


def answering(applies, status, content=b"{}"):
    class Broken(Zoo):
        def post(self, path, body):
            return (status, content) if applies(body) else super().post(path, body)

    return Broken


@pytest.mark.parametrize(
    ("check", "zoo", "said"),
    [
        ("chat", answering(lambda body: len(body.get("messages", ())) == 2, 500), "500.*last request.*system"),
        ("chat", answering(lambda body: body.get("stream"), 200, b'data: {"choi\n\n'), "malformed reply"),
        ("chat", answering(lambda body: body.get("tools"), 0), "has died.*last request.*tools"),
        pytest.param("decoding", answering(lambda body: body.get("temperature"), 500), "500", marks=pytest.mark.slow),
    ],
    ids=["a system message", "streams", "dies", "sampling"],
)
def test_a_server_that_breaks_on_an_ordinary_request_has_not_declined_it(check, zoo, said):
    with pytest.raises(EngineError, match=said):
        checked("plain", check, zoo=zoo, retries=0)


@pytest.mark.parametrize(("field", "status"), [("tools", 500), ("stream", 501)])
def test_a_server_can_decline_what_is_optional_or_not_implemented(field, status):
    result = checked("plain", "chat", zoo=answering(lambda body: body.get(field), status), retries=0)
    [task] = result.tasks.values()
    assert result.outcome == "MEASURED"
    assert any("was not checked" in note and f"answered {status}" in note for note in task.notes)
