"""The user's git repository, which is only read, and a temporary worktree of it."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from moeval.util.errors import BadInput
from moeval.util.schema import Frozen

# In a hook or under `git rebase --exec`, these would turn every command on the user's checkout.
_NAMES_A_CHECKOUT = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_GIT = ("git", "-c", f"core.hooksPath={os.devnull}", "-c", "submodule.recurse=false")


class Commit(Frozen):
    id: str
    author: str
    date: str
    subject: str

    def __str__(self) -> str:
        return f"{self.id[:12]} {self.subject}"


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _NAMES_A_CHECKOUT}


def git(folder: Path, *words: str, refusal: str | None = None, check: bool = True) -> str:
    try:
        done = subprocess.run(
            [*_GIT, *words], cwd=folder, env=environment(), capture_output=True, start_new_session=True, check=False
        )
    except OSError as error:
        raise BadInput(f"cannot run git: {error.strerror}") from None
    if check and done.returncode:
        raise BadInput(refusal or f"git {words[0]}: {' '.join(os.fsdecode(done.stderr).split())}")
    return os.fsdecode(done.stdout).removesuffix("\n")


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.root = Path(git(folder, "rev-parse", "--show-toplevel")).resolve()

    @cached_property
    def tracked(self) -> set[Path]:
        return {self.root / name for name in git(self.root, "ls-files", "-z").split("\0") if name}

    def is_committed(self, file: Path) -> bool:
        """Whether git tracks it, and it has not been edited since."""
        return file in self.tracked and not git(self.root, "--no-optional-locks", "status", "-s", "--", str(file))

    def commit(self, name: str) -> Commit:
        unknown = f"{name!r} is not a commit of {self.root}"
        found = git(self.root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", refusal=unknown)
        shown = git(self.root, "show", "--no-patch", "--no-show-signature", "--format=%an%x00%as%x00%s", found, "--")
        author, date, subject = os.fsencode(shown).decode(errors="replace").split("\0")
        return Commit(id=found, author=author, date=date, subject=subject)

    def between(self, goods: list[str], bad: str) -> list[str]:
        """The commits that could be the first bad one, oldest first."""
        return git(self.root, "rev-list", "--topo-order", "--reverse", bad, "--not", *goods, "--").split()


class Worktree:
    """git keeps the state of a bisection for each worktree, so one of the user's own is left alone."""

    def __init__(self, repository: Repository, root: Path) -> None:
        self.repository, self.root = repository, root
        self.folder = self.counterpart(repository.folder)

    def counterpart(self, path: Path) -> Path:
        return self.root / path.relative_to(self.repository.root)

    def check_out(self, commit: str) -> None:
        """Ignored files stay, so that a build can be incremental."""
        git(self.root, "checkout", "--quiet", "--force", "--detach", commit, "--")
        git(self.root, "clean", "-ffdq")
        self.folder.mkdir(parents=True, exist_ok=True)

    def start(self, good: str, bad: str) -> None:
        git(self.root, "bisect", "start", "--no-checkout", bad, good, "--")

    def mark(self, commit: str, verdict: str) -> None:
        git(self.root, "bisect", verdict, commit, check=False)  # it fails when only skipped commits are left

    def next(self) -> str:
        return git(self.root, "rev-parse", "BISECT_HEAD")


@contextmanager
def worktree_of(repository: Repository, root: Path, commit: str) -> Iterator[Worktree]:
    try:
        git(repository.root, "worktree", "add", "--detach", "--no-checkout", str(root), commit)
        yield Worktree(repository, root)
    finally:
        git(repository.root, "worktree", "remove", "--force", "--force", str(root), check=False)
