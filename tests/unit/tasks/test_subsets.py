import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeval.tasks import subsets

leaves = st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 30), min_size=1)


@pytest.mark.parametrize("rule", [subsets.proportional, subsets.equal_per_leaf])
@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(leaves, st.integers(1, 100), st.integers(0, 100))
def test_a_smaller_subset_lies_inside_a_larger_one(rule, sizes, count, more):
    assert set(rule(sizes, count)) <= set(rule(sizes, count + more))


def test_a_subset_has_its_size_reaches_every_leaf_and_follows_their_sizes():
    chosen = subsets.proportional({"large": 900, "middle": 100, "tiny": 2}, 101)
    assert [sum(item.startswith(leaf) for item in chosen) for leaf in ("large", "middle", "tiny")] == [90, 10, 1]


def test_tensorrt_llms_rule_rounds_each_subject_up():
    assert len(subsets.equal_per_leaf({f"s{number}": 100 for number in range(57)}, 4096)) == 57 * 72
