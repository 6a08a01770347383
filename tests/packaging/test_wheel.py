import os
import subprocess
import sys
import sysconfig
import venv

from moeval import canary


def test_from_a_wheel_the_demo_runs_offline_and_the_suite_that_init_writes_passes(tmp_path, pytestconfig):
    """The new environment borrows this one's dependencies, and holds moeval from the wheel alone."""
    home, repository = tmp_path / "environment", tmp_path / "my repository"
    (repository / "evals").mkdir(parents=True)
    (repository / "evals/__init__.py").touch()
    venv.create(home)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "PYTHONPATH"))}

    def run(*command, **variables):
        done = subprocess.run(command, cwd=repository, env=environment | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    run(*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path, pytestconfig.rootpath)
    [wheel] = tmp_path.glob("moeval-*.whl")
    run(*pip, "--python", home / "bin/python", "install", "--quiet", "--no-deps", "--no-compile", wheel)
    [packages] = home.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    evidence = {path.name for path in packages.glob("moeval/canary/references/evidence/*")}
    assert evidence == {*canary.TASKS, *canary.chat.TASKS, "checkpoints"}
    assert not list(packages.glob("moeval/canary/references/evidence/*/ibm*"))

    environment |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    assert run(home / "bin/python", "-c", "import moeval; print(moeval.__file__)").startswith(str(packages))
    healthy, faulty = run(home / "bin/moeval", "demo").split("REGRESSION  canary")
    assert "PASS  canary" in healthy
    assert all(words in faulty for words in ("score    ok", "decode   FAIL", "The drift check did not."))
    run(home / "bin/moeval", "init")
    assert "2 PASS" in run(home / "bin/python", "-m", "pytest", "--moeval-out=results")
    assert "PASS  canary-chat" in run(home / "bin/moeval", "check", "canary-chat", "--samples=32", "--checks=paired")
    run(home / "bin/moeval", "report", "results")
    assert list(repository.rglob("*.html"))
