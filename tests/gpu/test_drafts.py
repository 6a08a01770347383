"""Speculative decoding under CUDA graphs."""

import pytest
import torch

import tiny_drafters as drafters
import tiny_models as tiny
from moestack.runtime.sequence import Request

pytestmark = pytest.mark.gpu(min_sm=80)
GRAPHS = {"cuda_graph_config": {"batch_sizes": [1, 4], "piecewise_num_tokens": [32]}, "max_num_tokens": 64}


def test_mtp_in_float32_drafts_as_transformers_own():
    head = drafters.TrainedMtp()
    assert drafters.run_and_compare(head, head.folder, drafters.MTP, own_drafts=True, **GRAPHS)["graph_replays"]


@pytest.mark.parametrize("kind", drafters.OTHER_MTP)
def test_each_published_layout_of_mtp_drafts_in_graphs_as_its_layer_does(kind):
    head = drafters.RandomMtp(kind)
    assert drafters.run_and_compare(head, head.folder, drafters.MTP, **GRAPHS)["graph_replays"]


def test_eagle3_in_float32_reads_the_layers_of_a_graph():
    head = drafters.RandomEagle3(False)
    assert drafters.run_and_compare(head, head.target, head.settings, **GRAPHS)["graph_replays"]


@pytest.mark.parametrize("drafting", [drafters.NGRAM, drafters.MTP])
def test_bfloat16_departs_from_plain_decoding_only_at_near_ties(drafting):
    folder = drafters.TrainedMtp().folder
    work = [Request(request.prompt, 60) for request in drafters.mixed_work()]
    with tiny.executor(folder, dtype="bfloat16", speculative_config=drafting, **GRAPHS) as executor:
        drafted = executor.run(work)
        counters = executor.counters()
    with tiny.executor(folder, dtype="bfloat16", **GRAPHS) as executor:
        forced = [Request(each.request.prompt, 60, tuple(each.chosen_tokens)) for each in drafted]
        plain = executor.run(forced)
    same = torch.tensor([each.chosen_tokens for each in plain]) == torch.tensor([each.forced for each in forced])
    changes = torch.tensor([each.logprobs for each in plain]) - torch.tensor([each.logprobs for each in drafted])
    # A router's near-tie moves a whole token of a model this small, so a few are allowed.
    assert same.float().mean() > 0.97
    assert (changes.abs() < 0.05).float().mean() > 0.97
    assert 0 < counters["accepted_tokens"] < counters["draft_tokens"]
    assert counters["graph_replays"]
