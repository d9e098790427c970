"""The tests and the benchmarks share zoo/ and the package, and nothing else."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def imports(folder):
    """The dotted name of everything that a folder's files import."""
    found = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


@pytest.mark.parametrize(
    ("folder", "barred"),
    [
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
        ("zoo", {"tests", "benchmarks"}),
        ("fastfm", {"tests", "benchmarks", "zoo"}),
    ],
)
def test_imports_point_one_way(folder, barred):
    packages = {name.partition(".")[0] for name in imports(folder)}
    assert "torch" in packages
    assert not packages & barred
