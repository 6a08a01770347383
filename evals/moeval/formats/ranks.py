"""How expert parallelism usually deals experts out: in equal, consecutive shares."""

_USUAL = (2, 4, 8)


def rank_counts(experts: int) -> list[int]:
    """Those that leave each rank several experts."""
    return [ranks for ranks in _USUAL if experts % ranks == 0 and experts > ranks]


def share_of(rank: int, ranks: int, experts: int) -> range:
    return range(experts * rank // ranks, experts * (rank + 1) // ranks)


def rank_text(rank: int, ranks: int, experts: int) -> str:
    own = share_of(rank, ranks, experts)
    return f"experts {own[0]} to {own[-1]} (expert-parallel rank {rank} of {ranks})"
