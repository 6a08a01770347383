"""Keeps an engine's replies to a checkpoint's probes under build/, so that they can be judged again and resampled."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from moeval.formats.evidence import Reference
from moeval.formats.row import RowKey
from moeval.formats.run import TaskRun
from moeval.store.references import Store
from moeval.verdict.below_noise import judging
from moeval.verdict.check import JudgeContext

ROOT = Path(__file__).parents[1]
RUNS, RESULTS = ROOT / "build" / "below_noise", ROOT / "benchmarks" / "results"


class Saved(BaseModel):
    name: str
    faulty: bool
    about: dict[str, Any]
    key: RowKey
    run: TaskRun

    @property
    def reference(self) -> Reference:
        reference = Store(ROOT / "references").find(self.key)
        assert reference
        return reference

    def save(self) -> None:
        RUNS.mkdir(parents=True, exist_ok=True)
        lean = self.run.model_copy(update={"token_logprobs": []})
        name = re.sub(r"[^\w.=]+", "-", f"{self.key.model} {self.name}")
        (RUNS / f"{name}.json").write_text(self.model_copy(update={"run": lean}).model_dump_json())
        print(json.dumps(self.judged()), flush=True)

    def judged(self) -> dict[str, Any]:
        judgement = judging.judge(JudgeContext(self.run, self.reference, ["drift"]), 1.5).judgement
        figures = {f"{f.label} {name}": round(value, 3) for f in judgement.stated for name, value in f.figures.items()}
        return {
            "model": self.key.model,
            "name": self.name,
            "faulty": self.faulty,
            **self.about,
            "alarms": [finding.label for finding in judgement.stated if finding.failed],
            **figures,
            "causes": [cause.model_dump(exclude_none=True) for cause in judgement.causes],
        }


def saved() -> Iterator[Saved]:
    return (Saved.model_validate_json(file.read_bytes()) for file in sorted(RUNS.glob("*.json")))


def write(name: str, rows: list[dict[str, Any]]) -> None:
    (RESULTS / f"{name}.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
