import pytest

from moestack import kernels, reference
from recurrent_cases import Shape, worst_errors


@pytest.mark.parametrize("ops", [reference, kernels], ids=["reference", "triton"])
@pytest.mark.parametrize(
    ("shape", "repeating"),
    [
        (Shape(1, 12, 2, 20, delta=True), False),
        (Shape(1, 8, 1, 72, delta=False), False),
        (Shape(1, 8, 1, 8, True), True),
    ],
    ids=["delta rule", "mamba", "equal keys"],
)
def test_packed_steps_equal_whole_sequences_run_token_by_token(ops, shape, repeating):
    assert max(worst_errors(ops, shape, repeating=repeating)) < 5e-6
