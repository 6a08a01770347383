"""Stands in for the gate in the fork server, so that real pytest sessions run without torch.

An engine's `do` setting names one of the functions below. Each run is noted in `ran.jsonl`.
"""

import ctypes
import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import moeval
from moeval.engines.checkpoint import Checkpoint
from moeval.engines.protocol import Engine
from moeval.formats.capabilities import Traits
from moeval.formats.precision import Precision
from moeval.formats.result import Outcome, Result, ScoreFinding, TaskResult
from moeval.util import errors

SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]


class Scripted(Engine):
    traits = Traits(runs_only_our_code=True)

    def open(self, checkpoint, *, strict, fault=None):
        raise NotImplementedError


class Custom(Scripted):
    name = "stack"
    traits = Traits()


def install():
    moeval.gate = sys.modules[__name__]
    cuda = SimpleNamespace(is_available=lambda: "UNUSABLE_CUDA" not in os.environ)
    version = SimpleNamespace(cuda=os.environ.get("UNUSABLE_CUDA") or None)  # empty for a build without it
    sys.modules["torch"] = SimpleNamespace(__version__="0", cuda=cuda, version=version)
    Checkpoint.config = property(lambda self: SimpleNamespace(name_or_path=self.model.path, dtype="bfloat16"))


def check(case, progress, keep):
    settings = case.engine.settings
    note = {
        "name": settings.get("name"),
        "settings": settings,
        "pids": [os.getpid(), os.getppid()],
        "environment": {key: os.environ.get(key) for key in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "FLAG")},
        "model": case.model.model_dump(mode="json"),
        "rest": [case.fault, case.extra_acc_spec, case.checks, str(case.references), str(case.data)],
    }
    if settings.get("helper"):  # in a session of its own, as a server or a rank may be
        note["pids"].append(subprocess.Popen(SLEEPER, start_new_session=True).pid)
    with Path("ran.jsonl").open("a") as file:
        file.write(json.dumps(note) + "\n")
    outcome = globals()[settings.get("do", "succeed")]()
    failed = outcome is Outcome.REGRESSION
    score = ScoreFinding(failed=failed, reference=80, threshold=76.8, smallest_drop=4.8)
    measured = 70 if failed else 80
    task = TaskResult(outcome=outcome, items=1319, measured=measured, interval=(67, 83), score=score)
    return Result(
        model=case.model.name,
        precision=Precision(dtype="bfloat16"),
        engine=None,
        no_reference=case.no_reference,
        outcome=outcome,
        tasks={case.tasks[0].name: task},
        next_commands=["moeval explain some/model"] * failed,
    )


def succeed():
    return Outcome.PASS


def import_the_setup():
    return pkgutil.resolve_name("kernel_at_the_root:fn")()


def regress():
    return Outcome.REGRESSION


def regress_once():
    outcome = Outcome.PASS if Path("tried").exists() else Outcome.REGRESSION
    Path("tried").touch()
    return outcome


def measure():
    return Outcome.MEASURED


def segfault():
    print("the last words \x1b[2J")
    ctypes.string_at(0)


def run_out_of_memory():
    os.kill(os.getpid(), signal.SIGKILL)


def cuda_fault():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def leave_quietly():
    os._exit(0)


def lack_a_kernel():
    raise errors.Unavailable("triton needs a GPU")


def kill_the_server():
    os.kill(os.getppid(), signal.SIGKILL)
    hang()


def hang():
    while not Path("released").exists():
        time.sleep(0.02)
    return Outcome.PASS
