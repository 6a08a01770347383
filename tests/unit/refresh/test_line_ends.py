import pytest

from moeval import Stack, Task, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from unit.refresh.test_from_night import shifted

ROW = ("canary", "--task", "mmlu_anatomy", "--data", ".", "--set", "num_fewshot=1")


def write_subject(folder, shot):
    for split, questions in {"dev": [shot] * 5, "test": [f"Which is {n}?" for n in range(8)]}.items():
        path = folder / f"mmlu/{split}/anatomy_{split}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes("".join(f'"{question}",a,b,c,d,B\n' for question in questions).encode())


@pytest.mark.parametrize(("shot", "outcome"), [("Of\r\nthese?", "PASS"), ("Of\r\nthose?", "NOT COMPARABLE")])
def test_a_row_that_holds_a_cells_crlf_as_lf_still_gates_and_one_of_other_text_does_not(
    repository, refresh, shot, outcome
):
    write_subject(repository, "Of\nthese?")
    assert refresh(*ROW).exit_code == 0
    write_subject(repository, shot)
    case = Case(Model(name="canary"), Stack(), (Task("mmlu_anatomy", num_fewshot=1),), repository)
    judged = gate.check(case).tasks["mmlu_anatomy"]
    assert judged.outcome == outcome
    assert len(judged.drift) == (2 if outcome == "PASS" else 0)


def test_such_a_row_is_not_replaced_by_a_run_that_drifts(repository, refresh):
    write_subject(repository, "Of\nthese?")
    refresh(*ROW)
    write_subject(repository, "Of\r\nthese?")
    with shifted():
        assert "not recorded: it fails against the old row" in refresh(*ROW).output
    assert refresh(*ROW).exit_code == 0
