"""The checkpoint's probes from end to end, on canary-chat."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from moeval import Stack, Task, canary, gate
from moeval.cli.app import app
from moeval.engines.checkpoint import Model
from moeval.formats.requests import length
from moeval.gate.case import Case
from moeval.util.errors import Refused

QUICK = Case(
    Model(name="canary-chat"), Stack(), (Task("canary_lookup"),), references=canary.REFERENCES, checks=("drift",)
)


class InPrefill(Stack):
    """Half the work. As a server does, it states no limit and refuses what is too long."""

    @contextmanager
    def open(self, checkpoint, *, strict, fault=None):
        def answer(requests, advance):
            if max(map(length, requests)) > limit:
                raise Refused("the prompt is too long")
            return original(requests, advance)

        with super().open(checkpoint, strict=strict, fault=fault) as session:
            original, limit = session.answer, session.max_length
            session.drift_paths, session.max_length, session.answer = ["prefill"], sys.maxsize, answer
            yield session


def test_a_fault_below_the_noise_is_named_in_json_and_can_be_accepted():
    def check(*more):
        engine = ("--engine", f"{__name__}:InPrefill", "--set", "max_seq_len=600", "--fault", "routed_scale=0.99")
        arguments = ["check", "canary-chat", "--quick", "--json", "--references", str(canary.REFERENCES)]
        done = CliRunner().invoke(app, [*arguments, *engine, *more], catch_exceptions=False)
        return done.exit_code, json.loads(done.stdout)

    status, result = check()
    task = result["tasks"]["canary_lookup"]
    assert (status, [finding["failed"] for finding in task["drift"]]) == (1, [False])
    assert [(c["kind"], c["text"]) for c in result["causes"]] == [("routed_scale", "routed scale about 1% too low")]
    assert (
        "the long probes past 512 tokens were skipped: the engine refused the next: the prompt is too long"
        in task["notes"]
    )
    assert check("--accept", "routed_scale=0.01:folded into the weights")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("garbage_past=2048", {"kind": "length", "length": 4096}),
        ("positions_in_bfloat16", {"kind": "length", "length": 512}),
        ("dead_expert_in_one_layer", {"kind": "expert", "layer": 2, "expert": 15}),
        ("attention_scale=1.02", {"kind": "attention_scale"}),
        ("rope_base=0.9", {"kind": "rope"}),
        ("bos_doubled", {"kind": "bos"}),
    ],
)
def test_each_kind_of_fault_is_named_first(fault, cause):
    result = gate.check(replace(QUICK, engine=InPrefill(), fault=fault))
    assert (result.outcome, result.causes[0].model_dump(include=set(cause))) == ("REGRESSION", cause)
