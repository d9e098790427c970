"""The models of FuxiCTR's zoo that compute an interaction themselves.

The package does not ship them: users copy their files, and may edit them. So a model is known by its class's
name, and its method is replaced only if it uses no other names than the zoo's does and gives the rule's
result on small trial inputs.
"""

from collections.abc import Callable, Iterator
from itertools import combinations
from math import comb
from types import CodeType, SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fastfm.common.torch_internals import is_intercepted
from fastfm.dispatch.backends import backend
from fastfm.integrations.fuxictr import BASE_MODEL, INNER_PRODUCT
from fastfm.integrations.interactions import (
    ATTENTION_DROPOUT,
    attended,
    linears_obstacle,
    pair_sum,
    through_matrices,
)
from fastfm.integrations.rules import class_name, original_class, replaces
from fastfm.ops.ffm import ffm
from fastfm.ops.hofm import hofm

Trials: TypeAlias = Iterator[tuple]  # the arguments of each call, with a stand-in for the model first

FIELDS, DIM = 5, 3
FORWARD_NAMES = "get_inputs embedding_layer lr_layer output_activation torch sum unsqueeze"


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _copied(model: str, op: str, names: str, trials: Callable[[], Trials], **details: Any) -> Callable:
    """Register a rule for the zoo's class `model`."""

    def register(run: Callable[..., Any]) -> Callable[..., Any]:
        def recognises(method: Any) -> bool:
            if not _names(method.__code__) <= set(names.split()):
                return False
            with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad(), backend("torch"):
                torch.default_generator.manual_seed(0)
                try:
                    for arguments in trials():
                        torch.testing.assert_close(run(*arguments), method(*arguments))
                except Exception:  # whatever an edit makes of a stand-in, it is not the zoo's method
                    return False
            return True

        return replaces(BASE_MODEL, op, subclass=model, recognises=recognises, **details)(run)

    return register


def _draw(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float64)


def _stand_in(**parts: Any) -> SimpleNamespace:
    return SimpleNamespace(_fastfm_every_set=True, **parts)


def _whole_model(**parts: Any) -> tuple:
    """A stand-in whose input is its embeddings, and such an input."""
    common = dict(get_inputs=torch.neg, embedding_layer=torch.sin, output_activation=torch.asinh)
    return _stand_in(**common, lr_layer=lambda x: x[:, 0, :1].cos(), **parts), _draw(4, FIELDS, DIM)


def _prediction(model: Any, X: Any, interaction: Tensor) -> dict[str, Tensor]:
    return {"y_pred": model.output_activation(interaction + model.lr_layer(X))}


def _check_lists(model: Any, lists: list[Tensor]) -> None:
    """Note if each `[N, n]` list holds every set of n fields. It waits for the device, so it runs once."""
    fields = range(model.feature_map.num_fields)
    model._fastfm_every_set = all(
        list(map(tuple, each.tolist())) == list(combinations(fields, each.shape[1])) for each in lists
    )


def _unlisted(model: Any) -> str | None:
    return None if getattr(model, "_fastfm_every_set", True) else "it does not list every set of fields"


def _lists_all(model: Any, count: int, x: Tensor, size: int) -> bool:
    """Whether the lists were checked, and one of `count` sets still suits the fields of `x`."""
    return hasattr(model, "_fastfm_every_set") and x.ndim == 3 and count == comb(x.shape[1], size)


def _fmfm_trials() -> Trials:
    pairs = torch.triu_indices(FIELDS, FIELDS, 1)
    for kind, row in (("matrixed", (DIM, DIM)), ("vectorized", (DIM,))):
        weight = _draw(pairs.shape[1], *row)
        yield _whole_model(field_interaction_type=kind, interaction_weight=weight, triu_index=pairs)


@_copied(
    "FmFM",
    "bilinear",
    f"{FORWARD_NAMES} index_select triu_index field_interaction_type interaction_weight matmul squeeze",
    _fmfm_trials,
    obstacle=_unlisted,
    prepare=lambda model: _check_lists(model, [model.triu_index.t()]),
)
def _fmfm(model: Any, inputs: Any) -> dict[str, Tensor] | None:
    X, weight = model.get_inputs(inputs), model.interaction_weight
    matrices = weight if model.field_interaction_type == "matrixed" else torch.diag_embed(weight)
    x = model.embedding_layer(X)
    if not _lists_all(model, model.triu_index.shape[1], x, 2):
        return None
    logits = through_matrices(x, matrices, "pair", "all")
    return None if logits is None else _prediction(model, X, logits.unsqueeze(1))


def _afm_trials() -> Trials:
    def products(x: Tensor) -> Tensor:
        return x[:, pairs].prod(1)

    pairs = vars(products)["triu_index"] = torch.triu_indices(FIELDS, FIELDS, 1)
    network = nn.Sequential(nn.Linear(DIM, 7), nn.ReLU(), nn.Linear(7, 1, bias=False), nn.Softmax(1)).double()
    parts = dict(attention=network, weight_p=nn.Linear(DIM, 1).double(), dropout2=torch.tanh)
    for use in (True, False):
        yield _whole_model(product_layer=products, dropout1=nn.Dropout(0), use_attention=use, **parts)


def _afm_obstacle(model: Any) -> str | None:
    products, network, dropout = model.product_layer, model.attention, model.dropout1
    if class_name(original_class(products)) != INNER_PRODUCT or is_intercepted(products):
        return "its product_layer has a hook or another class"
    layers = [dropout, network, *network] if isinstance(network, nn.Sequential) else []
    usual = [nn.Dropout, nn.Sequential, nn.Linear, nn.ReLU, nn.Linear, nn.Softmax]
    if [type(each) for each in layers] != usual or any(is_intercepted(each) for each in layers):
        return "its attention has a hook or other layers than the zoo's"
    if products._output_type != "elementwise_product" or network[3].dim != 1 or network[2].out_features != 1:
        return "its layers have other options than the zoo's"
    return linears_obstacle([network[2]], bias=False) or _unlisted(model)


@_copied(
    "AFM",
    "afm",
    f"{FORWARD_NAMES} product_layer use_attention attention dropout1 dropout2 weight_p flatten",
    _afm_trials,
    obstacle=_afm_obstacle,
    prepare=lambda model: _check_lists(model, [model.product_layer.triu_index.t()]),
    remarks=lambda model: [f"in training: {ATTENTION_DROPOUT}"] if model.dropout1.p else [],
    covers=("product_layer",),
)
def _afm(model: Any, inputs: Any) -> dict[str, Tensor] | None:
    if model.use_attention and model.dropout1.p and model.dropout1.training:
        return None
    X, (hidden, _, score, _) = model.get_inputs(inputs), model.attention
    x = model.embedding_layer(X)
    if not _lists_all(model, model.product_layer.triu_index.shape[1], x, 2):
        return None
    if model.use_attention:
        pooled = attended(x, hidden.weight, hidden.bias, score.weight)
        logits = None if pooled is None else model.weight_p(model.dropout2(pooled))
    else:
        logits = pair_sum(x, True)
    return None if logits is None else _prediction(model, X, logits)


def _hofm_trials() -> Trials:
    sets = {order: torch.tensor(list(combinations(range(FIELDS), order))) for order in (3, 4, 5)}
    columns = {(order, k): each[:, k] for order, each in sets.items() for k in range(order)}
    model = _stand_in(field_conjunction_dict=columns, device="cpu")
    return ((model, _draw(4, FIELDS, DIM), order) for order in sets)


def _field_sets(model: Any) -> list[Tensor]:
    columns = model.field_conjunction_dict
    orders = {order for order, _ in columns}
    return [torch.stack([columns[order, k] for k in range(order)], 1) for order in orders]


@_copied(
    "HOFM",
    "hofm",
    "inner_product_layer field_conjunction_dict to device torch index_select range sum view",
    _hofm_trials,
    method="high_order_interaction",
    obstacle=_unlisted,
    prepare=lambda model: _check_lists(model, _field_sets(model)),
)
def _hofm(model: Any, feature_emb: Tensor, order_i: int) -> Tensor | None:
    firsts = model.field_conjunction_dict.get((order_i, 0))  # order 2 has none: it is a layer of its own
    if firsts is None or not _lists_all(model, len(firsts), feature_emb, order_i):
        return None
    return hofm(feature_emb, order_i).unsqueeze(1)


def _ffm_trials() -> Trials:
    yield _stand_in(num_fields=FIELDS), list(_draw(FIELDS - 1, 4, FIELDS, DIM))


@_copied("FFM", "ffm", "range num_fields torch sum", _ffm_trials, method="ffm_interaction")
def _ffm(model: Any, field_wise_emb_list: list[Tensor]) -> Tensor | None:
    """Entry n of F - 1 is `[B, F, D]`: what each field shows to the nth of the other fields."""
    fields = model.num_fields
    if not 0 < len(field_wise_emb_list) == fields - 1 or field_wise_emb_list[0].shape[1:-1] != (fields,):
        return None
    cells = torch.stack(list(field_wise_emb_list), 2).flatten(1, 2)  # [F, F] by rows, less the diagonal
    # Between two cells of the diagonal lie F others. ffm ignores what the diagonal holds.
    spaced = nn.functional.pad(cells.unflatten(1, (fields - 1, fields)), (0, 0, 1, 0)).flatten(1, 2)
    return ffm(nn.functional.pad(spaced, (0, 0, 0, 1)).unflatten(1, (fields, fields))).unsqueeze(1)
