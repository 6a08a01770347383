"""The stack under the consistency check's conditions."""

import pytest

from moeval import Score, Stack, Task, canary, gate
from moeval.engines.controls import Conditioned
from moeval.engines.protocol import traits_of
from moeval.formats.serving import Conditions
from moeval.util.errors import BadInput
from unit.engines.cases import case, checkpoint


def test_each_condition_shows_in_the_counters_and_is_then_lifted():
    first, second = (Score((2, *range(start, start + 50)), (7, 8)) for start in (20, 90))
    with Stack(device="cpu").open(checkpoint()) as session:

        def risen(asked, *requests):
            before = session.controls.counters()
            asked.answer(requests, lambda count: None)
            return {name for name, count in session.controls.counters().items() if count > before[name]} - {"steps"}

        def under(**conditions):
            return Conditioned(session, Conditions(at_once=1, **conditions))

        assert risen(under(), first, first) == set()
        assert risen(under(cache="new"), first) == set()
        assert risen(under(cache="same"), first) == {"cached_tokens"}
        assert risen(under(step_tokens=30), first) == {"chunks"}
        assert risen(under(cache="new", cache_tokens=64), first, second) == {"evictions"}
        assert risen(session, first, first) == {"cached_tokens"}


def test_batch_invariance_is_declared_and_is_no_setting_of_the_stack():
    assert traits_of(Stack(batch_invariant=True)).batch_invariant
    with pytest.raises(BadInput, match="true or false"):
        traits_of(Stack(batch_invariant="perhaps"))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "kinds"), [(None, []), ("prefix_merge_base", ["cached", "chunked"])])
def test_the_canary_passes_and_a_fault_near_rounding_is_named(fault, kinds):
    result = gate.check(case(Stack(), canary.REFERENCES, Task("canary_math"), checks=("consistency",), fault=fault))
    assert (result.outcome, [cause.kind for cause in result.causes]) == ("REGRESSION" if fault else "PASS", kinds)
