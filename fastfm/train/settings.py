"""Checks on an estimator's parameters."""

import math
from numbers import Real
from typing import Any

import torch
from pandas.api.types import is_list_like

from fastfm.common.checks import as_int, check_choice
from fastfm.train.frames import column_name
from fastfm.train.hashing import check_buckets
from fastfm.train.learner import OPTIMIZERS
from fastfm.train.loop import Schedule
from fastfm.train.network import INITS

_USUAL_BATCH, _LARGEST_BATCH, _STEPS_PER_EPOCH = 512, 4096, 56
_AUTOMATIC = {"optimizer": "adam", "batch_size": _USUAL_BATCH, "epochs": 100, "l2": 0.0}


def leaves_training_open(params: dict[str, Any]) -> bool:
    """Whether no setting asks for steps on batches, or for a model that needs them."""
    return (
        params["model"] in ("fm", "ffm")
        and all(params[name] == "auto" for name in (*_AUTOMATIC, "patience"))
        and params["learning_rate"] is params["eval_every"] is None
    )


def for_steps(params: dict[str, Any], rows: int = 0) -> dict[str, Any]:
    """With what "auto" means for steps on so many `rows`. A large batch is faster by the row."""
    batch_size = _USUAL_BATCH
    while batch_size < _LARGEST_BATCH and 2 * batch_size * _STEPS_PER_EPOCH <= rows:
        batch_size *= 2
    automatic = _AUTOMATIC | {"batch_size": batch_size}
    return params | {name: value for name, value in automatic.items() if params[name] == "auto"}


def check_settings(params: dict[str, Any], metrics: tuple[str, ...]) -> Schedule:
    """Check what `for_steps` returned; `network.architecture` checks the model's own options."""
    check_choice("optimizer", params["optimizer"], ("auto", *OPTIMIZERS))
    check_choice("metric", params["metric"], metrics)
    check_choice("init", params["init"], INITS)
    check_buckets(params["buckets"])
    for name, minimum in (("dim", 1), ("bins", 2), ("batch_size", 1), ("epochs", 1)):
        as_int(name, params[name], minimum)
    if params["eval_every"] is not None:
        as_int("eval_every", params["eval_every"], 1)
    if params["patience"] not in (None, "auto"):
        as_int("patience", params["patience"], 1)
    _check_between("init_scale", params["init_scale"], math.inf)
    _check_between("validation_fraction", params["validation_fraction"], 1)
    if params["learning_rate"] is not None:
        _check_between("learning_rate", params["learning_rate"], math.inf)
    for name in ("l1", "l2"):
        if params[name] != 0:
            _check_between(name, params[name], math.inf)
    if params["l1"] and params["optimizer"] != "ftrl":
        raise ValueError('l1 needs optimizer="ftrl", as no other optimizer leaves weights at exactly zero')
    return Schedule(
        int(params["batch_size"]),
        *(params[name] for name in ("epochs", "metric", "eval_every", "patience", "verbose")),
    )


def _check_between(name: str, value: Any, limit: float) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < limit:
        raise ValueError(f"{name} must be a number above 0 and below {limit}, got {value!r}")


def declared_kinds(numeric: Any, categorical: Any, columns: list[str]) -> dict[str, str]:
    """The columns whose kind, of those in `kinds`, the user has chosen."""
    kinds: dict[str, str] = {}
    for option, given, kind in (("numeric", numeric, "binned"), ("categorical", categorical, "text")):
        names = [] if given is None else given if is_list_like(given) else [given]
        for name in map(column_name, names):
            if name not in columns:
                raise ValueError(f"{option} names the column {name!r}, which X lacks")
            if kinds.setdefault(name, kind) != kind:
                raise ValueError(f"numeric and categorical both name the column {name!r}")
    return kinds


def choose_device(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch sees no GPU; leave it None to use what is there")
    return chosen
