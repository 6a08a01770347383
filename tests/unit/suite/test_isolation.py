import os
import signal

import psutil
import pytest


def test_a_case_that_dies_or_hangs_is_an_error_with_its_log_and_the_night_goes_on(project):
    causes = {
        "segfault": "crashed: killed by signal 11",
        "run_out_of_memory": "crashed: killed by SIGKILL",
        "cuda_fault": "crashed: RuntimeError: CUDA error: an illegal memory access",
        "leave_quietly": "crashed: exited with status 0 and no result",
        "hang": "timed out after 0.02 min",
    }
    project.cases(**{name: {"do": name, "helper": True} for name in causes}, server={"do": "kill_the_server"}, last={})
    (project.path / "waives.txt").write_text("test_model.py::TestModel::test_it[hang] TIMEOUT (0.02)\n")
    result = project.run("--moeval-out=results", "--moeval-waives=waives.txt")

    records = project.records()
    assert project.statuses() == dict.fromkeys([*causes, "server"], "ERROR") | {"last": "PASS"}
    assert {name: records[name].cause[: len(cause)] for name, cause in causes.items()} == causes
    assert "in hang" in records["hang"].log
    result.stdout.fnmatch_lines(["*Captured moeval log call*", "the last words \\x1b[[]2J", "*in segfault"])
    assert "\x1b" not in result.stdout.str()
    project.wait_until(lambda: not project.survivors())


def test_cases_share_a_server_and_nothing_else(project):
    project.suite("""
        @pytest.mark.parametrize("flag", [None, None, "on", None])
        def test_it(self, gate, monkeypatch, flag):
            if flag:
                monkeypatch.setenv("FLAG", flag)
            gate.check(Scripted(), GSM8K())
    """)
    project.run().assert_outcomes(passed=4)
    children, servers = zip(*(note["pids"] for note in project.ran()), strict=True)
    assert len(set(children)) == 4
    assert servers[0] == servers[1] != servers[2]
    assert [note["environment"]["FLAG"] for note in project.ran()] == [None, None, "on", None]


def test_an_engine_that_cannot_reach_the_child_is_named(project):
    project.suite("""
        def test_it(self, gate):
            gate.check(Scripted(hook=lambda: 0), GSM8K())
    """)
    project.run().stdout.fnmatch_lines(["ERROR  the engine cannot be sent to a child process: *"])


@pytest.mark.parametrize("blow", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_pytest(project, blow):
    project.cases(stuck={"do": "hang", "helper": True})
    process = project.start()
    project.wait_until(project.ran)
    assert len(project.survivors()) == 3
    os.killpg(process.pid, blow)
    assert process.wait() != 0
    project.wait_until(lambda: not project.survivors())


def test_a_killed_worker_costs_one_case_and_leaves_nothing(project):
    project.cases(stuck={"do": "hang", "helper": True}, later={})
    process = project.start("-n", "1", "--moeval-out=results")
    project.wait_until(project.ran)
    psutil.Process(project.ran()[0]["pids"][1]).parent().kill()

    assert process.wait() == 1
    assert project.statuses() == {"stuck": "ERROR", "later": "PASS"}
    assert project.records()["stuck"].cause == "crashed: its xdist worker died"
    project.wait_until(lambda: not project.survivors())
