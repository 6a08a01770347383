import html
import re
import shutil
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from made_up_nights import bad_week, blamed, hostile_night, record
from moeval.cli.app import app
from moeval.formats.result import Change
from moeval.report import answers
from moeval.util.errors import BadInput
from pasting import paste


def report(results, *options):
    markdown = results.folder / "summary.md"
    ran = CliRunner().invoke(
        app, ["report", str(results.folder), "--markdown", str(markdown), *options], catch_exceptions=False
    )
    return ran, (results.folder / "report.html").read_text(), markdown.read_text()


def elements(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(page)
    return found


def text_of(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", "", page.partition("</style>")[2] or page)).split())


def test_the_page_and_the_markdown_say_what_broke_and_why_new_before_known(results):
    ran, page, markdown = report(bad_week(results))
    assert ran.exit_code == 0
    assert "night day6: 8 REGRESSION, 1 ERROR, 6 PASS" in ran.output
    in_order = [
        "9 of 15 cases need attention: 7 new, 2 known",
        "log-probabilities moved 4.0× the noise floor",
        "All 6 have multi_stream_moe on ?; none of the 9 without it fails this way",
        "ast good.* day5 commit5.*irst bad.* day6 commit6",
        "because of an illegal memory access",
        "RoPE base about 10% too low.*? day2 commit2.*? day3 commit3",
        "expert 3 of layer 2 is dead.*?not rerun, 2 hours old",
        "consistency with a cached prefix: prefix caching is off",
    ]
    for said in (text_of(page), " ".join(markdown.replace("`", "").split())):
        assert re.search(".*".join(in_order), said)
    targets = {found["href"] for _, found in elements(page) if "href" in found}
    assert targets == {f"#{found['id']}" for _, found in elements(page) if "id" in found}


def test_a_trend_is_headed_by_its_first_and_last_scores(results):
    for night, score in enumerate([80, 90, 60, 75]):
        results.session(f"n{night}", {"a": record("PASS", measured=score)})
    assert "first 80.00, last 75.00" in report(results)[1]


def test_every_changed_answer_is_on_the_page_or_one_command_away(results, monkeypatch):
    changes = [Change(id=f"mmlu/{n}", old_score=1, new_score=0, old_text="B", new_text="D") for n in range(50)]
    results.session("n", {"a b": record("REGRESSION", changes=changes), "c": record("PASS", changes=changes[:9])})
    said = text_of(report(results)[1])
    assert len(re.findall(r"reference: right ?B ?this run: wrong ?D", said)) == 59
    monkeypatch.setitem(answers._ROOM, True, 5000)
    page = report(results)[1]
    assert "room for 12 of these 50" in page
    assert paste(html.unescape(re.search(">(moeval report .*?)<", page)[1]))[0] == 0
    assert (results.folder / "report.html").read_text().count('class="change"') == 59
    with pytest.raises(BadInput, match="has no case 'nothing'"):
        report(results, "--answers-of", "nothing")


@pytest.mark.parametrize(
    ("text", "other", "parts"),
    [
        ("so it is 41 now", "so it is 42 now", ("so it is ", "41", " now")),
        ("so it", "so it is", ("so ", "it", "")),
        ("B", "D", ("", "B", "")),
        ("same", "same", ("", "", "same")),
    ],
)
def test_an_answer_is_marked_where_it_departs_from_the_other(text, other, parts):
    assert answers.parted(text, other) == parts


def test_a_rerun_of_a_few_cases_leaves_the_page_red_even_with_manifests_alone(results):
    first = results.session("n1", {"a": blamed("rope", "RoPE is off"), "b": "ERROR", "c": "PASS"})
    results.session("n2", {"b": "PASS"})
    for _ in range(2):
        ran, page, markdown = report(results, "--strict")
        assert ran.exit_code == 1
        assert '"regression">1 of 3 cases needs attention: 1 new' in page
        for said in (ran.output, page, markdown):
            assert "RoPE is off" in said
            assert "not rerun, 1 hour old" in said
        shutil.rmtree(first.folder / "cases", ignore_errors=True)


@pytest.mark.parametrize(
    ("cases", "fields", "headline", "status"),
    [
        ({"a": "PASS", "b": "WAIVED"}, {}, '"pass">1 of 2 cases judged', 0),
        ({"a": "PASS", "b": "SKIPPED"}, {}, '"pass">1 of 2 cases judged', 1),
        ({"a": "WAIVED"}, {}, '"error">Nothing was judged', 1),
        ({}, {}, '"error">Nothing was judged', 1),
        ({"a": "PASS"}, {"shard": (1, 2)}, '"error">The night had problems', 1),
        ({"a": "PASS"}, {"problems": ["1 failed outside the cases"]}, '"error">The night had problems', 1),
        ({"a": "PASS", "b": None}, {"ended": False}, '"regression">1 of 2 cases needs attention', 1),
    ],
)
def test_only_a_whole_judged_night_is_green(results, cases, fields, headline, status):
    results.session("n", cases, **fields)
    ran, page, _ = report(results, "--strict")
    assert f"<h1 class={headline}" in page
    assert ran.exit_code == status


def test_a_strict_report_lists_a_skip_once(results):
    results.session("n", {"a": "PASS", "b": "SKIPPED"})
    ran, *_ = report(results, "--strict")
    [gap] = [line for line in ran.output.splitlines() if " skipped: " in line]
    results.session("o", {"a": "PASS", "b": "SKIPPED"}, problems=[f"strict: {gap}"])
    ran, *_ = report(results, "--strict")
    assert (ran.exit_code, ran.output.count(gap)) == (1, 1)


def test_what_a_model_or_a_user_wrote_stays_text(results):
    ran, page, markdown = report(hostile_night(results))
    rendered = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not {"script", "img"} & {tag for tag, _ in elements(page)}
    assert not {"script", "img", "a", "h1"} & {tag for tag, _ in elements(rendered)}
    assert rendered.count("<td>") == rendered.count("</code></td>") + 4 == 12
    for output in (html.unescape(page), html.unescape(rendered), ran.output):
        assert "<script>alert(1)</script>" in output
        assert not {"\x1b", "\u202e"} & set(output)


def test_the_markdown_of_a_large_bad_night_fits_in_a_comment(results):
    cases = {f"{index}{'x' * 400}": record("ERROR", "y" * index + "z" * 20_000) for index in range(60)}
    results.session("n", cases, problems=[f"{index}" * 400 for index in range(60)])
    _, _, markdown = report(results)
    assert len(markdown) < 65_536
    assert re.search(r"The page lists \d+ more groups of failures", markdown)
