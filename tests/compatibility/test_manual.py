"""The examples of the release's manual end as they did. `samples/0.1.0/manual` holds its code blocks, verbatim.

An example that needs a download runs on the canary, and one that takes minutes gets fewer items.
"""

import json
from types import SimpleNamespace

import pytest

import moeval
from compatibility.internals import CANARY_FOLDER
from compatibility.user import RELEASE, slow

NIGHTLY = "tests/accuracy -n auto --moeval-cases-per-gpu=1 --moeval-strict --moeval-out=results"
SHARD = "tests/accuracy --moeval-out=results --moeval-night=4711 --moeval-shard={}/4 --moeval-resume"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture
def project(project):
    project.copy("references", "references")
    project.copy("manual/my_module.py.txt", "my_module.py")
    project.copy("manual/naive.py.txt", "naive.py")
    return project


@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("compare before.json after.json", 1),
        ("compare before.json before.json", 0),
        ("run canary --task canary_choice --samples 1 --set 'system_prompt=\"End with #### 7\"'", 0),
        ("check canary --items canary_choice/0 --checks paired --engine naive:Naive", 0),
        ("check canary --items canary_choice/0 --checks paired --set moe_backend=my_module:my_experts", 0),
        slow("demo", 0),
        slow("check canary --task canary_math --items canary_math/1571,canary_math/271 --fault top_k_short", 1),
        slow("explain canary --task canary_math --fault top_k_short", 1),
        slow("explain canary --task canary_math", 0),
        slow(
            "explain canary --task canary_math --fault recycled_chunk_buffer "
            "--set moe_max_num_tokens=1500 --set max_batch_size=200",
            1,
        ),
        slow("check canary --task canary_math --samples 4 --engine naive:Naive", 0),
        slow("check canary --task canary_math --samples 4 --set moe_backend=my_module:my_experts", 0),
        slow(
            "check canary --engine lm-eval --set model_class=hf --set batch_size=32 --samples 16 --checks score,paired",
            0,
        ),
        slow("refresh canary --task canary_choice --samples 32 --references new", 0),
    ],
)
def test_a_command(project, command, status):
    for run in ("before.json", "after.json"):
        project.copy(run, run)
    done = project.moeval(command)
    assert done.status == status, done


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "statuses"),
    [
        ("test_readme", {"test_bf16[grouped]": "PASS", "test_bf16[triton]": "SKIPPED"}),
        ("test_canary", {"test_backend[grouped]": "PASS", "test_backend[triton]": "SKIPPED"}),
        ("test_detection", {"test_a_weak_router_is_seen": "XFAIL"}),
    ],
)
def test_a_test_file(project, example, statuses):
    project.copy(f"manual/{example}.py.txt", f"{example}.py")
    assert project.pytest(**NO_GPU).status == 0
    assert project.statuses() == statuses


@pytest.mark.slow
def test_a_night_from_its_refresh_to_its_report(project):
    project.copy("manual/test_canary.py.txt", "tests/accuracy/test_canary.py")
    (project.path / "references/canary_math.yaml").unlink()
    project.write("waives.txt", "tests/accuracy/test_canary.py::TestCanary::test_backend[triton] SKIP (no GPU)\n")
    assert project.moeval("refresh --tests tests/accuracy", **NO_GPU).status == 0
    assert project.moeval("refresh --unused --tests tests/accuracy", **NO_GPU).status == 0
    one_worker = NO_GPU | {"PYTEST_XDIST_AUTO_NUM_WORKERS": "1", "PYTEST_ADDOPTS": "--moeval-waives=waives.txt"}
    assert project.pytest(NIGHTLY, in_process=False, **one_worker).status == 0
    assert project.moeval("report results").status == 0
    assert project.moeval("refresh --from results --dry-run").status == 0


@pytest.mark.slow
def test_four_shards_make_one_night(project):
    project.copy("manual/test_detection.py.txt", "tests/accuracy/test_detection.py")
    assert [project.pytest(SHARD.format(shard), **NO_GPU).status for shard in (1, 2, 3, 4)] == [0] * 4
    assert project.moeval("report results").status == 0


@pytest.mark.slow
def test_init_writes_a_suite_that_passes(shared_project):
    assert shared_project.moeval("init").status == 0
    assert shared_project.pytest("tests/accuracy/test_moe_accuracy.py -k grouped", **NO_GPU).status == 0


def test_two_folders_of_lm_eval_logs_compare(project):
    for side, score in {"before": 1, "after": 0}.items():
        line = {"filter": "strict-match", "metrics": ["exact_match"], "exact_match": score, "resps": [["#### 2"]]}
        line |= {"prompt_hash": "a" * 64, "target_hash": "b" * 64, "arguments": {}}
        log = "".join(f"{json.dumps(line | {'doc_id': row})}\n" for row in range(16))
        project.write(f"lm-eval-out/{side}/samples_gsm8k_2026-01-01T00-00-00.jsonl", log)
    command = "compare lm-eval-out/before lm-eval-out/{} --metric exact_match,strict-match"
    assert [project.moeval(command.format(side)).status for side in ("before", "after")] == [0, 1]


@pytest.mark.slow
def test_a_bare_row_gates_the_score(project):
    project.copy("manual/rows.yaml", "references/canary_choice.yaml")
    done = project.moeval(
        f"check org/model --path '{CANARY_FOLDER}' --task canary_choice --samples 32 --engine naive:Naive "
        "--set quant_algo=FP8 --json"
    )
    assert (done.status, done.json["tasks"]["canary_choice"]["score"]["reference"]) == (0, 64.74)


def test_the_recipes_still_describe_engines_and_tasks():
    built = []
    names = {name: getattr(moeval, name) for name in moeval.__all__} | {"MODEL": "org/model"}
    names["gate"] = SimpleNamespace(check=lambda engine, *tasks: engine)
    for example in ("servers", "lm_eval", "reasoning"):
        lines = (RELEASE / f"manual/{example}.py.txt").read_text().splitlines()
        built += [eval(line, names) for line in lines if line and not line.startswith("#")]
    *servers, lm_eval, task = built
    assert [server.settings["command"][0] for server in servers] == ["llama-server", "vllm", "python", "trtllm-serve"]
    assert lm_eval.settings == {"model_class": "vllm", "pretrained": "org/model", "tensor_parallel_size": 2}
    assert (task.name, task.think_end_token, task.max_gen_toks) == ("gsm8k", "</think>", 8192)
