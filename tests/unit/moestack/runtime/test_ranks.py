from dataclasses import replace
from unittest import mock

import pytest
import torch

import tiny_models as tiny
from moestack.runtime import ranks


@pytest.mark.parametrize(("backend", "bound"), [("nccl", torch.device("cuda", 1)), ("gloo", None)])
def test_nccl_is_given_its_device_so_that_it_connects_before_the_weights_load(tmp_path, monkeypatch, backend, bound):
    runner_config = tiny.runner_config(None, tiny.config_of("mixtral"), tp_size=2, device="cpu")
    runner_config = replace(
        runner_config,
        settings=runner_config.settings.model_copy(update={"device": "cuda", "distributed_backend": backend}),
    )
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock())
    monkeypatch.setattr(ranks, "ModelRunner", mock.Mock())
    monkeypatch.setattr(torch.distributed, "init_process_group", start := mock.Mock())
    ranks._start(1, runner_config, str(tmp_path), torch.get_num_threads())
    assert start.call_args.kwargs["device_id"] == bound


@pytest.mark.parametrize(("cuda", "threads"), [(True, 1), (False, 2)])
def test_ranks_that_could_meet_cuda_or_a_pool_of_threads_are_not_forked(monkeypatch, cuda, threads):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    assert not ranks._may_fork(threads)
