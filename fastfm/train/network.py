"""Building an estimator's torch model, and growing its tables as new values arrive."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastfm import models
from fastfm.common.checks import check_choice
from fastfm.train.encoder import UNSEEN
from fastfm.train.modules import SparseFM

MODELS: dict[str, type[nn.Module]] = {name.lower(): getattr(models, name) for name in models.__all__}

# Each fills a weight laid out [outputs, inputs], given init_scale and a generator.
_SCALED: dict[str, Callable[..., Tensor]] = {
    "uniform": lambda w, scale, rng: nn.init.uniform_(w, -scale, scale, rng),
    "normal": lambda w, scale, rng: nn.init.normal_(w, 0, scale, rng),
    "truncated_normal": lambda w, scale, rng: nn.init.trunc_normal_(w, 0, scale, -2 * scale, 2 * scale, rng),
}
_BY_FAN: dict[str, Callable[..., Tensor]] = {
    "xavier_uniform": nn.init.xavier_uniform_,
    "xavier_normal": nn.init.xavier_normal_,
    "he_uniform": partial(nn.init.kaiming_uniform_, nonlinearity="relu"),
    "he_normal": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
}
INITS = (*_SCALED, *_BY_FAN)


def architecture(
    model: str, dim: int, fields: int | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """All that decides the model's shape, as plain JSON values, with today's defaults written out.

    Sparse rows have no `fields`.
    """
    check_choice("model", model, tuple(MODELS))
    if fields is None and model != "fm":
        raise ValueError(
            f'model must be "fm" for sparse input, got {model!r}, which needs to know the fields: '
            "give it a table with a column for each"
        )
    parameters = inspect.signature(MODELS[model]).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}
    unknown = [name for name in options or () if name not in defaults]
    if unknown:
        raise ValueError(f"model_options for {model!r} may have {list(defaults)}, got {unknown}")
    return plain({"model": model, "dim": dim, "num_fields": fields, **defaults, **(options or {})})


def plain(value: Any) -> Any:
    """Nested tuples, sets, arrays and numpy scalars as JSON would return them."""
    return json.loads(json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "tolist") else list(v)))


def build(shape: Mapping[str, Any], rows: int, seed: int) -> nn.Module:
    """The model of an `architecture`, on the CPU. torch's global generator is left as it was."""
    options = dict(shape)
    kind = MODELS[options.pop("model")]
    if options["num_fields"] is None:
        kind, options["num_fields"] = SparseFM, 1
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return kind(num_embeddings=rows, dtype=torch.float32, **options).eval()


def start(shape: Mapping[str, Any], init: str, seed: int) -> nn.Module:
    """An untrained model. Its tables have only the row for unseen values."""
    model = build(shape, UNSEEN + 1, seed)
    for table in tables(model):
        nn.init.zeros_(table.weight)
    if init in _BY_FAN:
        rng = torch.Generator().manual_seed(seed)
        for name, weight in model.named_parameters():
            if name.startswith(("mlp.", "stack.")) and weight.ndim > 1:
                _BY_FAN[init](weight, generator=rng)
    return model


def tables(model: nn.Module) -> list[nn.Embedding]:
    """The embeddings, then the first-order weights if there are any."""
    return [module for module in model.modules() if isinstance(module, nn.Embedding)]


def is_table(model: nn.Module, parameter: Tensor) -> bool:
    return any(parameter is table.weight for table in tables(model))


def grow(model: nn.Module, rows: int, init: str, scale: float, seed: int) -> None:
    """Lengthen the tables to `rows`. New embeddings start from `init`, new first-order weights from 0."""
    for position, table in enumerate(tables(model)):
        weight = lengthened(table.weight.detach(), rows)
        if position == 0:
            rng = torch.Generator(weight.device).manual_seed(seed)
            if init in _SCALED:
                _SCALED[init](weight[table.num_embeddings :], scale, rng)
            else:  # a table is a linear layer on one-hot input, transposed
                _BY_FAN[init](weight.T, generator=rng)
                weight[: table.num_embeddings] = table.weight.detach()
        table.weight, table.num_embeddings = nn.Parameter(weight), rows


@torch.no_grad()
def rescale(model: nn.Module, scale: float, shift: float) -> None:
    """Change the weights so that each logit becomes `scale * logit + shift`, for a scale above 0."""
    model.get_parameter("bias").mul_(scale).add_(shift)
    embeddings, *first_order = tables(model)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for weight in [table.weight for table in first_order] + [layer.weight for layer in layers[-1:]]:
        weight.mul_(scale)
    if isinstance(model, (models.AFM, models.HOFM, models.xDeepFM)):
        model.output.mul_(scale)
    elif not layers or isinstance(
        model, models.DeepFM
    ):  # products of two embeddings go straight to the logit
        embeddings.weight.mul_(scale**0.5)
        for layer in layers[:1]:
            layer.weight.div_(scale**0.5)


def lengthened(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor
    longer = tensor.new_zeros(rows, *tensor.shape[1:])
    longer[: len(tensor)] = tensor
    return longer
