import re
import shutil
import subprocess

from moeval.suite import runner


def test_workers_divide_the_threads_and_a_bad_list_is_still_named(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    project.cases(a={}, b={})
    project.run("-n", "2").assert_outcomes(passed=2)
    assert {note["environment"]["OMP_NUM_THREADS"] for note in project.ran()} == {str(max(1, runner._cores() // 2))}

    (project.path / "list.txt").write_text("test_model.py\ntest_gone.py\n")
    result = project.run("-n", "1", "--moeval-list=list.txt")
    assert result.ret != 0
    assert not project.ran()
    result.stdout.fnmatch_lines(["*list.txt:2: 'test_gone.py' matches no collected test*"])


def test_remote_workers_share_no_file_with_the_controller(project, tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    project.cases(a={}, b={}, c={"do": "regress"}, d={"do": "segfault"}, e={}, waived={})
    hosts = [shutil.copytree(project.path, tmp_path / name) for name in ("east", "west")]
    gateways = []
    for host in hosts:
        server = project.start("127.0.0.1:0", module="execnet.script.socketserver", folder=host, stdout=subprocess.PIPE)
        request.addfinalizer(server.stdout.close)
        port = next(found[1] for line in server.stdout if (found := re.search(rb"127.0.0.1', (\d+)", line)))
        gateways += ["--tx", f"socket=127.0.0.1:{int(port)}//chdir={host}"]
    (project.path / "waives.txt").write_text("test_model.py::TestModel::test_it[waived] SKIP (known)\n")
    project.run("-d", *gateways, "--moeval-out=results", "--moeval-waives=waives.txt")

    assert project.statuses() == dict.fromkeys("abe", "PASS") | {"c": "REGRESSION", "d": "ERROR", "waived": "WAIVED"}
    assert "in segfault" in project.records()["d"].log
    assert not project.ran()
    assert all((host / "ran.jsonl").exists() and not (host / "results").exists() for host in hosts)
