"""Runs the Python samples of the manual. The samples of one page share their variables."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", SAMPLE.sub("", page.read_text("utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []
