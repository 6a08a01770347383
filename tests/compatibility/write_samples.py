"""Writes a release's samples. From `tests`, with that release on the path: python -m compatibility.write_samples DIR"""

import shutil
import sys
import tempfile
from pathlib import Path

from compatibility.user import Project

MATH = "canary --task canary_math --set device=cpu"
FAULT = "--fault routed_scale=0"  # gross, so that the lists of a result are filled
RUNS = {
    "before.json": f"run {MATH} --samples 16 --out before.json",
    "after.json": f"run {MATH} --samples 16 --out after.json {FAULT}",
}
# Each file is what its command prints with --json, where `references` is the sample named `recorded`.
PRINTED = {
    "run.json": (f"run {MATH} --task canary_choice --samples 2", 0),
    "result.json": (f"check {MATH} {FAULT}", 1),
    "comparison.json": ("compare before.json after.json", 1),
    "explanation.json": (f"explain {MATH} {FAULT}", 1),
}
NIGHT = """
    import pytest
    from moeval import AccuracySuite, Stack, Task

    class TestCanary(AccuracySuite):
        model = "canary"

        def test_healthy(self, gate):
            gate.check(Stack(device="cpu"), Task("canary_math"))

        def test_faulty(self, gate):
            gate.check(Stack(device="cpu"), Task("canary_math"), checks=["paired"], fault="routed_scale=0")

        def test_skipped(self, gate):
            pytest.skip("not tonight")
"""


def write(project, target):
    def expect(status, done):
        assert done.status == status, done
        return done.out

    def keep(name, sample):
        shutil.copytree(project.path / name, target / sample, ignore=shutil.ignore_patterns(".*"))

    expect(0, project.moeval(f"refresh {MATH} --samples 32"))
    keep("references", "recorded")
    expect(0, project.moeval(f"refresh {MATH} --samples 32 --references fp8 --set quant_algo=FP8_BLOCK_SCALES"))
    keep("fp8", "fp8")
    expect(0, project.moeval(f"refresh {MATH} --samples 32 --references own --engine stack --healthy-distance 0.003"))
    keep("own", "self-recorded")
    for name, arguments in RUNS.items():
        expect(0, project.moeval(arguments))
        shutil.copy(project.path / name, target)
    for name, (arguments, status) in PRINTED.items():
        (target / name).write_text(expect(status, project.moeval(f"{arguments} --json")))
    project.write("test_night.py", NIGHT)
    expect(1, project.pytest("--moeval-out=results --moeval-night=sample"))
    keep("results", "results")
    expect(0, project.moeval("refresh --from results"))
    keep("references", "from-night")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Project(Path(folder)), Path(sys.argv[1]).resolve())
