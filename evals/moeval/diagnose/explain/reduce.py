"""Delta debugging: a smallest part of a failing set that still fails."""

from collections.abc import Callable, Sequence


def smallest_failing(failing: Sequence[str], fails: Callable[[tuple[str, ...]], bool]) -> tuple[str, ...]:
    """Drops ever smaller runs of members. In the result, no single member can go."""
    kept, run = tuple(failing), max(1, len(failing) // 2)
    while True:
        before, start = kept, 0
        while start < len(kept):
            rest = kept[:start] + kept[start + run :]
            if fails(rest):
                kept = rest
            else:
                start += run
        if run == 1 and kept == before:
            return kept
        run = max(1, run // 2)
