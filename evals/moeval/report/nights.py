"""A results folder: NIGHT/SESSION/session.json, NIGHT/SESSION/cases/*.json and NIGHT/runs/*.json.gz."""

import gzip
import hashlib
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moeval.errors import BadInput
from moeval.files import read_bytes, write_atomically
from moeval.report.records import Brief, Manifest, Record, Status
from moeval.runs import MAX_BYTES, Run
from moeval.schema import M, parse_json

MANIFEST = "session.json"


@dataclass
class Session:
    """One run of pytest: a whole night, a shard, or the resumption of either."""

    folder: Path
    manifest: Manifest

    def save(self) -> None:
        write_atomically(self.folder / MANIFEST, self.manifest.model_dump_json().encode())

    def store(self, record: Record, runs: dict[str, bytes]) -> None:
        for name, packed in runs.items():  # first, so that no record names a run that is not there
            write_atomically(self.folder.parent / "runs" / name, packed)
        name = hashlib.sha256(record.id.encode()).hexdigest()[:16]
        write_atomically(self.folder / "cases" / f"{name}.json", record.model_dump_json().encode())

    @cached_property
    def records(self) -> dict[str, Record]:
        return {(record := _read(Record, file)).id: record for file in (self.folder / "cases").glob("*.json")}

    @cached_property
    def briefs(self) -> dict[str, Brief]:
        if self.manifest.briefs is not None:
            return self.manifest.briefs
        return {case: record.brief() for case, record in self.records.items()}

    def run(self, name: str) -> Run:
        return _read(Run, self.folder.parent / "runs" / name)


@dataclass
class Night:
    name: str
    sessions: list[Session]  # oldest first

    @cached_property
    def owners(self) -> dict[str, Session | None]:
        """Each case, and the last session that was to run it. A skip on one machine hides nothing from another."""
        owners: dict[str, Session | None] = {case: None for s in self.sessions for case in s.manifest.elsewhere}
        for session in self.sessions:
            skipped = {case for case, brief in session.briefs.items() if brief.status is Status.SKIPPED}
            owners |= {case: session for case in session.manifest.cases if not (case in skipped and owners.get(case))}
        return owners

    @cached_property
    def briefs(self) -> dict[str, Brief]:
        not_run = Brief(status=Status.NOT_RUN, seconds=0)
        return {case: owner.briefs.get(case, not_run) if owner else not_run for case, owner in self.owners.items()}

    def records(self) -> list[Record]:
        found = []
        for case, owner in sorted(self.owners.items()):
            if owner and case in owner.records:
                found.append(owner.records[case])
            elif owner and case in owner.briefs:
                raise BadInput(f"{owner.folder / 'cases'} has lost the record of {case}")
            else:
                found.append(not_run(case, "its session ended before it" if owner else "no shard here ran it"))
        return found

    def commit_of(self, case: str) -> str | None:
        return (self.owners.get(case) or self.sessions[0]).manifest.commit

    @property
    def commits(self) -> list[str]:
        return list(dict.fromkeys(session.manifest.commit for session in self.sessions if session.manifest.commit))

    def problems(self) -> list[str]:
        latest = {session.manifest.shard: session.manifest for session in self.sessions}
        found = []
        for shard, manifest in latest.items():
            where = f"shard {shard[0]}/{shard[1]}: " if shard else ""
            unfinished = ["pytest did not finish"] * (manifest.briefs is None)
            found += [where + problem for problem in unfinished + manifest.problems]
        for total in {shard[1] for shard in latest if shard}:
            found += [f"shard {i}/{total} left no results" for i in range(1, total + 1) if (i, total) not in latest]
        if len(self.commits) > 1:
            found.append(f"its sessions ran different commits: {', '.join(self.commits)}")
        return found


def not_run(case: str, cause: str) -> Record:
    return Record(id=case, status=Status.NOT_RUN, failed=True, cause=cause)


def find_nights(folder: Path) -> list[Night]:
    """Oldest first. Sessions at any depth that name the same night are one night, which is how shards merge."""
    sessions = [Session(file.parent, _read(Manifest, file)) for file in folder.rglob(MANIFEST)]
    by_name = defaultdict(list)
    # Of two copies of a session, such as a history's and an artifact's, the one with records goes last and wins.
    for session in sorted(sessions, key=lambda s: (s.manifest.started, (s.folder / "cases").is_dir())):
        by_name[session.manifest.night].append(session)
    return [Night(name, own) for name, own in by_name.items()]


def require_nights(folder: Path) -> list[Night]:
    if not (nights := find_nights(folder)):
        raise BadInput(f"no results in {folder}; pytest writes them where --moeval-out says")
    return nights


def pack(run: Run) -> tuple[str, bytes]:
    """A run's file name and content."""
    packed = gzip.compress(run.model_dump_json().encode(), compresslevel=3, mtime=0)
    return f"{hashlib.sha256(packed).hexdigest()[:16]}.json.gz", packed


def _read(schema: type[M], file: Path) -> M:
    try:
        content = read_bytes(file, MAX_BYTES)
        return parse_json(schema, gzip.decompress(content) if file.suffix == ".gz" else content, str(file))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise BadInput(f"{file} is truncated or corrupt: {error}") from None
