import pytest

from moeval.store.results import find_nights
from moeval.suite import gpus, lists
from moeval.util.errors import BadInput

IT = "test_model.py::TestModel::test_it"


def read(tmp_path, content, waives=False):
    path = tmp_path / "my list.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [entry.model_dump(exclude={"where"}, exclude_none=True) for entry in lists.read(path, waives=waives)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.py::t", {}),
        ("  ./a.py::t   # why", {}),
        ("a.py::t SKIP (https://bugs.example/1#c2)", {"skip": "https://bugs.example/1#c2"}),
        ("a.py::t\tskip(slow (for now)) # see #3", {"skip": "slow (for now)"}),
        ("a.py::t XFAIL (bug #4) TIMEOUT (90)", {"xfail": "bug #4", "minutes": 90}),
        ("a.py::t ISOLATION, TIMEOUT (0.5)", {"minutes": 0.5}),
        ("a.py::t[x SKIP # y] TIMEOUT (1)", {"test": "a.py::t[x SKIP # y]", "minutes": 1}),
        ("my tests/a.py::t[[1, 2]-b]", {"test": "my tests/a.py::t[[1, 2]-b]"}),
    ],
)
def test_a_line_gives_its_entry_however_the_file_was_saved(tmp_path, line, expected):
    assert read(tmp_path, f"\ufeff# tests\r\n\r\n{line}\r\n \r\n") == [{"test": "a.py::t"} | expected]


@pytest.mark.parametrize(
    ("content", "waives", "message"),
    [
        ("\na.py::t TIMEOUT (soon)", False, r"list.txt:2: TIMEOUT: expected a number of minutes"),
        ("a.py::t TIMEOUT", False, r"list.txt:1: TIMEOUT: expected a number of minutes"),
        ("a.py::t SKIP because", False, r"list.txt:1: expected a node id, then SKIP"),
        ("a.py::t[x SKIP (why)", False, r"list.txt:1: expected a node id"),
        ("a.py::t SKP (why)", True, r"list.txt:1: a waive needs SKIP"),
        ("full:H100/a.py::t", False, r"list.txt:1: full:H100/ belongs in a waive file"),
        ("# nothing\n", False, r"list.txt lists no test"),
        ("a.py::t".encode("utf-16"), False, r"list.txt is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, content, waives, message):
    with pytest.raises(BadInput, match=message):
        read(tmp_path, content, waives)


def test_an_entry_names_whole_parts_of_a_node_id():
    entry = lists.Entry(where="", test="a.py::test_fp8")
    assert entry.names("a.py::test_fp8")
    assert entry.names("a.py::test_fp8[x]")
    assert not entry.names("a.py::test_fp8_kv")


@pytest.mark.usefixtures("cards")
def test_a_waive_for_one_gpu_holds_only_there():
    holds = {
        on: lists.Entry(where="", test="t", only_on=on).holds_on(gpus.visible()) for on in ("sm90", "DGX_H100", "A10")
    }
    assert holds == {"sm90": True, "DGX_H100": True, "A10": False}


def test_lists_select_and_waives_excuse(project):
    project.cases(good={}, broken={}, known={"do": "regress"}, here={}, unlisted={})
    (project.path / "list.txt").write_text("".join(f"{IT}[{name}]\n" for name in ("good", "broken", "known", "here")))
    (project.path / "waives.txt").write_text(
        f"{IT}[broken] SKIP (bug 1)\n{IT}[known] XFAIL\n{IT}[unlisted] SKIP\nfull:B200/{IT}[here] SKIP (bug 2)\n"
    )
    result = project.run(
        "--moeval-list=list.txt", "--moeval-waives=waives.txt", "--moeval-strict", "--moeval-out=results"
    )
    assert result.ret == 0
    assert project.statuses() == {"good": "PASS", "broken": "WAIVED", "known": "XFAIL", "here": "PASS"}
    assert project.names_run() == ["good", "here", "known"]

    assert project.run("--moeval-waives=list.txt", "--moeval-out=results").ret == pytest.ExitCode.USAGE_ERROR
    assert [night.problems() for night in find_nights(project.path / "results")] == [[], ["pytest did not finish"]]


@pytest.mark.parametrize("option", ["list", "waives"])
def test_an_entry_that_matches_no_test_stops_the_night(project, option):
    project.cases(good={})
    (project.path / "file.txt").write_text(f"{IT} TIMEOUT (5)\n{IT}[god] SKIP (typo)\n")
    result = project.run(f"--moeval-{option}=file.txt")
    assert result.ret == 2
    assert not project.ran()
    result.stdout.fnmatch_lines(["*file.txt:2: * matches no collected test; did you mean *good*"])


@pytest.mark.parametrize(
    ("cases", "complaint"),
    [
        ({"good": {}, "lacking": {"do": "lack_a_kernel"}}, "strict: *lacking* skipped: triton needs a GPU"),
        ({"unjudged": {"do": "measure"}}, "strict: no case was judged"),
    ],
)
def test_strict_mode_fails_a_night_that_did_not_look(project, cases, complaint):
    project.cases(**cases)
    assert project.run("--moeval-no-reference").ret == 0
    result = project.run("--moeval-no-reference", "--moeval-strict")
    assert result.ret == 1
    result.stdout.fnmatch_lines([complaint])


def test_strict_mode_fails_a_night_without_a_case(project):
    project.pytester.makepyfile("def test_unrelated(): pass")
    assert project.run("--moeval-strict").ret == 1


def test_a_file_that_skips_as_a_whole_fails_strict_mode_unless_waived_or_not_listed(project):
    project.cases(good={})
    project.pytester.makepyfile(test_skipping="import pytest; pytest.importorskip('nowhere')")
    project.pytester.maketxtfile(waives="test_skipping.py SKIP (not here)", list="test_model.py")
    strict = ["--moeval-strict", "--moeval-out=results"]
    result = project.run(*strict, "-n", "1")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["strict: test_skipping.py skipped: could not import 'nowhere'*"])
    assert project.statuses() == {"good": "PASS", "test_skipping.py": "SKIPPED"}
    assert project.run(*strict, "--moeval-waives=waives.txt").ret == 0
    assert project.statuses() == {"good": "PASS", "test_skipping.py": "WAIVED"}
    assert project.run(*strict, "--moeval-list=list.txt").ret == 0
