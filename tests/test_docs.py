"""Runs the examples of the README, the docs and the docstrings, and follows the pages' links."""

import doctest
import inspect
import re
import sys
from pathlib import Path

import pytest
import torch

import fastfm
import fastfm.distributed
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


TEXTS = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}
PAGES = {page: code for page, text in TEXTS.items() if (code := blocks(text))}


def public_objects():
    """Every exported function and class, and the methods that are not torch's or scikit-learn's."""
    found = [fastfm.Lookup.dense]
    for module in (fastfm, fastfm.nn, fastfm.models, fastfm.optim, fastfm.train, fastfm.distributed):
        found += filter(callable, (getattr(module, name) for name in module.__all__))
    for owner in (fastfm.train.CTRClassifier, fastfm.train.FMRegressor, fastfm.models.FM):
        for name, method in inspect.getmembers(owner, inspect.isroutine):
            is_ours = (getattr(method, "__module__", None) or "").startswith("fastfm.")
            if is_ours and not name.startswith("_") and name != "forward":  # which its class describes
                found.append(method)
    return {each.__qualname__: each for each in found}


PUBLIC = public_objects()


def require_imports(code):
    for name in re.findall(r"^\s*(?:from|import) (\w+)", code, re.MULTILINE):
        if name in PEERS:
            require(name)


def test_only_marked_blocks_are_skipped():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n\n```python\nd\n```\n"
    assert blocks(text) == ["\na\n", "\n" * 12 + "d\n"]


@pytest.mark.parametrize("page", PAGES)
def test_page_runs(page, tmp_path, monkeypatch):
    """Its blocks share one namespace."""
    require_imports("".join(PAGES[page]))
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code in PAGES[page]:
        exec(compile(code, ROOT / page, "exec"), namespace)


@pytest.mark.parametrize("page", TEXTS)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)(?:#([^)]*))?\)", TEXTS[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_has_an_example_that_holds(name, tmp_path, monkeypatch):
    """Examples take `torch` and `fastfm` as imported."""
    namespace = {"torch": torch, "fastfm": fastfm}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", namespace, name, None, None)
    assert test.examples, f"{name} has no example"
    require_imports("".join(example.source for example in test.examples))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    report = []
    assert not doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed, "".join(report)


@pytest.mark.parametrize("name", fastfm.reference.__all__)
def test_naive_twin_points_at_its_op(name):
    twin, op = getattr(fastfm.reference, name), PUBLIC[name]
    assert twin is op or f"{name}`" in twin.__doc__
