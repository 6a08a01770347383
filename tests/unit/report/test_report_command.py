import html
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from moeval.cli.app import app

HOSTILE = '"><script>alert(1)</script><img src=x> ``` `a` | [link](http://x) {{ 7*7 }}\n```\n# big \x1b[2J \u202e'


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


@pytest.fixture
def bad_week(results):
    for day in range(7):
        cases = {"good": "PASS", "worse": "REGRESSION" if day >= 4 else "PASS", "dead": "ERROR" if day == 6 else "PASS"}
        results.session(f"day{day}", cases, commit=f"commit{day}")
    return results


def test_the_page_and_the_markdown_show_each_case_as_what_it_is(bad_week):
    ran, page, markdown = report(bad_week)
    assert ran.exit_code == 0
    assert "night day6: 1 REGRESSION, 1 ERROR, 1 PASS" in ran.output
    cases = [(found["data-status"], "open" in found) for _, found in elements(page) if "data-status" in found]
    assert cases == [("REGRESSION", True), ("ERROR", True), ("PASS", False)]
    assert "2 of 3 cases need attention" in page
    assert re.findall(r"First bad commit <code>(\w+)", page) == ["commit4", "commit6"]
    assert re.search(r"<samp>so 42</samp>.*<samp>so 41</samp>", page, re.DOTALL)
    targets = {found["href"] for _, found in elements(page) if "href" in found}
    assert targets == {f"#{found['id']}" for _, found in elements(page) if "id" in found}
    assert not [found for _, found in elements(page) if "src" in found]
    row = (
        f"| **REGRESSION** | ` {bad_week.id('worse')} ` | ` gsm8k 70.00 (threshold 76.80) drift 4.0× ` | ` commit4 ` |"
    )
    assert row in markdown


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


def test_what_a_model_or_a_user_wrote_stays_text(results):
    results.session("n", {HOSTILE: "REGRESSION", "dead": "ERROR"}, said=HOSTILE, commit=HOSTILE, problems=[HOSTILE])
    ran, page, markdown = report(results)
    rendered = MarkdownIt("commonmark").enable("table").render(markdown)
    assert not {"script", "img"} & {tag for tag, _ in elements(page)}
    assert not {"script", "img", "a", "h1"} & {tag for tag, _ in elements(rendered)}
    assert rendered.count("<td>") == rendered.count("</code></td>") + 2 == 8
    for output in (html.unescape(page), html.unescape(rendered), ran.output):
        assert "<script>alert(1)</script>" in output
        assert not {"\x1b", "\u202e"} & set(output)


def test_the_markdown_of_a_large_bad_night_fits_in_a_comment(results):
    results.session("n", {f"{index}{'x' * 400}": "ERROR" for index in range(60)}, said="y" * 20_000)
    _, _, markdown = report(results)
    assert len(markdown) < 65_536
    assert "Not listed: 20 ERROR." in markdown


MEASURE = """<script>
const box = (selector) => document.querySelector(selector).getBoundingClientRect();
const middle = (selector) => box(selector).x + box(selector).width / 2;
const bad = '[data-status=REGRESSION] ', good = '[data-status=PASS] ';
const [old, now] = [...document.querySelectorAll(bad + 'samp')].map(e => e.parentNode.getBoundingClientRect());
const night = box(bad + '.history').width / 7;
document.title = JSON.stringify({
  fits: document.documentElement.scrollWidth <= innerWidth,
  badScoreIsBelow: middle(bad + 'circle') < middle(bad + '.score .threshold'),
  goodScoreIsAbove: middle(good + 'circle') > middle(good + '.score .threshold'),
  badDriftIsOver: box(bad + '.drift rect').right > middle(bad + '.drift .threshold'),
  goodDriftIsUnder: box(good + '.drift rect').right < middle(good + '.drift .threshold'),
  sideBySide: old.y === now.y && old.right <= now.left + 1,
  pointsAtFirstBad: Math.abs(box(bad + '.pointer').x - box(bad + '.history .regression').x) < night,
});
</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.parametrize("width", [1280, 500])
def test_a_browser_draws_the_plots_where_they_belong(bad_week, tmp_path, width):
    _, page, _ = report(bad_week)
    probed = tmp_path / "probed.html"
    probed.write_text(page.replace("default-src 'none'", "script-src 'unsafe-inline'") + MEASURE)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", f"--window-size={width},900", "--dump-dom", probed]
    drawn = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    seen = json.loads(re.search("<title>(.*?)</title>", drawn)[1])
    assert len(seen) == 7
    assert [name for name, holds in seen.items() if not holds] == []
