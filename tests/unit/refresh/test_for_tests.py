import pytest

from moeval.suite import collecting
from moeval.util.errors import BadInput
from moeval.util.yamlfile import read_yaml

SUITE = """
import pytest
from moeval import AccuracySuite, Stack, Task, Transformers

class TestCanary(AccuracySuite):
    model = "canary"

    @pytest.mark.parametrize("samples", [4, 12])
    def test_subset(self, gate, samples):
        gate.check(Transformers(dtype="float32"), Task("canary_choice", samples=samples))

    @pytest.mark.gpu(count=64)
    def test_elsewhere(self, gate):
        gate.check(Stack(dtype="fp32"), Task("canary_choice", items=["canary_choice/2047"]), fault="routed_scale=0.5")

def test_unrelated():
    open("unrelated-ran", "w").close()
"""
OTHER_ROWS = """# kept by hand
canary:
  - accuracy: 50  # for another precision
    dtype: float16
retired/model:
  - accuracy: 60
"""


@pytest.mark.slow
def test_each_needed_row_is_recorded_once_over_all_its_items(repository, refresh):
    (repository / "test_suite.py").write_text(SUITE)
    file = repository / "references" / "canary_choice.yaml"
    file.write_text(OTHER_ROWS)

    dry = refresh("--tests", "test_suite.py", "-n", "2", "--dry-run", "--moeval-out=results")
    assert dry.output.count("new row") == dry.output.count("on 13 items") == dry.output.count("dry run") == 1
    assert [path.name for path in file.parent.iterdir()] == [file.name]
    assert file.read_text() == OTHER_ROWS

    assert refresh("--tests").exit_code == 0
    [_, row] = read_yaml(file)["canary"]
    assert (row["dtype"], row["num_samples"], row["moeval"]["source"]) == ("float32", 13, "transformers")
    assert set(OTHER_ROWS.splitlines()) < set(file.read_text().splitlines())
    assert not (repository / "unrelated-ran").exists()
    assert not (repository / "results").exists()
    assert pytest.main(["-k", "subset", "--moeval-in-process", "--moeval-strict"]) == 0

    narrower = refresh("--dry-run", "--tests", "-k 'subset and 4'")
    assert "on 13 items\n  not recorded" in narrower.output

    *unused, count = refresh("--unused").output.splitlines()
    retired = file.read_text().splitlines().index("  - accuracy: 60") + 1
    assert unused == [
        "references/canary_choice.yaml:3: canary",
        f"references/canary_choice.yaml:{retired}: retired/model",
    ]
    assert count == "2 unused rows"


def test_rows_of_a_test_that_could_not_be_followed_are_marked_as_in_doubt(repository, refresh):
    skipped = """
class TestRetired(AccuracySuite):
    model = "retired/model"

    @pytest.mark.skip(reason="for now")
    def test_it(self, gate): ...
"""
    (repository / "test_suite.py").write_text(SUITE + skipped)
    (repository / "references" / "canary_choice.yaml").write_text(OTHER_ROWS)
    assert refresh("--unused").output.splitlines() == [
        "not followed: test_suite.py::TestRetired::test_it: skipped: for now",
        "references/canary_choice.yaml:3: canary",
        "references/canary_choice.yaml:6: retired/model, unless test_suite.py::TestRetired::test_it uses it",
        "2 unused rows",
    ]
    (repository / "test_absent.py").write_text("import pytest\npytest.importorskip('nowhere')")
    assert "references/canary_choice.yaml:3: canary, unless test_absent.py uses it" in refresh("--unused").output


def test_a_test_that_breaks_before_its_check_fails_the_refresh(repository, refresh):
    (repository / "test_suite.py").write_text(
        SUITE.replace('Stack(dtype="fp32")', "Stack(dtpe=0)").replace("=samples))", "=samples)).engine.name")
    )
    ran = refresh("--dry-run", "--tests")
    assert ran.exit_code == 2
    assert "test_elsewhere: stopped: stack: unknown setting 'dtpe'" in ran.output
    assert "2 stopped after a gate.check" in ran.output
    assert "new row" in ran.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gone.py"], "file or directory not found: gone.py"),
        (["test_broken.py"], "test_broken.py: ModuleNotFoundError"),
        (["test_suite.py", "-k", "unrelated"], "selected no test of an AccuracySuite"),
    ],
)
def test_a_selection_that_pytest_refuses_is_one_line(repository, arguments, message):
    (repository / "test_suite.py").write_text(SUITE)
    (repository / "test_broken.py").write_text("import nowhere")
    with pytest.raises(BadInput, match=message):
        collecting.collect(arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "takes one of"),
        (["canary", "--from", "x"], "takes one of"),
        (["--from", "x", "--unused"], "takes one of"),
        (["--tests", "x", "--samples", "3"], "--samples does not go with --tests"),
        (["--from", "x", "--probes", "40"], "--probes does not go with --from"),
        (["--from", "x"], "no results in x"),
    ],
)
def test_options_that_would_be_ignored_are_refused(repository, refresh, arguments, message):
    with pytest.raises(BadInput, match=message):
        refresh(*arguments)
