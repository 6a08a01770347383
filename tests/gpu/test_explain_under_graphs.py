import pytest

from moeval import Stack, Task, canary
from moeval.diagnose.explain.search import explain
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case

pytestmark = pytest.mark.gpu(min_sm=80)


def explained(fault):
    stack = Stack(cuda_graph_config={"piecewise": False}, max_batch_size=128)
    return explain(Case(Model(name="canary"), stack, (Task("canary_math"),), references=canary.REFERENCES, fault=fault))


def test_the_stream_race_takes_streams_fusion_and_graphs_with_the_backend_that_graphs_need():
    """The race is staged, so this tests only the search. test_graphs.py tests the streams themselves."""
    found = explained("stream_race=8")
    transforms = {f"transforms.{name}.enabled" for name in ("multi_stream_moe", "elementwise_fusion")}
    assert set(found.culprits) == {*transforms, "cuda_graph_config.enabled", "moe_backend"}
    assert (found.divergence.layer, found.divergence.module) == (0, "shared expert")


def test_a_nan_is_traced_to_where_it_began():
    found = explained("padding_nan")
    assert set(found.culprits) == {"cuda_graph_config.enabled", "moe_backend"}
    assert (found.divergence.layer, found.divergence.module, found.divergence.error) == (0, "experts", None)
