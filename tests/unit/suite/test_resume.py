import os
from types import SimpleNamespace
from unittest import mock

import pytest

from moeval import LmEval, Server, Stack, Transformers
from moeval.store.results import find_nights
from moeval.suite import cache_keys


def test_after_a_kill_only_unfinished_cases_run_again(project):
    project.cases(a={}, b={"do": "regress"}, c={"do": "hang"}, d={})
    process = project.start("--moeval-out=results")
    project.wait_until(lambda: len(project.ran()) == 3)
    process.kill()
    process.wait()
    assert project.statuses() == {"a": "PASS", "b": "REGRESSION", "c": "NOT RUN", "d": "NOT RUN"}
    assert find_nights(project.path / "results")[-1].problems() == ["pytest did not finish"]

    (project.path / "released").touch()
    (project.path / "ran.jsonl").unlink()
    assert project.start("--moeval-out=results", "--moeval-resume", "-n", "1").wait() == 1
    assert project.names_run() == ["c", "d"]
    assert project.statuses() == dict.fromkeys("acd", "PASS") | {"b": "REGRESSION"}
    [night] = find_nights(project.path / "results")
    assert night.problems() == []


def test_nothing_is_reused_across_a_change_or_without_being_asked(project, monkeypatch):
    project.suite("""
        path, config, references = "weights", "settings.cfg", "my references"
        def test_it(self, gate):
            gate.check(Scripted(name="it"), GSM8K())
    """)
    files = {
        "code": "kernels/fused.py",
        "weights": "weights/model.safetensors",
        "settings": "settings.cfg",
        "references": "my references/evidence/gsm8k/row.json",
        "data": "data/gsm8k/test.jsonl",
    }
    for file in (project.path / name for name in files.values()):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("a: 1\n")

    def resume():
        return project.run("--moeval-resume", "--moeval-data=data").stdout

    resume()
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    resume().fnmatch_lines(["resumed: 1 of 1 cases reused"])
    assert not project.ran()
    for part, name in files.items():
        before = (project.path / name).stat()
        (project.path / name).write_text("a: 2\n")
        os.utime(project.path / name, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
        resume().fnmatch_lines([f"resumed: 0 of 1 cases reused; changed: {part}"])
    monkeypatch.setenv("FLAG", "on")
    resume().fnmatch_lines(["resumed: 0 of 1 cases reused; changed: environment"])
    project.run("--moeval-data=data")
    assert project.names_run() == ["it"]


def test_errors_custom_engines_and_a_second_call_are_run_again(project):
    project.suite("""
        def test_crash(self, gate):
            gate.check(Scripted(name="crash", do="cuda_fault"), GSM8K())
        def test_custom(self, gate):
            from scripted import Custom
            gate.check(Custom(name="custom"), GSM8K())
        def test_twice(self, gate, pytestconfig):
            for _ in range(1 + pytestconfig.option.moeval_resume):
                gate.check(Scripted(name="twice"), GSM8K())
    """)
    project.run()
    project.run("--moeval-resume")
    assert project.names_run() == ["crash", "custom", "twice"]


def test_of_the_built_in_engines_only_those_that_load_the_checkpoint_are_reused():
    earlier = [SimpleNamespace(cache_key={})]
    engines = [Stack(), Transformers(), Server(), LmEval()]
    reused = [engine.name for engine in engines if cache_keys.reusable(SimpleNamespace(engine=engine), {}, earlier)]
    assert reused == ["stack", "transformers"]


def test_neither_a_second_try_nor_resuming_it_hides_a_regression(project):
    project.cases(a={"do": "regress_once"})
    tries = [project.run("--moeval-out=results", "--moeval-night=n", *more) for more in ([], [], ["--moeval-resume"])]
    assert [tried.ret for tried in tries] == [1, 0, 1]
    assert project.statuses() == {"a": "REGRESSION"}


def test_the_order_of_the_import_phase_counts_as_code(tmp_path):
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    assert cache_keys._code((first, second)) != cache_keys._code((second, first))


def test_a_kernels_table_counts_as_code_and_a_tools_output_does_not(tmp_path):
    def cache_key():
        return cache_keys._code.__wrapped__((str(tmp_path),))

    (tmp_path / "kernels").mkdir()
    with mock.patch.object(cache_keys, "_editable_installs", list):
        before = cache_key()
        (tmp_path / "output.json").touch()
        assert cache_key() == before
        (tmp_path / "kernels" / "tiles.json").touch()
        assert cache_key() != before


def test_a_night_that_stops_early_says_how_to_go_on(project):
    project.cases(a={"do": "regress"}, b={})
    result = project.run("-x")
    result.stdout.fnmatch_lines(["*moeval: 1 REGRESSION, 1 NOT RUN*", "  pytest *-x *--moeval-resume"])


def test_results_that_cannot_be_written_fail_the_night_at_its_end(project):
    project.suite("""
        @pytest.mark.parametrize("name", ["a", "b"])
        def test_it(self, gate, name, pytestconfig):
            next(pytestconfig.rootpath.glob("results/*/*/")).joinpath("cases").touch()
            gate.check(Scripted(name=name), GSM8K())
    """)
    result = project.run("--moeval-out=results")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    assert project.names_run() == ["a", "b"]
    result.stdout.fnmatch_lines(["cannot write *cases*"])
