import numpy as np
import pytest

from moeval.formats import top_k
from moeval.formats.evidence import Probe
from moeval.util.errors import BadInput
from moeval.util.schema import parse
from moeval.verdict.distances import rejections
from moeval.verdict.drift_rules import check_drift
from unit.verdict.builders import CHOSEN, LOGPROB, moved, probes, token_logprobs

LENGTH, NOISE = 8, 0.02
LIKELIEST = {CHOSEN: LOGPROB} | {100 + rank: -2 - rank / 2 for rank in range(30)}


def packed(listed, width):
    return top_k.pack([listed] * LENGTH, width)


def check(listed, width=20, reference=LIKELIEST, chosen=None):
    new = {
        "top": packed(reference, 16),
        "floor_top_k": NOISE,
        "logprobs": [reference[CHOSEN]] * LENGTH,
        "alternatives": [],
        "alternative_gaps": [],
    }
    stored = probes(length=LENGTH)
    stored = stored.model_copy(update={"probes": [probe.model_copy(update=new) for probe in stored.probes]})
    read = token_logprobs(moved(0.5, length=LENGTH) + LOGPROB - reference[CHOSEN], ["decode"], chosen)
    return check_drift(stored, [r.model_copy(update={"top": packed(listed, width)}) for r in read], "decode", 1.5)


def lowered(by):
    return {token: value - by for token, value in LIKELIEST.items()}


@pytest.mark.parametrize("width", [5, 20])
def test_alternatives_fail_past_the_multiple_though_the_probes_own_token_is_right(width):
    findings = [check(lowered(ratio * NOISE), width) for ratio in (1, 2)]
    assert [(finding.failed, finding.top_k, finding.scale) for finding in findings] == [
        (False, True, "top-k"),
        (True, True, "top-k"),
    ]


def test_a_token_that_leaves_the_list_or_enters_it_counts():
    assert check({token: value for token, value in LIKELIEST.items() if token != 100}).failed
    assert check(LIKELIEST | {999: -3}).failed
    assert not check(LIKELIEST | {999: LIKELIEST[114] + 0.01}).failed


def test_a_token_that_the_engine_could_not_name_is_not_taken_for_a_fallen_one():
    renamed = {top_k.UNIDENTIFIED if token == 100 else token: value for token, value in LIKELIEST.items()}
    assert not check(renamed).failed
    assert not check(LIKELIEST, reference=renamed).failed


def test_tokens_that_the_engine_could_not_name_do_not_dilute_the_rest():
    named = {token: value for token, value in lowered(2 * NOISE).items() if token % 3 == 1}
    assert check(named | {top_k.UNIDENTIFIED: LIKELIEST[101]}).failed
    assert not check({CHOSEN: LOGPROB, top_k.UNIDENTIFIED: LIKELIEST[100]}).top_k


def test_a_list_of_one_token_is_no_comparison():
    assert not check(LIKELIEST, 1).top_k


def test_choosing_the_references_likeliest_token_is_right_even_if_the_probe_forces_another():
    forced_second = LIKELIEST | {CHOSEN: -9.0, 100: -0.1}
    outcomes = [
        check(forced_second, 20, forced_second, np.full((32, LENGTH), chosen_token)).failed
        for chosen_token in (100, 110, 999, CHOSEN)
    ]
    assert outcomes == [False, True, True, True]


def test_a_list_of_one_token_does_not_excuse_another_choice():
    sure = {
        "logprobs": [-0.002] * LENGTH,
        "top": packed({CHOSEN: -0.002}, 16),
        "alternatives": [],
        "alternative_gaps": [],
    }
    assert rejections(probes(length=LENGTH).probes[0].model_copy(update=sure), [999] * LENGTH).min() > 5


def test_lists_survive_packing_to_a_thousandth_of_a_nat():
    lists = [{5: -0.1234, 151_000: -7.7777, 3: -np.inf}, {}, {0: 0.0}]
    first, *rest = top_k.as_mappings(top_k.pack(lists, 4))
    assert (first, rest) == (pytest.approx({5: -0.1234, 151_000: -7.7777, 3: -64}, abs=0.001), lists[1:])
    assert top_k.pack([{}, {}], 4) is None


@pytest.mark.parametrize("top", ["", "AAAA", "not base64", packed(LIKELIEST, 16)[:-8], packed(LIKELIEST, 16)])
def test_a_corrupt_or_misaligned_list_is_refused(top):
    with pytest.raises(BadInput, match="corrupt"):
        parse(Probe, probes().probes[0].model_dump() | {"top": top})
