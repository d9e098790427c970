"""Runs the Python blocks of the README and the docs, each page in one namespace."""

import re
from pathlib import Path

import pytest

from zoo.libraries import PEERS, require

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(<!-- not run -->\n+)?```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each block to run, padded so that its line numbers are the page's."""
    return [
        "\n" * text.count("\n", 0, match.start(2)) + match[2]
        for match in BLOCK.finditer(text)
        if not match[1]
    ]


PAGES = {
    str(page.relative_to(ROOT)): code
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (code := blocks(page.read_text(encoding="utf-8")))
}


def test_only_marked_blocks_are_skipped():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n\n```python\nd\n```\n"
    assert blocks(text) == ["\na\n", "\n" * 12 + "d\n"]


@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, tmp_path, monkeypatch):
    for name in re.findall(r"^\s*(?:from|import) (\w+)", "".join(PAGES[page]), re.MULTILINE):
        if name in PEERS:
            require(name)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in PAGES[page]:
        exec(compile(code, ROOT / page, "exec"), namespace)
