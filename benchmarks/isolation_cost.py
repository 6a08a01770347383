"""What a child process adds to a case: the same small canary case, in a warm process and in fresh children.

Run it from the repository's root.
"""

import functools
import time
from collections.abc import Callable
from statistics import median

from moeval import Stack, Task, gate
from moeval.engines.checkpoint import Model
from moeval.gate.case import Case
from moeval.suite import work
from moeval.suite.isolation import Isolation, value_of

REPEATS, MINUTES = 7, 10


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main() -> None:
    case = Case(Model(name="canary"), Stack(device="cpu"), (Task("canary_choice", samples=16),), checks=("score",))
    isolation, job = Isolation(work.PRELOAD, {}), functools.partial(work.check, case, {}, [], False, None)

    def in_a_child() -> None:
        value_of(isolation.run(job, 60 * MINUTES, {}), MINUTES)

    def here() -> None:
        gate.check(case)

    here()
    first = seconds(in_a_child)
    warm, forked = map(median, zip(*((seconds(here), seconds(in_a_child)) for _ in range(REPEATS)), strict=True))
    isolation.close()
    print(f"in a warm process {warm:.2f} s, in a child {forked:.2f} s; the first child, with its server, {first:.1f} s")


if __name__ == "__main__":
    main()
