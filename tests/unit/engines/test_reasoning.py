"""Stop strings apply after the thinking block, and unfinished reasoning counts as cut off."""

from contextlib import nullcontext

import pytest

from moeval import Engine, EngineReport, Reply, Task, gate
from moeval.tasks.loaded import LoadedTask
from moeval.util.errors import EngineError
from unit.engines.cases import UNUSED, case, checkpoint


class Scripted(Engine):
    """Says `says`, as far as the request's stop strings let it, as text or as tokens."""

    max_length = 1024

    def open(self, checkpoint, *, strict, fault=None):
        return nullcontext(self)

    def report(self):
        return EngineReport(name="scripted", device="cpu")

    def answer(self, requests, advance):
        text = self.settings["says"]
        for stop in requests[0].stop:
            text = text.partition(stop)[0]
        tokens = tuple(checkpoint().tokenizer.encode(text, add_special_tokens=False))
        if self.settings["as_text"]:
            return [Reply((), (), self.settings["ends"], text=text)]
        return [Reply(tokens, (-1.0,) * len(tokens), self.settings["ends"])]


@pytest.fixture(scope="module")
def gold():
    task = LoadedTask(Task("canary_math"), None, checkpoint().tokenizer)
    return task.leaves["canary_math"].eval_docs[0]["answer"].rpartition("#### ")[2]


def item(says, as_text, ends="length", marker="</think>"):
    task = Task("canary_math", items=["canary_math/0"], think_end_token=marker)
    run = gate.run(case(Scripted(says=says, as_text=as_text, ends=ends), UNUSED, task)).tasks[task.name]
    assert run.protocol.think_end_token == marker
    return run.items[0]


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("marker", ["</think>", "<pad>final"])
def test_the_answer_is_what_follows_the_thinking(gold, as_text, marker):
    found = item(f"Maybe #### 99999\n\nNo.{marker}\n\n#### {gold}<eos>\n\nQuestion: more", as_text, marker=marker)
    assert (found.text, found.score, found.finish_reason) == (f"#### {gold}", 1, "stop")


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("ends", ["length", "stop"])
def test_unfinished_reasoning_scores_nothing_even_if_it_holds_the_answer(gold, as_text, ends):
    found = item(f"It could be #### {gold}", as_text, ends)
    assert (found.score, found.finish_reason) == (0, "length")


def test_without_the_setting_a_stop_string_ends_the_thinking(gold):
    assert item(f"Hm.\n\n</think>#### {gold}", True, marker=None).text == "Hm."


def test_an_engine_that_strips_the_marker_is_an_error(gold):
    with pytest.raises(EngineError, match="special token"):
        item(f"Hm. final #### {gold}", True, marker="<pad>final")
