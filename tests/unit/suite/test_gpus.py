import multiprocessing
import os
import random
import signal
import time
from contextlib import ExitStack

import pytest

from moeval.suite import gpus, leases
from moeval.suite.gpus import GpuRequest
from moeval.suite.leases import lease
from moeval.util.errors import BadInput

pytestmark = pytest.mark.usefixtures("cards")


def free(requested, cases_per_gpu=1):
    """Whether a lease would be granted without waiting."""
    with ExitStack() as held:
        return bool(
            leases._take([gpu for gpu in gpus.visible() if requested.met_by(gpu)], requested, cases_per_gpu, held)
        )


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("2,0", ["GPU-cccc", "GPU-aaaa"]), ("GPU-bb", ["GPU-bbbb"]), ("1,-1,2", ["GPU-bbbb"]), ("", []), ("7", [])],
)
def test_only_the_callers_gpus_are_visible(monkeypatch, variable, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert [gpu.uuid for gpu in gpus.visible()] == expected


def test_a_case_takes_the_smallest_card_that_fits():
    with lease(gpus.visible(), GpuRequest(min_sm=90)) as [large], lease(gpus.visible(), GpuRequest()) as [small]:
        assert (large.sm, small.sm) == (90, 86)
        assert free(GpuRequest(memory_gb=80))
        assert not free(GpuRequest(count=2))


def test_a_shared_card_seats_so_many_and_no_case_that_needs_it_whole(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with lease(gpus.visible(), GpuRequest(), 2):
        assert free(GpuRequest(memory_gb=40), 2)
        assert not free(GpuRequest(memory_gb=50), 2)
        assert not free(GpuRequest(), 1)
        with lease(gpus.visible(), GpuRequest(), 2):
            assert not free(GpuRequest(), 2)
    with lease(gpus.visible(), GpuRequest(), 1):
        assert not free(GpuRequest(), 2)


def test_a_missing_folder_for_leases_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEVAL_LOCKS", str(tmp_path / "gone"))
    with pytest.raises(BadInput, match=r"gone \(MOEVAL_LOCKS\): No such file"):
        free(GpuRequest())


def book_at_random(seed, folder):
    chance, visible = random.Random(seed), gpus.visible()
    chance.shuffle(visible)
    for _ in range(5):
        requested = chance.choice(
            [GpuRequest(), GpuRequest(count=2), GpuRequest(count=3), GpuRequest(count=2, min_sm=90)]
        )
        with lease(visible, requested) as leased:
            assert len(leased) == requested.count
            for gpu in leased:
                (folder / gpu.uuid).mkdir()  # fails if another holds the card
            time.sleep(0.005)
            for gpu in leased:
                (folder / gpu.uuid).rmdir()


def test_rival_processes_neither_double_book_nor_deadlock(tmp_path):
    with multiprocessing.get_context("fork").Pool(6) as pool:
        pool.starmap_async(book_at_random, [(seed, tmp_path) for seed in range(6)]).get(timeout=300)
    assert free(GpuRequest(count=3))


def test_a_lease_ends_with_its_holder():
    def hold_and_die():
        with lease(gpus.visible(), GpuRequest(count=3)):
            os.kill(os.getpid(), signal.SIGKILL)

    holder = multiprocessing.get_context("fork").Process(target=hold_and_die)
    holder.start()
    holder.join()
    assert holder.exitcode == -signal.SIGKILL
    assert free(GpuRequest(count=3))


def test_a_case_sees_what_it_leased_and_skips_for_what_is_lacking(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,0")
    project.suite("""
        def test_unmarked(self, gate):
            gate.check(Scripted(name="unmarked"), GSM8K())
        def test_cpu(self, gate):
            gate.check(Scripted(name="cpu", device="cpu"), GSM8K())
        @pytest.mark.gpu(memory_gb=80)
        def test_large(self, gate):
            gate.check(Scripted(name="large"), GSM8K())
        @pytest.mark.gpu(count=2)
        def test_both(self, gate):
            gate.check(Scripted(name="both"), GSM8K())
        @pytest.mark.gpu(count=2)
        @pytest.mark.gpu(min_sm=90)
        def test_lacking(self, gate):
            gate.check(Scripted(name="lacking"), GSM8K())
        @pytest.mark.gpu(memory=80)
        def test_mistyped(self, gate):
            gate.check(Scripted(name="mistyped"), GSM8K())
    """)
    result = project.run()
    result.assert_outcomes(passed=4, skipped=1, errors=1)
    seen = {note["name"]: note["environment"]["CUDA_VISIBLE_DEVICES"] for note in project.ran()}
    assert seen == {"unmarked": "0", "cpu": "", "large": "2", "both": "0,2"}
    result.stdout.fnmatch_lines(["*needs 2 GPUs of sm90 or later; found NVIDIA H100 80GB HBM3 (86 GB, sm90), *A10G*"])


@pytest.mark.parametrize(("cuda", "status"), [("13.0", "ERROR"), ("", "SKIPPED")], ids=["broken", "absent"])
def test_a_card_that_torch_cannot_use_skips_only_if_torch_has_no_cuda(project, monkeypatch, cuda, status):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("UNUSABLE_CUDA", cuda)
    project.suite("""
        @pytest.mark.gpu
        def test_marked(self, gate):
            gate.check(Scripted(), GSM8K())
        def test_unmarked(self, gate):
            gate.check(Scripted(do="lack_a_kernel"), GSM8K())
        def test_needs_none(self, gate):
            gate.check(Scripted(), GSM8K())
    """)
    project.run("--moeval-out=results")
    assert sorted(project.statuses().values()) == sorted([status, status, "PASS"])


@pytest.mark.parametrize(("exit_status", "outcome"), [(15, "errors"), (9, "skipped")], ids=["lost card", "no driver"])
def test_a_failing_nvidia_smi_is_no_absent_card(project, tmp_path, monkeypatch, exit_status, outcome):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho trouble\nexit {exit_status}\n")
    project.suite("""
        @pytest.mark.gpu
        def test_marked(self, gate):
            gate.check(Scripted(), GSM8K())
        def test_needs_none(self, gate):
            gate.check(Scripted(), GSM8K())
    """)
    project.run().assert_outcomes(passed=1, **{outcome: 1})


def test_two_sessions_on_one_host_take_different_cards(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    project.cases(held={"do": "hang"})
    sessions = [project.start(), project.start()]
    project.wait_until(lambda: len(project.ran()) == 2)
    assert {note["environment"]["CUDA_VISIBLE_DEVICES"] for note in project.ran()} == {"1", "2"}
    (project.path / "released").touch()
    assert [session.wait() for session in sessions] == [0, 0]


def test_n_auto_starts_a_worker_for_each_seat(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    config = project.pytester.parseconfig("-p", "moeval.suite.plugin", "-p", "xdist.plugin", "--moeval-cases-per-gpu=3")
    assert config.hook.pytest_xdist_auto_num_workers(config=config) == 6
