import os
import sys
from xml.etree import ElementTree

import pytest


def test_each_way_that_a_test_can_end_gets_its_own_status(project):
    project.suite("""
        def test_passes(self, gate):
            assert gate.check(Scripted(), GSM8K()).tasks["gsm8k"].measured == 80
        def test_regresses(self, gate):
            gate.check(Scripted(do="regress"), GSM8K())
        def test_cannot_fail(self, gate):
            gate.check(Scripted(do="measure"), GSM8K())
        def test_lacks(self, gate):
            gate.check(Scripted(do="lack_a_kernel"), GSM8K())
        def test_forgets(self, gate):
            pass
        def test_has_no_gate(self):
            pass
        def test_mistypes(self, gate):
            gate.check(Scripted(), GSM8K(sample=3))
        def test_swaps(self, gate):
            gate.check(GSM8K(), Scripted())
        def test_asserts(self, gate):
            assert gate.check(Scripted(), GSM8K()).tokens > 0
        def test_expects(self, gate):
            with pytest.raises(AssertionError) as caught:
                gate.check(Scripted(do="regress"), GSM8K())
            assert caught.value.result.outcome == "REGRESSION"
        def test_regresses_then_skips(self, gate):
            try:
                gate.check(Scripted(do="regress"), GSM8K())
            finally:
                gate.check(Scripted(do="lack_a_kernel"), GSM8K())
        def test_breaks_down(self, gate, request):
            request.addfinalizer(lambda: 1 / 0)
            gate.check(Scripted(), GSM8K())
    """)
    result = project.run("-m", "accuracy", "--moeval-out=results", "--junitxml=junit.xml")

    result.assert_outcomes(passed=3, failed=8, skipped=1, errors=1)
    errors = ["test_forgets", "test_has_no_gate", "test_mistypes", "test_swaps", "test_asserts", "test_breaks_down"]
    expected = dict.fromkeys(errors, "ERROR") | {
        "test_passes": "PASS",
        "test_regresses": "REGRESSION",
        "test_regresses_then_skips": "REGRESSION",
        "test_cannot_fail": "MEASURED",
        "test_lacks": "SKIPPED",
        "test_expects": "XFAIL",
    }
    assert project.statuses() == expected
    assert project.records()["test_cannot_fail"].failed
    result.stdout.fnmatch_lines(
        [
            "E *score    FAIL  reference 80.00, measured 70.00, threshold 76.80*",
            "ERROR  this accuracy test never called gate.check*",
            "ERROR  task 'gsm8k': unknown setting 'sample'; did you mean 'samples'?",
            "SKIPPED [[]1] test_model.py:14: triton needs a GPU",
            "*= moeval: 2 REGRESSION, 6 ERROR, 1 MEASURED, 1 SKIPPED, 1 XFAIL, 1 PASS =*",
            "REGRESSION  TestModel::test_regresses * gsm8k 70.00 (threshold 76.80)",
            "next:",
            "  moeval explain some/model",
            "  moeval report results",
        ]
    )
    result.stdout.no_fnmatch_line("*moeval/suite/*")
    regressed = ElementTree.parse(project.path / "junit.xml").find(".//testcase[@name='test_regresses']")
    assert {entry.get("name"): entry.get("value") for entry in regressed.iter("property")} == {
        "moeval.status": "REGRESSION",
        "moeval.gsm8k.outcome": "REGRESSION",
        "moeval.gsm8k.items": "1319",
        "moeval.gsm8k.score": "70.0",
        "moeval.gsm8k.reference": "80.0",
        "moeval.gsm8k.threshold": "76.8",
    }


def test_the_class_the_call_and_the_options_all_reach_the_case(project, monkeypatch):
    project.suite("""
        path, revision, tokenizer, config = "weights", "v2", "other/tokenizer", "my settings.yaml"
        def test_it(self, gate):
            gate.check(Scripted(do="measure", a=1), GSM8K(), checks=["score"], fault="f=2", extra_acc_spec="x")
    """)
    (project.path / "my settings.yaml").write_text("a: 0\nb: 2\n")
    monkeypatch.chdir(project.path.parent)
    result = project.run(project.path, "--moeval-no-reference", "--moeval-data=d", "--moeval-references=r")

    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*= moeval: 1 MEASURED =*"])
    (project.path.parent / "ran.jsonl").rename(project.path / "ran.jsonl")
    [note] = project.ran()
    weights = f"{project.path.name}/weights"
    assert note["model"] == {"name": "some/model", "path": weights, "revision": "v2", "tokenizer": "other/tokenizer"}
    assert note["settings"] == {"do": "measure", "a": 1, "b": 2}
    assert note["rest"] == ["f=2", "x", ["score"], "r", "d"]


def test_in_process_runs_the_case_in_pytest_itself(project):
    project.cases(one={})
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write("\nimport stand_in\n")
    process = project.start("--moeval-in-process")
    assert process.wait() == 0
    assert project.ran()[0]["pids"] == [process.pid, os.getpid()]


def test_outside_a_suite_the_plugin_does_and_imports_nothing(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.gpu(count=64)
        def test_unrelated(request):
            with pytest.raises(pytest.FixtureLookupError):
                request.getfixturevalue("gate")
            loaded = {name for name in sys.modules if name.startswith(("moeval.", "torch", "lm_eval", "pydantic"))}
            plugin = {"moeval.suite", "moeval.suite.base", "moeval.suite.options", "moeval.suite.plugin"}
            assert loaded == {"moeval.moved", *plugin}
    """)
    result = pytester.runpytest_subprocess("--disable-plugin-autoload", "-p", "moeval.suite.plugin")
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*moeval:*")
    assert not (pytester.path / ".pytest_cache" / "d").exists()


def test_the_process_that_collects_and_controls_imports_neither_torch_nor_lm_eval(project):
    project.suite("""
        def test_it(self, gate):
            import sys
            from moeval import MMLU, Stack, Transformers
            Stack(), Transformers(), MMLU()
            gate.check(Scripted(), GSM8K())
            assert not {"torch", "lm_eval", "transformers", "triton"} & set(sys.modules)
    """)
    assert project.start("--moeval-out=results", "--moeval-resume").wait() == 0


@pytest.mark.parametrize(
    "option", ["shard=0/2", "shard=3/2", "shard=2", "timeout=0", "timeout=nan", "night=../up", "cases-per-gpu=0"]
)
def test_a_bad_option_is_refused(project, option):
    result = project.run(f"--moeval-{option}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*--moeval-{option.partition('=')[0]}: expected *"])


def test_a_function_in_the_rootdir_reaches_the_child_from_any_folder(project, monkeypatch):
    project.cases(mine={"setup": "kernel_at_the_root:fn", "do": "import_the_setup"})
    (project.path / "kernel_at_the_root.py").write_text("from scripted import succeed as fn")
    inner = project.pytester.mkdir("inner")
    for name in ("conftest.py", "test_model.py", "scripted.py", "stand_in.py"):
        (project.path / name).rename(inner / name)
    monkeypatch.chdir(inner)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry not in ("", str(project.path))])
    project.run().assert_outcomes(passed=1)
