"""What `moeval kernel` and the audit can do only on a GPU."""

import pytest

import tiny_models
from audited import audit_of
from moeval.diagnose.kernel.checking import KernelCheck

pytestmark = pytest.mark.gpu(min_sm=90)
GRAPHS = {"batch_sizes": [4], "piecewise_num_tokens": [128]}


@pytest.mark.parametrize(
    ("name", "sweep", "words"),
    [
        ("captured_last_row_dropped", "graphs", "a CUDA graph replays it"),
        ("ids_frozen_at_capture", "graphs", "a CUDA graph replays it"),
        ("workspace_regrown", "graphs", "writes to memory that has been freed"),
        ("waits_for_the_host", "graphs", "the kernel raises"),
        ("activation_offset_in_32_bits", "offsets", "zero"),
    ],
)
def test_a_faulty_kernel_fails(name, sweep, words, monkeypatch):
    monkeypatch.setattr("moeval.diagnose.kernel.checking._SHRINK_SECONDS", {"cuda": 15})
    with KernelCheck(f"kernel_zoo:{name}", None, {}) as check:
        result = check.sweep([sweep], timed=False)
    print(result.pattern)
    assert result.outcome == "REGRESSION"
    assert words in result.pattern


@pytest.mark.parametrize("mode", ["sample", "all"])
def test_the_audit_sees_inside_graphs(mode, tmp_path):
    options = {"dtype": "bfloat16", "cuda_graph_config": GRAPHS, "audit": mode, "audit_folder": str(tmp_path)}
    work = tiny_models.requests(steps=12)
    healthy = audit_of("granitemoe", work=work, **options)
    assert [(tally.audited > 0, tally.wrong) for tally in healthy.parts.values()] == [(True, 0)] * 3
    faulty = audit_of("granitemoe", work=work, moe_backend="kernel_zoo:captured_last_row_dropped", **options)
    assert faulty.parts["experts"].failures[0].cause.kind == "expert"
    assert faulty.parts["attention"].wrong == faulty.parts["router"].wrong == 0


def test_the_audit_runs_on_two_ranks():
    found = audit_of("granitemoe", dtype="bfloat16", tp_size=2, distributed_backend="gloo", audit="all")
    assert (found.parts["experts"].audited, found.parts["experts"].wrong) == (found.rows, 0)
