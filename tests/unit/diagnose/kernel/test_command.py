"""`moeval kernel` and `KernelSuite`, with the kernel in a process of its own."""

import json
import shlex

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from moeval.cli.app import app
from moeval.diagnose.kernel.checking import KernelCheck
from moeval.diagnose.kernel.sweeps import SWEEPS, routed
from moeval.engines.stack.kernel import saved
from moeval.engines.stack.kernel.tensors import draw_inputs
from moeval.engines.stack.kernel.weights import draw_weights
from moeval.formats.kernel import Shape
from moeval.util.errors import BadInput
from pasting import words_of

CPU = torch.device("cpu")


def kernel(*words):
    done = CliRunner().invoke(app, ["kernel", *words, "--set", "device=cpu", "--json"], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)


@pytest.fixture
def saved_call(tmp_path):
    call = routed(Shape(hidden_size=128, intermediate_size=128, experts=1, top_k=1), 65)
    saved.write(tmp_path / "call", draw_inputs(call, CPU), draw_weights(call.shape, 0, CPU), 0)
    return tmp_path / "call"


@pytest.mark.slow
def test_a_crash_is_a_finding_and_the_other_sweeps_go_on():
    status, result = kernel("kernel_zoo:crashes", "--only", "padding,values")
    assert (status, result["outcome"]) == (1, "REGRESSION")
    assert result["pattern"] == "the kernel's process is killed by SIGSEGV when all of a token's ids are -1"
    assert [sweep["symptom"] is None for sweep in result["sweeps"]] == [False, True]


@pytest.mark.slow
def test_a_hang_is_a_finding():
    status, result = kernel("kernel_zoo:hangs", "--only", "empty,values", "--set", "timeout=3")
    assert (status, result["sweeps"][0]["symptom"]["kind"], result["sweeps"][1]["calls"]) == (1, "hung", 0)


@pytest.mark.slow
def test_a_healthy_kernel_passes_and_is_timed():
    status, result = kernel("kernel_zoo:exact", "--like", "canary")
    assert (status, [each["tokens"] for each in result["timings"]]) == (0, [1, 16, 256])
    assert [sweep["name"] for sweep in result["sweeps"] if not sweep["calls"]] == ["graphs", "routing"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sweep", "pattern"),
    [
        ("last_row_dropped", "rows", "the last row is zero when rows % 64 == 1"),
        ("workspace_cleared_by_product", "dirty", "when it follows a call of 140 tokens that held NaN"),
    ],
)
def test_the_pattern_is_stated_and_the_next_command_fails_again(name, sweep, pattern):
    status, result = kernel(f"kernel_zoo:{name}", "--only", sweep)
    assert (status, "follows" in result["pattern"]) == (1, "follows" in pattern)
    assert "follows" in pattern or result["pattern"] == pattern
    assert kernel(*words_of(result["next_commands"][0])[1:])[0] == 1


@pytest.mark.slow
def test_a_saved_call_is_replayed_and_shrunk(saved_call):
    status, result = kernel("kernel_zoo:last_row_dropped", "--replay", str(saved_call))
    assert (status, result["pattern"]) == (1, "the last row is zero when rows % 64 == 1")


def test_a_saved_call_passes_once_the_kernel_is_right(saved_call):
    assert kernel("kernel_zoo:exact", "--replay", str(saved_call))[0] == 0


def test_a_bad_file_is_refused(saved_call):
    other = saved_call.with_name("other")
    save_file({"weight": torch.zeros(1)}, other)
    with pytest.raises(BadInput, match="is not a call that an audit saved"):
        saved.load(other, CPU)
    other.write_bytes(saved_call.read_bytes().replace(b'format\\":1', b'format\\":2'))
    with pytest.raises(BadInput, match="format 2 is newer"):
        saved.load(other, CPU)
    other.write_bytes(saved_call.read_bytes()[:-9])
    with pytest.raises(BadInput, match="cannot read the saved call"):
        saved.load(other, CPU)


def test_a_kernel_that_declines_everything_does_not_pass(pytester):
    pytester.makepyfile(declines="def kernel(*call):\n    raise NotImplementedError('only 4096')")
    status, result = kernel("declines:kernel", "--only", "in_place")
    assert (status, result["sweeps"][0]["symptom"]["what"]) == (1, "the kernel raises NotImplementedError: only 4096")
    assert kernel("declines:kernel", "--only", "sizes")[0] == 2


def test_the_next_command_finds_a_kernel_that_only_this_process_can_import(tmp_path, monkeypatch):
    """As when pytest has put a test's folder on the path."""
    (tmp_path / "beside_a_test.py").write_text("def kernel(*call):\n    return None")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("moeval.diagnose.kernel.checking._SHRINK_SECONDS", {"cpu": 0})
    [command] = kernel("beside_a_test:kernel", "--only", "in_place")[1]["next_commands"]
    name, _, folders = shlex.split(command)[0].partition("=")
    assert (name, str(tmp_path) in folders.split(":")) == ("PYTHONPATH", True)


def test_the_next_command_has_the_earlier_sweeps_that_a_failure_needs(pytester):
    """pytest asks for one sweep at a time, and the kernel's process lives on between them."""
    pytester.makepyfile(
        remembers="""
        from kernel_zoo import exact

        sizes = set()

        def kernel(hidden, *rest):
            sizes.add(len(hidden))
            return None if {67, 21} <= sizes else exact(hidden, *rest)
        """
    )
    with KernelCheck("remembers:kernel", None, {"device": "cpu"}) as check:
        assert check.sweep(["values"], timed=False).outcome == "PASS"
        [command] = check.sweep(["in_place"], timed=False).next_commands
    assert command.endswith("--only values,in_place")


def test_pytest_runs_the_same_sweeps(pytester):
    pytester.makepyfile(
        """
        from moeval import KernelSuite

        class TestMine(KernelSuite):
            kernel = "kernel_zoo:overwrites_hidden"
            settings = {"device": "cpu"}

        class TestRight(TestMine):
            kernel = "kernel_zoo:exact"
        """
    )
    result = pytester.runpytest_inprocess("-k", "in_place or graphs")
    result.assert_outcomes(passed=1, failed=1, skipped=2, deselected=2 * len(SWEEPS) - 4)
    result.stdout.fnmatch_lines(["*the kernel changes `hidden` in place*"])
