"""The report in a real browser."""

import json

import pytest
from chromium import PROGRAM, Chromium
from click.testing import CliRunner

from kvcore.cli import main

pytestmark = pytest.mark.skipif(PROGRAM is None, reason="needs Chromium")

NAME = "<img src=x onerror=alert(1)>&amp;\"'"
TYPES = ["</title></svg><script>document.title='run'</script>", "<b>bold</b>"]
CHARTS = """[...document.querySelectorAll("figure")].filter(f => f.checkVisibility()).map(f => {
    const frame = f.querySelector("svg").getBoundingClientRect();
    const inside = box => box.left >= frame.left && box.right <= frame.right
        && box.top >= frame.top && box.bottom <= frame.bottom;
    const marks = [...f.querySelectorAll(".mark")];
    const drawn = marks.length > 0 && marks.every(mark => {
        const box = mark.getBoundingClientRect();
        return box.width + box.height > 0 && inside(box)
            && getComputedStyle(mark).color != getComputedStyle(f).backgroundColor;
    });
    return [f.querySelector("figcaption").textContent, drawn];
})"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A simulation with a tier beside a plain replay, and each one's charts."""
    folder = tmp_path_factory.mktemp("report")
    rows = [
        {
            "timestamp": i / 50,
            "tokens": [i % 7] * (200 + i),
            "output_length": 4,
            "type": TYPES[i % 2],
        }
        for i in range(40)
    ]
    (folder / NAME).write_text("\n".join(map(json.dumps, rows)))

    def run(options, *more):
        arguments = ["replay", str(folder / NAME), "--json", *options.split(), *map(str, more)]
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    (folder / "plain").write_text(plain := run("--blocks 60 --measure"))
    files = ["--compare", folder / "plain", "--report", folder / "out.html"]
    served = run("--model llama-3.1-8b --hardware h100 --blocks 50 --tier host=200", *files)
    runs = [json.loads(text)["measurements"]["sections"].values() for text in (served, plain)]
    return folder / "out.html", [[c for s in run for c in s["charts"].values()] for run in runs]


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 400)])
def test_every_chart_draws_with_no_error_and_no_request(browser, report, scheme, width):
    page, runs = report
    browser.open(page, scheme, width)
    shared = {chart["title"] for chart in runs[0] if chart["overlay"]}
    assert len(runs[0]) == 15
    for number, charts in enumerate(runs):
        browser.evaluate(f"document.querySelectorAll('nav label')[{number}].click()")
        titles = shared | {chart["title"] for chart in charts}
        assert sorted(browser.evaluate(CHARTS)) == [[title, True] for title in sorted(titles)]
        assert browser.evaluate("document.documentElement.scrollWidth <= innerWidth")
    background = browser.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background[4:].split(",")[0]) < 128) == (scheme == "dark")
    complaints = "Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled"
    assert browser.seen(*complaints) == []
    urls = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert urls - {"data:,"} == {page.as_uri()}


def test_markup_in_names_stays_text(browser, report):
    browser.open(report[0])
    assert browser.evaluate("document.querySelectorAll('img, script, #trace b').length") == 0
    assert browser.evaluate("document.querySelector('h1').textContent") == NAME
    assert browser.evaluate("document.title") == f"kvcore replay: {NAME}"
    tips = browser.evaluate("[...document.querySelectorAll('svg title')].map(t => t.textContent)")
    assert set(TYPES) <= set(tips)
