"""Stands in for moeval in a throw-away repository. The commit's `state` file says what `moeval check` does there."""

import json
import os
import sys
import time
from pathlib import Path

options = dict(word.partition("=")[::2] for word in sys.argv[3:])
state = Path(__file__).with_name("state").read_text().split()
checks = options.get("--checks", "score,drift,other").split(",")
tasks = [options["--task"]] if "--task" in options else ["first", "second"]
rows = Path(options["--references"], "rows.yaml")
config = Path(options["--config"]).read_text() if "--config" in options else ""
with Path(os.environ["NOTES"]).open("a") as notes:
    note = {"state": state, "words": sys.argv[2:], "pid": os.getpid(), "rows": rows.exists() and rows.read_text()}
    print(json.dumps(note | {"checks": checks, "tasks": tasks}), file=notes)

if "crash" in state:
    raise RuntimeError("Python's status for this is 1, as for a regression")
if "nan" in state:
    sys.exit(print("moeval: the engine gave a NaN or infinite log-probability on first/0", file=sys.stderr) or 3)
if "hang" in state:
    time.sleep(600)
if "moe_backend=kernel:fn" in options.get("--set", ""):
    state += __import__("kernel").STATE

failing = {
    "score": "low" in state,
    "drift": "drifts" in state or "drifts" in config or ("drifts-among-items" in state and "score" in checks),
    "other": "other" in state,
}


def task(name):
    failed = [check for check in checks if failing[check] and name == "second"]
    if "other-prompts" in state:
        return {"outcome": "NOT COMPARABLE", "notes": [f"{rows} has other prompts"]}
    return {
        "outcome": "REGRESSION" if failed else "PASS",
        "items": 8 * ("score" in checks),
        "failed_checks": failed,
        "not_checked": {"drift": "it cannot"} if "unserved" in state else {},
        "stated": [{"failed": check in failed, "label": check, "text": " ".join(state)} for check in checks],
        "causes": [{"kind": "expert", "text": "expert 3 is dead"}] * bool(failed),
    }


results = {name: task(name) for name in tasks}
outcome, causes = results[tasks[-1]]["outcome"], results[tasks[-1]].get("causes", [])
fixed = {"model": "m", "precision": {}, "engine": {"name": "e", "device": "cpu"}, "no_reference": False}
print("an engine may print", end="")
print(json.dumps({"format": 3, **fixed, "outcome": outcome, "tasks": results, "causes": causes}))
print("and go on printing")
sys.exit({"PASS": 0, "REGRESSION": 1}.get(outcome, 2))
