"""The decoding check on canary-chat: healthy engines, and the stack with each fault of decoding."""

import json
from pathlib import Path

from moeval import Stack, Task, Transformers, canary, gate
from moeval.canary import chat
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.report import terminal

RESULT = Path(__file__).parent / "results" / "decoding.json"
FAULTS = ("repetition_penalty", "greedy_drafts", "stale_allowed_tokens", "stop_missed_in_draft", "wrong_pick")
HEALTHY = (
    Stack(device="cpu"),
    Stack(device="cpu", quant_algo="FP8_BLOCK_SCALES", max_num_tokens=256, kv_cache_config={"max_tokens": 4096}),
    Transformers(device="cpu"),
)


def main() -> None:
    rows, tasks = [], tuple(map(Task, chat.TASKS))
    for engine, fault in [*((each, None) for each in HEALTHY), *((HEALTHY[0], name) for name in FAULTS)]:
        case = Case(Model(name=chat.NAME), engine, tasks, None, canary.REFERENCES, checks=("decoding",), fault=fault)
        result = gate.check(case)
        print(terminal.render(result), flush=True)
        [task] = result.tasks.values()
        row = {"engine": repr(engine), "fault": fault, "outcome": result.outcome, "tokens": result.tokens}
        found = {"causes": [cause.kind for cause in result.causes], "findings": [each.text for each in task.stated]}
        rows.append(row | found | {"notes": task.notes})
    RESULT.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
