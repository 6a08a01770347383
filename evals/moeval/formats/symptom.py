"""What is wrong with an experts call, in terms that calls can be compared by."""

from typing import Literal, NamedTuple

from moeval.util.schema import Frozen

NOT_FINITE = "NaN or infinite"


class Symptom(Frozen):
    kind: Literal["wrong", "changed", "malformed", "raised", "crashed", "hung", "declined"]
    what: str  # of wrong rows, such as "zero"; otherwise the whole account
    expert: int | None = None
    rows: int = 0  # that the expert has in the call
    wrong: tuple[int, ...] = ()  # places among those, in order of token
    tokens: tuple[int, ...] = ()  # places in the call
    everywhere: bool = False  # all the rows that were judged are wrong

    @property
    def where(self) -> str:
        count = len(self.wrong)
        if self.everywhere and count != 1:
            return "every row"
        if self.wrong == tuple(range(self.rows - count, self.rows)):
            return "the last row" if count == 1 else f"the last {count} rows"
        if self.wrong == tuple(range(count)):
            return "the first row" if count == 1 else f"the first {count} rows"
        return f"row {self.wrong[0]}" if count == 1 else f"rows {listed(self.wrong)}"

    def clause(self, where: str) -> str:
        return f"{where} {'are' if 'rows' in where else 'is'} {self.what}"

    def __str__(self) -> str:
        if self.kind != "wrong":
            return self.what
        tokens = f"token{'s' * (len(self.tokens) > 1)} {listed(self.tokens)}"
        if self.expert is None:
            return f"the output for {tokens} is {self.what}, though every id there is -1"
        return f"expert {self.expert} has {counted(self.rows, 'row')}, and {self.clause(self.where)} ({tokens})"


class Trial(NamedTuple):
    symptom: Symptom | None
    ratio: float = 0.0  # the largest of a row's error over its limit, in a call that passed


def listed(numbers: tuple[int, ...] | list[int], shown: int = 6) -> str:
    more = len(numbers) - shown
    return ", ".join(map(str, numbers[:shown])) + (f" and {more:,} more" if more > 0 else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
