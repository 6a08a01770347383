"""Rewrites the manual's tables and plots from `benchmarks/results`: `python benchmarks/publish.py`."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from moeval.engines.stack.faults import CATALOG
from moeval.engines.stack.faults.injection import Fault

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
GATES = ("moeval", "TensorRT-LLM", "SGLang", "vLLM")


def load(name: str) -> Any:
    return json.loads((RESULTS / f"{name}.json").read_text())


def put_table(page: str, heading: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Replaces the table whose first heading is the same."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (heading, *rows)]
    lines.insert(1, "|" + "---|" * len(heading))
    path = DOCS / page
    text, count = re.subn(
        rf"(?<=\n\n)\| {heading[0]} \|.*\n(\|.*\n)*", lambda _: "\n".join(lines) + "\n", path.read_text()
    )
    assert count == 1, f"{page} needs one table that starts with {heading[0]!r}"
    path.write_text(text)


def alarms(rows: list[dict[str, Any]], gate: str) -> str:
    judged = [row for row in rows if gate == "moeval" or not row.get("nan")]
    return f"{sum(gate in row['alarms'] for row in judged)} of {len(judged)}"


def detection_table() -> None:
    rows = load("detection_canary")
    groups = {"faults": [row for row in rows if row["faulty"]], "healthy": [row for row in rows if not row["faulty"]]}
    summary = ([label, *(alarms(group, gate) for gate in GATES)] for label, group in groups.items())
    put_table("detection.md", ["alarms", *GATES], summary)


def fault_table() -> None:
    def described(fault: Fault) -> list[str]:
        strength = "" if fault.strength is None else f"={fault.strength}"
        needs = f" It needs {', '.join(trigger.text for trigger in fault.triggers)}." if fault.triggers else ""
        return [f"`{fault.name}{strength}`", f"{fault.summary}{needs}"]

    put_table("faults.md", ["fault", "what it does"], map(described, CATALOG.values()))


def below_noise_table() -> None:
    rows = load("below_noise")

    def named_first(row: dict[str, Any]) -> bool:
        return bool(row["causes"]) and row["right"].items() <= row["causes"][0].items()

    def counted(label: str, chosen: list[dict[str, Any]]) -> list[object]:
        seen = {row["in_view"] for row in chosen}
        caught, named = sum(bool(row["alarms"]) for row in chosen), sum(map(named_first, chosen))
        return [label, len(chosen), caught, named, "yes" if seen == {True} else "no"]

    granite = [row for row in rows if row["faulty"] and "granite" in row["model"]]
    groups = {
        "Granite: routed scale 0.99, attention scale 1.02 and RoPE base × 0.9, in the stack and on disk": [
            row for row in granite if row["right"]["kind"] != "expert"
        ],
        "Granite: one expert dead": [row for row in granite if row.get("harm") == "dead"],
        "Granite: one expert halved": [row for row in granite if row.get("harm") == "halved"],
        "both canaries: the same three, and nine more each": [r for r in rows if r["faulty"] and r not in granite],
    }
    heading = ["faults", "tried", "caught", "named first", "in view"]
    put_table("detection.md", heading, (counted(*group) for group in groups.items()))


def detection_plot() -> None:
    rows = [row for row in load("detection_canary") if not row.get("nan")]
    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    styles = {
        "fault, caught": ("tab:blue", "o", lambda row: row["faulty"] and row["alarms"]),
        "fault, missed": ("tab:red", "x", lambda row: row["faulty"] and not row["alarms"]),
        "healthy": ("tab:green", "+", lambda row: not row["faulty"]),
    }
    for label, (colour, marker, belongs) in styles.items():
        chosen = list(filter(belongs, rows))
        axes.scatter(
            [max(0, r["drop"]) for r in chosen], [r["ratio"] for r in chosen], c=colour, marker=marker, label=label
        )
    for gate, margin in (("TensorRT-LLM", 3.2), ("SGLang", 5), ("vLLM", 8)):
        axes.axvline(margin, color="grey", linewidth=0.8)
        axes.text(margin, 1300, f"{gate} ", rotation=90, ha="right", va="top", color="grey")
    axes.axhline(1.5, color="black", linewidth=0.8, label="limit of the mean rule")
    axes.set(
        xscale="symlog", xlim=(-0.1, 100), yscale="log", xlabel="points lost", ylabel="drift, times the noise floor"
    )
    axes.legend(loc="upper left")
    figure.savefig(DOCS / "detection.png", dpi=110)


def layer() -> None:
    """Even routing, in bfloat16 and FP8. The result file has the rest."""
    points: dict[tuple[str, int], dict[str, float]] = {}
    for row in load("moe_layer")["rows"]:
        suffix = {"bf16": "", "FP8_BLOCK_SCALES": ", FP8"}.get(row["format"])
        if suffix is not None and row["routing"] == "even":
            times = {kind.split()[0] + suffix: time for kind, time in row["ms"].items()}
            points.setdefault((row["shape"], row["tokens"]), {}).update(times)
    rows: list[Any] = [{"shape": shape, "tokens": tokens, "ms": times} for (shape, tokens), times in points.items()]
    kinds, shapes = list(rows[0]["ms"]), list(dict.fromkeys(row["shape"] for row in rows))
    cells = ([f"{row['ms'][kind]:.3f}" if kind in row["ms"] else "" for kind in kinds] for row in rows)
    lines = ([row["shape"], f"{row['tokens']:,}", *times] for row, times in zip(rows, cells, strict=True))
    put_table("performance.md", ["shape", "tokens", *kinds], lines)
    figure, panels = plt.subplots(1, len(shapes), figsize=(13, 3.4), layout="constrained", sharey=True)
    for shape, axes in zip(shapes, panels, strict=True):
        own = [row for row in rows if row["shape"] == shape]
        for kind in kinds:
            axes.loglog(
                [r["tokens"] for r in own],
                [r["ms"].get(kind) for r in own],
                ":" if kind.startswith("floor") else ".-",
                label=kind,
            )
        axes.set(title=shape, xlabel="tokens")
    panels[0].set_ylabel("ms")
    panels[-1].legend(fontsize="small", loc="lower right")
    figure.savefig(DOCS / "moe_layer.png", dpi=110)


if __name__ == "__main__":
    layer()
    detection_plot()
    detection_table()
    fault_table()
    below_noise_table()
