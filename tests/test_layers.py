"""Imports point one way, with no circle, and private names stay in their one file."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each may import only those before it.
LAYERS = [
    *("common", "lookups", "gradients", "kernels", "dispatch", "ops"),
    *("reference", "distributed", "nn", "optim", "models", "integrations", "train", "selfcheck", "__main__"),
]
SOURCES = {
    ".".join(("fastfm", *path.relative_to(base).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path.read_text()
    for base, folder in ((ROOT / "fastfm", "fastfm"), (ROOT, "kernels"))
    for path in (ROOT / folder).rglob("*.py")
}


def imported_by(module):
    """Imports inside functions count too."""
    found = set()
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in SOURCES else node.module for name in names}
    return found & SOURCES.keys()


IMPORTS = {module: imported_by(module) for module in SOURCES}


def files_matching(pattern):
    return {module for module, text in SOURCES.items() if re.search(pattern, text)}


def test_no_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == SOURCES.keys()


def test_imports_point_down():
    def layer(module):
        # The package's root gathers the public names of all that lies below `train`.
        return LAYERS.index("train") - 0.5 if module == "fastfm" else LAYERS.index(module.split(".")[1])

    assert not [
        (module, each) for module in IMPORTS for each in IMPORTS[module] if layer(each) > layer(module)
    ]


def test_private_torch_names_are_in_one_file():
    pattern = r"torch[\w.]*(\.| import )_(?!_)|\._(modules|parameters|forward_\w*hooks|indices|values|nnz)\b"
    assert files_matching(pattern) == {"fastfm.common.torch_internals"}


def test_private_triton_names_are_in_one_file():
    assert files_matching(r"triton\.(runtime|knobs|compiler|backends|_)") == {"fastfm.kernels.gpu.launch"}


def test_only_the_registry_tests_a_backends_name():
    assert files_matching(r'[=!]= "(triton|numba|torch)"') <= {"fastfm.dispatch.backends"}
