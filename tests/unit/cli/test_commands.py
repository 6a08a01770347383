import json
import shlex
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from moeval import canary
from moeval.cli.app import main
from moeval.util import quiet
from moeval.util.errors import EngineError

MATH = ["canary", "--task", "canary_math", "--set", "device=cpu"]


@pytest.fixture
def moeval(capsys, monkeypatch, tmp_path):
    """Runs the command in an empty folder that holds the canary's references."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MOEVAL_DATA", raising=False)
    shutil.copytree(canary.REFERENCES, "references")

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["moeval", *map(str, words)])
        # A real command quiets the libraries as it imports them. Here they were imported long before.
        with pytest.raises(SystemExit) as stopped, quiet.libraries():
            main()
        return (stopped.value.code, *capsys.readouterr())

    return run


@pytest.mark.usefixtures("few_probes")
@pytest.mark.slow
def test_a_failure_gives_its_figures_and_a_command_that_reruns_the_lost_items(moeval):
    status, out, _ = moeval("check", *MATH, "--samples", 64, "--fault", "shared_lost")
    assert status == 1
    assert all(word in out for word in ("score    FAIL  reference", "measured", "threshold", "lost", "gained"))
    [rerun] = [shlex.split(line)[1:] for line in out.splitlines() if "--items" in line]
    status, out, _ = moeval(*rerun, "--checks", "paired")
    assert (status, out.count(": 1 -> 0"), out.count("  old '"), out.count("  new '")) == (1, 10, 10, 10)


def test_a_missing_reference_fails_unless_measuring_was_asked_for(moeval):
    other_protocol = [*MATH, "--samples", 2, "--set", "num_fewshot=0"]
    status, out, _ = moeval("check", *other_protocol)
    assert (status, "moeval refresh canary --task canary_math" in out) == (2, True)
    near = "canary_math.yaml:2 differs only in protocol: num_fewshot is 1 there and 0 here"
    assert near in " ".join(out.split())
    status, out, _ = moeval("check", *other_protocol, "--no-reference")
    assert (status, out.split()[0]) == (0, "MEASURED")
    assert near in " ".join(out.split())


@pytest.mark.parametrize("words", [["--set", "setup=sys:exit"], ["--engine", "sys:exit"]])
def test_user_code_that_exits_is_an_error(moeval, words):
    status, out, err = moeval("check", *MATH, "--samples", 1, "--checks", "score", *words)
    assert (status, out, "called sys.exit" in err) == (3, "", True)


@pytest.mark.parametrize(
    ("file", "edit", "named"),
    [
        ("generation_config.json", lambda text: text[:20], "generation_config.json is truncated or corrupt"),
        ("config.json", lambda text: json.dumps(json.loads(text) | {"hidden_size": "128"}), "hidden_size"),
        ("config.json", lambda text: text.replace("bfloat16", "bf16"), "bf16"),
        ("config.json", lambda text: text.replace("bfloat16", "float64"), "'float64' is not one of"),
        ("tokenizer.json", lambda text: "{}", "truncated or corrupt"),
        ("tokenizer.json", lambda text: text[:500], "truncated or corrupt"),
    ],
)
def test_a_broken_checkpoint_file_gets_one_line_and_status_2(moeval, tmp_path, file, edit, named):
    path = shutil.copytree(canary.CHECKPOINT, tmp_path / "model") / file
    path.write_text(edit(path.read_text()))
    status, out, err = moeval("run", *MATH, "--samples", 1, "--path", "model")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err


def test_run_falls_back_and_records_both_names_while_check_refuses(moeval):
    options = [*MATH, "--samples", 2, "--set", "moe_backend=CUTLASS"]
    with pytest.warns(UserWarning, match="'cutlass' is not installed.*'grouped' is used"):
        status, out, _ = moeval("run", *options, "--json")
    engine = json.loads(out)["engine"]
    assert (status, engine["requested"]["moe_backend"], engine["settings"]["moe_backend"]) == (0, "CUTLASS", "grouped")
    status, _, err = moeval("check", *options)
    assert (status, "'cutlass' is not installed" in err) == (3, True)


def test_a_prompt_over_the_context_is_an_error_unless_truncated_and_is_then_counted(moeval):
    options = [*MATH, "--samples", 3, "--set", "max_seq_len=128"]
    status, _, err = moeval("run", *options)
    assert (status, "truncate with max_prompt_tokens" in err) == (2, True)
    status, out, _ = moeval("run", *options, "--set", "max_prompt_tokens=60")
    assert (status, "3 prompts truncated" in out) == (0, True)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["check", "canary", "--task", "mmul", "--set", "include_path=."], "unknown task 'mmul'"),
        (["check", "not a model"], "unknown model 'not a model'"),
        (["check", *MATH, "--set", "max_num_token=5"], "did you mean 'max_num_tokens'"),
        (["check", *MATH, "--set", "moe_backend=fastest"], "unknown moe_backend 'fastest'"),
        (["check", *MATH, "--set", "moe_backend=vanilla", "--set", "cuda_graph_config.enabled=true"], "cannot capture"),
        (["check", *MATH, "--set", "setup=no_such:function"], "setup: cannot import"),
        (["check", *MATH, "--engine", "vllm"], "unknown engine 'vllm'"),
        (["check", *MATH, "--fault", "gremlin"], "unknown fault 'gremlin'"),
        (["check", "canary", "--task", "gsm8k", "--data", "nowhere"], "no data folder nowhere"),
        (["check", "canary", "--task", "canary_choice"], "canary_choice.yaml:2"),
        (["check", *MATH, "--path", "cut"], "model.safetensors is truncated or corrupt"),
        (["check", *MATH, "--path", "pickled"], "has no .safetensors file"),
        (["check", *MATH, "--no-reference", "--references", "references/canary_math.yaml"], "is a file"),
        (["check", *MATH, "--set", "samples=5"], "use --samples"),
        (["check", *MATH, "--set", "include_path=nowhere"], "nowhere is not a folder"),
        (["run", *MATH, "--out", "."], "is a folder"),
        (["refresh", *MATH, "--fault", "dead_expert"], "can never become a reference"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(moeval, tmp_path, words, named):
    (tmp_path / "references/canary_choice.yaml").write_text("canary:\n  - accuracy: [81\n".rstrip())
    for folder, file in (("cut", "model.safetensors"), ("pickled", "pytorch_model.bin")):
        shutil.copytree(canary.CHECKPOINT, folder, ignore=shutil.ignore_patterns("*.safetensors"))
        (tmp_path / folder / file).write_bytes((canary.CHECKPOINT / "model.safetensors").read_bytes()[:100_000])
    status, out, err = moeval(*words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert named in err


@pytest.mark.parametrize("out", ["references", "references/canary_math.yaml/run.json", "/proc/self/run.json"])
def test_an_unwritable_out_is_refused_before_the_measurement(moeval, monkeypatch, out):
    monkeypatch.setattr("moeval.gate.run", lambda *_: pytest.fail("measured"))
    status, _, err = moeval("run", *MATH, "--out", out)
    assert (status, f"cannot write {out}" in err) == (2, True)


def test_a_run_that_fails_leaves_no_folder_for_its_out(moeval, monkeypatch, tmp_path):
    monkeypatch.setattr("moeval.gate.run", Mock(side_effect=EngineError("crashed")))
    assert moeval("run", *MATH, "--out", "new/run.json")[0] == 3
    assert [path.name for path in tmp_path.iterdir()] == ["references"]


@pytest.mark.parametrize(("good", "bad"), [("--out", "--markdown"), ("--markdown", "--out")])
def test_a_report_with_an_unwritable_file_writes_neither(moeval, tmp_path, good, bad):
    results = Path(__file__).parents[2] / "compatibility/samples/results"
    status, _, err = moeval("report", results, good, "written", bad, "/proc/self/report")
    assert (status, "cannot write /proc/self/report" in err, (tmp_path / "written").exists()) == (2, True, False)


@pytest.mark.slow
def test_a_setup_function_in_the_current_folder_reaches_every_rank(moeval, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    (tmp_path / "local_setup.py").write_text("import os\ndef note(model): open(f'rank-{os.getpid()}', 'w').close()")
    status, _, err = moeval("run", *MATH, "--samples", 1, "--set", "setup=local_setup:note", "--set", "tp_size=2")
    assert (status, len(list(tmp_path.glob("rank-*")))) == (0, 2), err
