"""Runs the samples of the manual. The Python samples of one page share their variables."""

import re
import shlex
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from kvcore.cli import main

ROOT = Path(__file__).parents[1]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
STUDIES = sorted((ROOT / "bench").rglob("*.md"))
MANUAL = "\n".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", "")
SHELL = "\n".join(re.findall(r"(?ms)^```(?:sh|console)\n(.*?^```)", MANUAL))
# Not those that name a file, or that take many seconds.
TRANSCRIPTS = {
    command: output
    for command, output in re.findall(r"(?m)^\$ kvcore (\w+ --.*)\n((?:[^$`\n].*\n|\n)+)", SHELL)
    if not re.search("--rate|--slo", command)
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_samples_run(page, tmp_path, monkeypatch, request):
    if "STORE_URL" in page.read_text("utf-8"):
        monkeypatch.setenv("STORE_URL", request.getfixturevalue("valkey_server").url)
    monkeypatch.chdir(tmp_path)
    variables = {"__name__": "__main__"}
    for sample in SAMPLE.findall(page.read_text("utf-8")):
        exec(compile(sample, page.name, "exec"), variables)


def test_the_commands_have_the_options_that_are_shown():
    lines = re.findall(r"(?m)^[$ ]*kvcore (.*)", SHELL)
    assert len(lines) > 20
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        context = click.Context(main.commands[name])
        context.command.make_parser(context).parse_args(words)


def untimed(output):
    """The words of each line, but for a row's three times."""
    rows = [re.sub(r"( +[\d,]+\.\d){3}$", "", line).split() for line in output.splitlines()]
    return [row for row in rows if row]


def test_the_commands_print_what_is_shown():
    assert len(TRANSCRIPTS) >= 4
    for command, shown in TRANSCRIPTS.items():
        assert untimed(CliRunner().invoke(main, command).stdout) == untimed(shown), command


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *STUDIES], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_between_pages_lead_somewhere(page):
    text = FENCED.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
