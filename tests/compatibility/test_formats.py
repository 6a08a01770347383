"""Every file that a release wrote opens with nothing lost."""

import gzip
import json

import pytest
from ruamel.yaml import YAML

from compatibility import internals
from compatibility.internals import BadInput, parse
from compatibility.user import RELEASE

SAMPLES = RELEASE.parent
# A pattern, the schema of the files that it matches, and how many they are.
STORED = {
    "run.json": (internals.Run, 1),
    "format2/run.json": (internals.Run, 1),
    "result.json": (internals.Result, 1),
    "references/evidence/*/*.json": (internals.Evidence, 1),
    "format2/references/evidence/*/*.json": (internals.Evidence, 1),
    "results/*/*/session.json": (internals.SessionFile, 1),
    "results/*/*/cases/*.json": (internals.CaseFile, 1),
    "0.1.0/run.json": (internals.Run, 1),
    "0.1.0/before.json": (internals.Run, 1),
    "0.1.0/after.json": (internals.Run, 1),
    "0.1.0/result.json": (internals.Result, 1),
    "0.1.0/*/evidence/*/*.json": (internals.Evidence, 12),
    "0.1.0/results/*/*/session.json": (internals.SessionFile, 1),
    "0.1.0/results/*/*/cases/*.json": (internals.CaseFile, 3),
    "0.1.0/results/*/runs/*.json.gz": (internals.Run, 2),
}
# No command reads these back, so none has a newer one to refuse.
PRINTED_ONLY = {
    "0.1.0/comparison.json": (internals.Comparison, 1),
    "0.1.0/explanation.json": (internals.Explanation, 1),
}


def is_within(stored, read):
    if isinstance(stored, dict):
        return all(key in read and is_within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(is_within, stored, read))
    return stored == read


def load(path):
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


@pytest.mark.parametrize("pattern", STORED | PRINTED_ONLY)
def test_a_sample_opens_whole(pattern):
    (schema, count), paths = (STORED | PRINTED_ONLY)[pattern], list(SAMPLES.glob(pattern))
    assert len(paths) == count
    for path in paths:
        stored = load(path)
        assert is_within(stored, parse(schema, stored).model_dump(mode="json", by_alias=True)), path


@pytest.mark.parametrize("pattern", STORED)
def test_a_newer_format_is_refused(pattern):
    with pytest.raises(BadInput, match=r"format 99 is newer .* upgrade moeval"):
        parse(STORED[pattern][0], load(min(SAMPLES.glob(pattern))) | {"format": 99})


def test_every_row_opens_whole_and_a_newer_one_is_refused():
    files = [YAML(typ="safe").load(path) for path in SAMPLES.rglob("*.yaml")]
    rows = [row for file in files for rows in file.values() for row in rows]
    assert len(rows) == 18
    for row in rows:
        assert is_within(row, parse(internals.Row, row).model_dump(mode="json", by_alias=True)), row
    row = next(row for row in rows if "moeval" in row)
    with pytest.raises(BadInput, match="format 99 is newer"):
        parse(internals.Row, row | {"moeval": row["moeval"] | {"format": 99}})


def test_stored_answers_are_shown_against_new_ones(project):
    project.copy("recorded", "references")
    [answers] = [load(path)["answers"] for path in RELEASE.glob("recorded/evidence/*/*.answers.json.gz")]
    done = project.moeval(f"check canary --items {','.join(list(answers)[:2])} --checks paired --json")
    changes = done.json["tasks"]["canary_math"]["changes"]
    assert {change["id"]: change["old_text"] for change in changes} == dict(list(answers.items())[:2])


@pytest.mark.parametrize(
    ("sample", "status", "cases"),
    [
        ("../results", 0, {"PASS"}),
        ("results", 1, {"PASS", "REGRESSION", "SKIPPED"}),
    ],
)
def test_a_stored_night_is_reported(project, sample, status, cases):
    project.copy(sample, "results")
    assert project.moeval("report results --strict --markdown report.md").status == status
    for written in ("results/report.html", "report.md"):
        assert {word for word in cases if word in (project.path / written).read_text()} == cases


def test_a_stored_night_is_accepted_as_a_reference(project):
    project.copy("results", "results")
    project.copy("recorded", "references")
    assert project.moeval("refresh --from results").status == 0
    [row] = YAML(typ="safe").load(project.path / "references/canary_math.yaml")["canary"]
    assert (row["moeval"]["source"], row["num_samples"]) == ("self-recorded", 32)
