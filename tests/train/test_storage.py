import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from sklearn.exceptions import NotFittedError

from fastfm.train import CTRClassifier, FMRegressor, storage
from tests.train.clicks import assert_same_predictions, click_log, quick

X, y = click_log()

# Each written once, by that format, from generated rows. Every release must read them: never regenerate them.
VERSION_1, VERSION_2 = (Path(__file__).with_name(f"version{number}") for number in (1, 2))


@pytest.fixture(scope="module")
def fitted():
    return quick(numeric={"hour"}, dim=np.int64(4)).fit(X, np.where(y, "sí", "no"))


@pytest.fixture
def path(fitted, tmp_path):
    fitted.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("model", ["fm", "ffm", "fwfm", "nfm", "deepfm", "pnn", "ccpm"])
def test_version_1_files_load(model):
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    loaded = CTRClassifier.load(VERSION_1 / f"{model}.safetensors", device="cpu")
    np.testing.assert_allclose(loaded.decision_function(expected["rows"]), expected[model], atol=1e-5)
    assert loaded.classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    ("file", "record"), [("fm.safetensors", "expected.json"), ("fm.pickle", "pickled.json")]
)
def test_version_1_models_are_saved_again_and_train_on(file, record, tmp_path):
    rows = json.loads((VERSION_1 / "expected.json").read_text())["rows"]
    expected = json.loads((VERSION_1 / record).read_text())
    if file == "fm.pickle":
        model = pickle.loads((VERSION_1 / file).read_bytes())
        assert model.get_params() == expected["params"] | {"class_weight": None, "l1": 0}
    else:
        model = CTRClassifier.load(VERSION_1 / file, device="cpu")
    model.save(tmp_path / "again")
    for each in (model, CTRClassifier.load(tmp_path / "again", device="cpu")):
        np.testing.assert_allclose(each.decision_function(rows), expected["fm"], atol=1e-5)
        assert each.metric == "auc"
        before = each._fitted.encoder.encode(X)
        for _ in range(8):
            each.partial_fit(X, np.where(y, "no", "yes"))
        assert each.score(X, np.where(y, "no", "yes")) > 0.7
        np.testing.assert_array_equal(each._fitted.encoder.encode(X)[before > 0], before[before > 0])


def test_the_version_2_file_loads():
    expected = json.loads((VERSION_2 / "expected.json").read_text())
    loaded = CTRClassifier.load(VERSION_2 / "fm.safetensors", device="cpu")
    np.testing.assert_allclose(loaded.decision_function(expected["rows"]), expected["fm"], atol=1e-5)
    columns = loaded._fitted.encoder.columns
    assert {name: column.kind for name, column in columns.items()} == expected["kinds"]
    assert [name for name, column in columns.items() if column.sample] == ["hour"]
    assert loaded._fitted.class_rows.sum() == pytest.approx(600)


@pytest.mark.parametrize(("name", "kind"), [("bags", FMRegressor), ("matrix", CTRClassifier)])
def test_version_2_files_of_bags_and_sparse_rows_load(name, kind):
    expected = json.loads((VERSION_2 / f"{name}.json").read_text())
    loaded = kind.load(VERSION_2 / f"{name}.safetensors", device="cpu")
    outputs = loaded.model_(*loaded.encode(expected["rows"])).detach()
    np.testing.assert_allclose(outputs, expected["outputs"], atol=1e-5)


def test_saving_between_chunks_keeps_what_plans_the_columns(tmp_path):
    model = quick(optimizer="sgd").partial_fit(X[:2], [0, 0], classes=[0, 1])
    model.save(tmp_path / "model")
    assert_same_predictions(
        CTRClassifier.load(tmp_path / "model").partial_fit(X, y), model.partial_fit(X, y), X
    )


def test_round_trip(fitted, path):
    loaded = CTRClassifier.load(str(path))
    np.testing.assert_array_equal(loaded.predict_proba(X), fitted.predict_proba(X))
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))
    assert loaded.get_params() == fitted.get_params() | {"numeric": ["hour"]}
    assert (loaded.history_, loaded.best_index_) == (fitted.history_, fitted.best_index_)
    assert list(path.parent.iterdir()) == [path]


def test_chunks_go_on_after_loading(path):
    grown = X.assign(user=X.user + 100)
    model = CTRClassifier.load(path).partial_fit(grown, np.where(y, "sí", "no"))
    model.set_params(model="ffm", dim=9).save(path)  # the file describes the model that was fitted
    np.testing.assert_array_equal(CTRClassifier.load(path).predict_proba(grown), model.predict_proba(grown))


@pytest.mark.parametrize("classes", [(False, True), (-1, 1), (0.5, 1.0), (0, "yes")])
def test_labels_keep_their_type(classes, tmp_path):
    quick(epochs=1).fit(X, [classes[label] for label in y]).save(tmp_path / "model")
    assert repr(CTRClassifier.load(tmp_path / "model").classes_.tolist()) == repr(list(classes))


def test_another_process_predicts_the_same(fitted, path):
    script = (
        "import sys, pandas; from fastfm.train import CTRClassifier; "
        "print(CTRClassifier.load(sys.argv[1]).decision_function(pandas.read_csv(sys.stdin)).tolist())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script, path],
        input=X.to_csv(index=False),
        text=True,
        env=os.environ | {"PYTHONHASHSEED": "1234"},
    )
    np.testing.assert_allclose(json.loads(printed), fitted.decision_function(X), atol=1e-6)


def test_loads_on_another_device(gpu, fitted, path):
    on_cpu = CTRClassifier.load(path, device="cpu")
    on_cpu.save(path)
    back = CTRClassifier.load(path)
    assert on_cpu.model_.bias.is_cpu and back.model_.bias.is_cuda
    for model in (on_cpu, back):
        np.testing.assert_allclose(model.predict_proba(X), fitted.predict_proba(X), atol=1e-5)


def test_any_damage_is_noticed(path):
    whole = path.read_bytes()
    flips = [whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :] for at in range(0, len(whole), 23)]
    for damaged in (b"", b"not a model", whole[:100], whole[:-1], whole + b"\0", *flips):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"is damaged|newer format"):
            CTRClassifier.load(path)


def test_other_files(fitted, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "VERSION", storage.VERSION + 1)
        fitted.save(path)
    with pytest.raises(ValueError, match=r"newer format.*upgrade fastfm"):
        CTRClassifier.load(path)
    safetensors.numpy.save_file({"weight": np.zeros(3)}, path)
    with pytest.raises(ValueError, match=r"not written by CTRClassifier\.save"):
        CTRClassifier.load(path)
    torch.save({"frame": pd.DataFrame()}, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        CTRClassifier.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        CTRClassifier.load(path.with_name("absent"))
    with pytest.raises(FileNotFoundError, match="no folder"):
        fitted.save(path.with_name("absent") / "model")


def test_a_failed_save_leaves_the_old_file(fitted, path, monkeypatch):
    def disk_full(file):
        raise OSError("No space left on device")

    before = path.read_bytes()
    with pytest.raises(NotFittedError):
        quick().save(path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        fitted.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_save_clears_up_after_a_killed_one(fitted, path):
    script = (
        "import os, sys; from fastfm.train import CTRClassifier; "
        "os.fsync = lambda file: os._exit(9); CTRClassifier.load(sys.argv[1], 'cpu').save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    fitted.save(path.with_name("other"))
    assert len(list(path.parent.iterdir())) == 3
    fitted.save(path)
    assert {each.name for each in path.parent.iterdir()} == {path.name, "other"}


@pytest.mark.skipif(os.name != "posix", reason="removes an open file")
def test_of_two_overlapping_saves_the_later_wins(fitted, path, monkeypatch):
    later = quick(epochs=1).fit(X, y)

    def overtaken(file):
        monkeypatch.undo()
        later.save(path)

    monkeypatch.setattr(os, "fsync", overtaken)
    fitted.save(path)
    assert CTRClassifier.load(path).classes_.tolist() == [0, 1]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and permission bits")
def test_saving_keeps_links_and_permissions(fitted, path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    fitted.save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
