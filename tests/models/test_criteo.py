"""examples/criteo.py, and the kernels against the reference while they train on its rows."""

import copy

import numpy as np
import pytest
import torch

import fastfm
from examples import criteo
from fastfm import models, reference
from tests.models.test_models import ccpm


@pytest.fixture(scope="module")
def generated_log(tmp_path_factory):
    """A file in Criteo's layout, with gaps, whose clicks depend on its first category."""
    rng = np.random.default_rng(0)
    numbers = rng.zipf(1.5, (2500, 39)) % 1000 - 2
    labels = rng.random(2500) < np.where(numbers[:, 13] < 0, 0.9, 0.1)
    cells = np.array([[*map(str, row[:13]), *(f"{n + 2:08x}" for n in row[13:])] for row in numbers], object)
    cells[:, ::2][rng.random((2500, 20)) < 0.2] = ""
    path = tmp_path_factory.mktemp("criteo") / "train.txt"
    np.savetxt(path, np.column_stack([labels.astype(int), cells]), "%s", "\t")
    return path


@pytest.fixture(params=["generated", "real"])
def log(request):
    if request.param == "generated":
        return request.getfixturevalue("generated_log")
    return request.getfixturevalue("data_folder") / "criteo_10k.tsv.gz"


def naive_logits(model, ids):
    x = model.embedding(ids)
    return (ccpm(model, x) if isinstance(model, models.CCPM) else reference.fm(x, model.linear)) + model.bias


@pytest.mark.parametrize("name", ["FM", "CCPM"])
def test_kernels_follow_the_naive_loss(name, log):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    steps, batch, dim = (32, 8, 16) if device == "cuda" else (3, 2, 2)  # the interpreter is slow
    sizes, training, _, _ = criteo.read(log, device=device)
    options = {"linear": False, "dtype": torch.float64} if name == "CCPM" else {}
    fused = getattr(models, name)(sizes, dim, std=0.05, device=device, **options)
    start = copy.deepcopy(fused)

    def losses(model, logits_of, rate):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for ids, labels in zip(*(part[: steps * batch].split(batch) for part in training), strict=True):
            logits = logits_of(model, ids)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    with fastfm.backend("triton"):
        ours = list(losses(fused, lambda model, ids: model(ids), 0.05))
    naive, untrained = (list(losses(copy.deepcopy(start), naive_logits, rate)) for rate in (0.05, 0))
    assert ours == pytest.approx(naive, abs=1e-5, rel=0)
    assert ours != pytest.approx(untrained, abs=1e-3, rel=0)


def test_example_reaches_its_auc_on_criteo(data_folder):
    means = criteo.main([str(data_folder / "criteo_10k.tsv.gz")])
    assert means["FM"] >= 0.72
    assert means["CCPM"] >= 0.70


def test_example_runs_on_a_generated_log(generated_log):
    means = criteo.main([str(generated_log), "--seeds", "1"])
    assert min(means["FM"], means["CCPM"]) > 0.7


def test_example_refuses_another_layout(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("click,site\n1,a\n")
    with pytest.raises(SystemExit):
        criteo.main([str(tmp_path / "log.csv")])
    assert "40 columns" in capsys.readouterr().err
