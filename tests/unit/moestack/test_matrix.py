import pytest

import canary_matrix as matrix


@pytest.mark.parametrize(("rows", "gpu"), [(matrix.ON_CPU, False), (matrix.ON_GPU, True)])
def test_the_accuracy_matrix_holds_every_valid_pair_of_settings(rows, gpu):
    assert matrix.pairs_in(map(matrix.levels_of, rows)) == matrix.pairs_in(matrix.valid_combinations(gpu=gpu))
