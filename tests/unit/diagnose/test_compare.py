import json

import pytest
from typer.testing import CliRunner

from moeval.cli.app import app
from moeval.diagnose.compare import sides
from moeval.formats.result import Outcome
from moeval.formats.task import TaskProtocol
from moeval.util.errors import BadInput
from unit.verdict.builders import PROTOCOL, items, right, run, task_run

THINKING = TaskProtocol(num_fewshot=5, think_end_token="</think>")
DATE = "2026-01-02T03-04-05.678"


def compare(a, b, *options):
    outcome = CliRunner().invoke(app, ["compare", str(a), str(b), *options], catch_exceptions=False)
    return outcome.exit_code, json.loads(outcome.stdout) if "--json" in options else outcome.stdout


@pytest.fixture
def save(tmp_path):
    def run_file(name, made=None, **tasks):
        made = made or run(**{task: task_run(items(scores, task)) for task, scores in tasks.items()})
        (path := tmp_path / f"run {name}.json").write_text(made.model_dump_json())
        return path

    return run_file


@pytest.fixture
def log(tmp_path):
    def write(side, scores, task="gsm8k", **changed):
        lines = [
            {
                "doc_id": row,
                "arguments": {"gen_args_0": {"arg_0": f"Q{row}", "arg_1": {"until": ["Q"]}}},
                "resps": [[f"answer\u2028{score}"]],
                "filter": name,
                "metrics": ["exact_match"],
                "prompt_hash": f"p{row}",
                "target_hash": "t",
                "exact_match": score if name == "strict" else 1.0,
            }
            | changed
            for name in ("strict", "flexible")
            for row, score in enumerate(scores)
        ]
        path = tmp_path / side / "org__model" / f"samples_{task}_{DATE}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
        return path

    return write


def test_one_task_fails_though_another_makes_up_for_it(save):
    a, b = save("a", x=right(80, 100), y=right(60, 100)), save("b", x=right(60, 100), y=right(80, 100))
    status, result = compare(a, b, "--json")
    assert (status, result["overall"]["a"], result["overall"]["b"]) == (1, 70, 70)
    assert set(result["tasks"]["x"]["paired"]["lost"]) == {f"x/{row}" for row in range(60, 80)}
    status, text = compare(a, b)
    assert [line.split()[0] for line in text.splitlines() if line.endswith("FAIL")] == ["x"]
    assert all(part in text for part in ("lost x/60", "gained y/60"))
    assert compare(a, a)[0] == 0


def test_small_losses_in_every_task_fail_overall(save):
    a, b = (save(side, **{f"t{n}": right(count, 100) for n in range(8)}) for side, count in (("a", 80), ("b", 78)))
    status, result = compare(a, b, "--json")
    assert (status, any(task["paired"]["failed"] for task in result["tasks"].values())) == (1, False)


def test_too_few_items_to_fail_is_no_pass(save):
    status, text = compare(save("a", x=[1, 0]), save("b", x=[0, 0]))
    assert (status, text.split()[0]) == (2, "MEASURED")


@pytest.mark.parametrize("b", [{"x": right(80, 90), "y": [1]}, {"x": right(80, 100)}, {"x": right(80, 110), "y": [1]}])
def test_items_on_one_side_only_are_refused_unless_asked(save, b):
    files = save("a", x=right(80, 100), y=[1]), save("b", **b)
    status, text = compare(*files)
    assert (status, "--common" in text) == (2, True)
    assert compare(*files, "--common")[0] == 0


@pytest.mark.parametrize(
    ("item", "task", "reason"),
    [
        ({"prompt_hash": "other"}, {}, "1 of 100 items, such as x/0, have other prompts"),
        ({"tokens_hash": "other"}, {}, "same text and other tokens"),
        ({}, {"protocol": TaskProtocol(num_fewshot=0)}, "num_fewshot 5 in A and 0 in B"),
    ],
)
def test_runs_with_other_prompts_are_refused_with_the_reason(save, item, task, reason):
    first, *rest = items(right(80, 100), "x")
    b = run(x=task_run([first.model_copy(update=item), *rest]).model_copy(update=task))
    status, text = compare(save("a", x=right(80, 100)), save("b", b), "--common")
    assert (status, reason in text) == (2, True)


def with_first(save, side, score, protocol=PROTOCOL, **fields):
    first, *rest = items([score, *right(80, 99)], "x")
    return save(
        side, run(x=task_run([first.model_copy(update=fields), *rest]).model_copy(update={"protocol": protocol}))
    )


@pytest.mark.parametrize(
    ("a", "b", "new_score"),
    [
        ({"gold_hash": "one"}, {"gold_hash": "other"}, 1),
        ({"text": "7"}, {"text": "7"}, 0),
        ({"text": "7", "finish_reason": "length"}, {"text": "7", "gold_hash": "one"}, 0),
        ({"choices": [-1, -2]}, {"choices": [-1.5, -1.6]}, 0),
        (
            {"choices": [-1, -2], "metrics": {"acc_norm,none": 1}},
            {"choices": [-1, -2], "metrics": {"acc_norm,none": 0}},
            0,
        ),
    ],
)
def test_runs_scored_against_other_answer_keys_are_not_comparable(save, a, b, new_score):
    files = with_first(save, "a", 1, **a), with_first(save, "b", new_score, **b)
    for order in (files, files[::-1]):
        status, result = compare(*order, "--json")
        assert (status, result["outcome"]) == (2, Outcome.NOT_COMPARABLE)
        assert all(part in result["notes"][0] for part in ("answer key", "x/0"))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ({"gold_hash": "one", "text": "7"}, {"gold_hash": "one", "text": "7"}),
        ({"gold_hash": "one", "text": "7"}, {"text": "8"}),
        ({"choices": [-1, -2]}, {"choices": [-2, -1]}),
        ({"choices": [-1]}, {"choices": [-1]}),
        ({"choices": [-1, -2]}, {"choices": [-9, -9], "finish_reason": "length"}),
        ({"choices": [-1, -2], "metrics": {"acc,none": 0.7}}, {"choices": [-1, -3], "metrics": {"acc,none": 0.9}}),
        (
            {"choices": [-1, -2], "metrics": {"acc_norm,none": 1}},
            {"choices": [-1, -3], "metrics": {"acc_norm,none": 0}},
        ),
        ({"text": "7", "protocol": THINKING}, {"text": "7", "finish_reason": "length", "protocol": THINKING}),
    ],
    ids=[
        "one key",
        "text",
        "choice",
        "greedy or not",
        "no choice listed",
        "probability",
        "by length",
        "still thinking",
    ],
)
def test_a_score_that_the_answer_explains_is_judged(save, a, b):
    status, result = compare(with_first(save, "a", 1, **a), with_first(save, "b", 0, **b), "--json")
    assert (status, result["overall"]["paired"]["lost"]) == (0, ["x/0"])


def test_logs_pair_as_files_or_folders_over_both_filters(log, tmp_path):
    a, b = log("a", right(80, 100)), log("b", right(60, 100))
    status, result = compare(a, b, "--json")
    assert (status, result["overall"]["items"], result["overall"]["a"], result["overall"]["b"]) == (1, 100, 90, 80)
    assert result["changes"][0]["new_text"] == "answer\u20280.0"
    assert compare(tmp_path / "a", tmp_path / "b", "--json") == (status, result)
    assert compare(a, b, "--metric", "exact_match,flexible")[0] == 0


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"prompt_hash": "other"}, "other prompts"),
        ({"target_hash": "other"}, "targets"),
        ({"arguments": {}}, "generation settings"),
        ({"metrics": ["acc"], "acc": 1}, "other metrics"),
    ],
)
def test_logs_of_other_questions_are_refused(log, changed, reason):
    status, text = compare(log("a", [1.0] * 20), log("b", [1.0] * 20, **changed))
    assert (status, reason in text) == (2, True)


def test_a_log_is_not_paired_with_a_run(log, save):
    files = log("a", [1.0] * 20), save("b", gsm8k=[1.0] * 20)
    for status, text in (compare(*files), compare(*reversed(files))):
        assert (status, "two runs or two logs" in text) == (2, True)


def test_a_log_that_lost_its_tasks_name_is_explained(log, tmp_path):
    a, b = log("a", [1.0] * 20), log("b", [1.0] * 20).rename(tmp_path / "after.jsonl")
    status, text = compare(a, b)
    assert (status, "B's file name" in text, "samples_TASK.jsonl" in text) == (2, True, True)
    assert compare(a.rename(tmp_path / "before.jsonl"), b)[0] == 0


def test_files_as_people_save_them(log, save):
    for a, b in [(log("a", right(8, 20)), log("b", right(6, 20))), (save("a", x=[1, 1]), save("b", x=[1, 0]))]:
        clean = compare(a, b)
        b.write_bytes(b"\xef\xbb\xbf\r\n" + b.read_bytes().replace(b"\n", b"\r\n\r\n") + b"\r\n")
        assert compare(a, b) == clean


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], r"jsonl:6: truncated or corrupt"),
        (lambda text: text[: text.rindex('{"doc_id"')], "truncated: gsm8k/2 lacks"),
        (lambda text: text + text.replace('"exact_match": 1.0', '"exact_match": 0.0'), ":7: doc_id 0 is listed twice"),
        (lambda text: text.replace('"exact_match": 1.0', '"exact_match": 87'), ":1: .*not a score from 0 to 1"),
        (lambda text: text.replace('"exact_match": 1.0', '"exact_match": NaN'), ":1: .*not a score"),
        (lambda text: text.replace("prompt_hash", "hash"), ":1: 'prompt_hash' is missing"),
        (lambda text: "[" * 10**5, ":1: truncated or corrupt"),
        (lambda text: "x" * 2**21, ":1: longer than the limit of 1 MB"),
        (lambda text: "", "holds no samples"),
    ],
)
def test_a_damaged_log_is_named(log, monkeypatch, damage, message):
    monkeypatch.setattr(sides, "MAX_LINE_BYTES", 2**20)
    path = log("a", [1.0] * 3)
    path.write_text(damage(path.read_text()))
    with pytest.raises(BadInput, match=message):
        compare(path, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "truncated or corrupt"),
        (lambda text: text.replace('"format":', '"format":9', 1), r"format 9\d is newer"),
        (lambda text: text.replace('"weights":"0123"', '"weights":"random"'), "random weights"),
        (lambda text: text + " " * 2**20, "larger than the limit of 1 MB"),
    ],
)
def test_a_damaged_run_is_named(save, monkeypatch, damage, message):
    monkeypatch.setattr("moeval.formats.run.MAX_BYTES", 2**20)
    path = save("a", x=[1, 0])
    path.write_text(damage(path.read_text()))
    with pytest.raises(BadInput, match=f"run a.json.*{message}"):
        compare(path, path)


def test_a_folder_needs_exactly_one_log_a_task(log, tmp_path):
    with pytest.raises(BadInput, match="--log_samples"):
        compare(tmp_path, tmp_path)
    log("a", [1.0]), log("b", [1.0])
    with pytest.raises(BadInput, match="two logs of one task"):
        compare(tmp_path, tmp_path)


def test_what_lm_eval_itself_logs_reads_as_our_run(tmp_path):
    from lm_eval.evaluator import evaluate
    from lm_eval.loggers import EvaluationTracker
    from lm_eval.models.huggingface import HFLM

    from moeval import Task, Transformers, canary, gate
    from moeval.tasks.catalog import load_leaves
    from unit.engines.cases import UNUSED, case

    name = "canary_choice"
    model = HFLM(str(canary.CHECKPOINT), dtype="float32", device="cpu", batch_size=8)
    results = evaluate(model, load_leaves(Task(name), None), limit=32, bootstrap_iters=0, log_samples=True)
    tracker = EvaluationTracker(output_path=str(tmp_path / "logs" / "results.json"))
    tracker.date_id = DATE
    tracker.save_results_samples(name, results["samples"][name])
    ours = gate.run(case(Transformers(dtype="float32"), UNUSED, Task(name, items=[f"{name}/{n}" for n in range(32)])))
    theirs = sides.read_side(tmp_path / "logs", None)
    logged, measured = ({i.id: (i.prompt_hash, i.score) for i in side.tasks[name].items} for side in (theirs, ours))
    assert logged == measured
    status, result = compare(tmp_path / "logs", tmp_path / "logs", "--json")
    assert status == 0
    assert result["overall"]["a"] == 100 * results["results"][name]["acc,none"]
