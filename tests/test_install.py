"""The package as users get it: from a wheel or a git URL, outside the checkout, with or without extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = (sys.executable, "-m", "pip")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")

USE = """
import sys
site, backend = sys.argv[1:]
if backend == "torch":
    sys.modules["triton"] = sys.modules["numba"] = None  # as if they were not installed

import torch
before = set(sys.modules)
import fastfm
assert not {"triton", "numba", "pandas", "sklearn"} & (set(sys.modules) - before)

device = "cuda" if torch.cuda.is_available() else "cpu"
table = torch.randn(9, 8, dtype=torch.float64, device=device, requires_grad=True)
x = fastfm.lookup(torch.randint(9, (3, 4), device=device), table)

def loss_and_gradient(library):
    loss = library.fm(x).sum()
    return loss, torch.autograd.grad(loss, table)

expected = loss_and_gradient(fastfm.reference)
torch.testing.assert_close(loss_and_gradient(fastfm), expected)
assert ("fastfm.kernels.cpu.fm" in sys.modules) == (backend == "kernels" and device == "cpu")
for name in ("triton", "numba") if backend == "torch" else ("triton",):
    with fastfm.backend(name):
        if backend == "kernels":
            torch.testing.assert_close(loss_and_gradient(fastfm), expected)
        else:
            import unittest
            with unittest.TestCase().assertRaisesRegex(RuntimeError, f"{name.title()} is not installed"):
                fastfm.fm(x)
for name, module in list(sys.modules.items()):
    assert name.partition(".")[0] != "fastfm" or module.__file__.startswith(site), module
"""


def run(*command, cwd, **environment):
    # Inside a git hook, GIT_DIR and its kin would point the commands below at the real repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    done = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module", params=["wheel", "git"])
def site(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source, site = folder / "source", folder / "site"
    for name in ("fastfm", "kernels", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if request.param == "wheel":
        run(*PIP, "wheel", *OFFLINE, source, cwd=folder)
        (requirement,) = folder.glob("fastfm_torch-*-py3-none-any.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("needs git")
        settings = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
            run("git", *settings, *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement, cwd=folder)
    return site


def test_installs_every_file_under_fastfm_and_nothing_beside_it(site):
    def modules(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.py")}

    source = site.parent / "source"
    expected = modules(source / "fastfm") | {"kernels" / path for path in modules(source / "kernels")}
    assert modules(site / "fastfm") == expected
    assert (site / "fastfm" / "py.typed").exists()
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fastfm"]


@pytest.mark.parametrize("backend", ["kernels", "torch"], ids=["with-extras", "without-extras"])
def test_runs(site, backend):
    run(sys.executable, "-c", USE, site, backend, cwd=site.parent, PYTHONPATH=str(site))
