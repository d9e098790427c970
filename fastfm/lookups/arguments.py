"""`fastfm.lookup`, and an op's `x` and `linear`. Only this module and `planning` check these arguments."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, ValuesView
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fastfm.common.checks import FLOATS, as_int, check_choice, check_float_tensor, describe
from fastfm.common.ddp import protect_running_model
from fastfm.common.torch_internals import has_own_hooks, is_intercepted, weight_of
from fastfm.lookups.bags import count_fields, is_keyed, open_keyed, with_bag_options
from fastfm.lookups.lookup import Embeddings, Lookup, ModuleLookup
from fastfm.lookups.planning import cached_layout, plan_layout

Table: TypeAlias = Tensor | nn.Embedding | nn.EmbeddingBag
Tables: TypeAlias = Table | Sequence[Table] | ValuesView | nn.ModuleList | nn.ParameterList

_ID_DTYPES = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
_PLAIN_TYPES = {int, str, type(None)}
_SEQUENCES = (list, tuple, nn.ModuleList, nn.ParameterList, ValuesView)


def lookup(
    ids: Tensor | Any,
    table: Tables | Mapping[str, Table],
    *,
    field_sizes: Iterable[int] | None = None,
    values: Tensor | None = None,
    padding_idx: int | Iterable[int | None] | None = None,
    bag_sizes: Iterable[int] | None = None,
    pool: str | Iterable[str] = "sum",
    sparse: bool | None = None,
    by_partner: bool = False,
    offsets: Tensor | None = None,
    num_fields: int | None = None,
) -> Lookup:
    """Describe a gather of embeddings without running it, so that an op can run it inside its own kernel.

    B is the batch, F the fields, V a table's rows and D their width.

    Args:
        ids: `[B, F]` integers, or `[B, sum(bag_sizes)]`; `[n]` with `offsets`; or a `KeyedJaggedTensor`.
        table: a `[V, D]` tensor, `nn.Embedding` or `nn.EmbeddingBag`, or a sequence with one per field.
        field_sizes: how many ids each field has. The one table then holds field 0's rows, then field 1's and
            so on, and ids count from 0 in each field.
        values: floats shaped like `ids`, multiplied onto the rows.
        padding_idx: the id that means "absent": a zero row and no gradient. One, or one per field.
        bag_sizes: how many neighbouring columns of `ids` pool into each field.
        pool: "sum", or "mean" over the ids that are not padding. One, or one per field.
        sparse: whether table gradients are sparse. By default an `nn.Embedding` decides, else dense.
        by_partner: for `ffm`. `table` is F tables of shape `[V, D]`, and every id is read from all of them:
            `x[b, i, j]`, the vector that field i uses with field j, is the row of `ids[b, i]` in `table[j]`.
        offsets: `[F * B + 1]`, for bags of any length: field f of sample b pools
            `ids[offsets[f * B + b] : offsets[f * B + b + 1]]`.
        num_fields: F for such bags, where neither `field_sizes` nor a list of tables tells it.

    Returns:
        A `Lookup` that every op takes in place of `[B, F, D]` embeddings (`[B, F, F, D]` with `by_partner`).

    Example:
        >>> table = torch.tensor([[1.], [2.], [10.], [20.], [30.]])
        >>> x = fastfm.lookup(torch.tensor([[1, 2]]), table, field_sizes=[2, 3])  # rows 1 and 2 + 2
        >>> x.dense().tolist()
        [[[2.0], [30.0]]]
        >>> fastfm.fm(x)
        tensor([60.])
        >>> ids = torch.tensor([[0, 2, 3, -1]])  # one id, then a bag of up to three
        >>> fastfm.lookup(ids, table, bag_sizes=[1, 3], padding_idx=-1, pool="mean").dense().tolist()
        [[[1.0], [15.0]]]
    """
    if not isinstance(ids, Tensor) and is_keyed(ids):
        ids, offsets, weights, num_fields, table = open_keyed(ids, table)
        values = weights if values is None else values
    if not isinstance(ids, Tensor) or ids.dtype not in _ID_DTYPES:
        raise TypeError(f"ids must be an integer tensor (floats lose digits above 2^24), got {describe(ids)}")
    if values is not None:
        check_float_tensor("values", values)
        if values.shape != ids.shape:
            raise ValueError(f"values must have ids' shape, {list(ids.shape)}, got {list(values.shape)}")
    if sparse is not None or by_partner is not False:
        check_choice("sparse", sparse, (None, False, True))
        check_choice("by_partner", by_partner, (False, True))
    options = (
        None if field_sizes is None else _plain("field_sizes", field_sizes),
        None if padding_idx is None else _plain("padding_idx", padding_idx),
        None if bag_sizes is None else _plain("bag_sizes", bag_sizes),
        pool if type(pool) is str else _plain("pool", pool),
        sparse,
        by_partner,
    )
    if offsets is not None:
        if bag_sizes is not None:
            raise ValueError("give offsets or bag_sizes, not both")
        columns = count_fields(ids, offsets, table, options[0], num_fields)
    elif ids.ndim != 2:
        raise ValueError(f"ids must be [B, F], got shape {list(ids.shape)}; one axis needs offsets")
    elif num_fields is not None:
        raise ValueError("num_fields goes with offsets; without them the shape of ids tells it")
    else:
        columns = ids.shape[1]
    return _bind("table", ids, values, offsets, columns, table, options)


def check_embeddings(x: Any, ndims: tuple[int, ...] = (3,), form: str = "[B, F, D]") -> tuple[int, ...]:
    """Check an op's `x` and return its shape."""
    if not isinstance(x, Lookup):
        check_float_tensor("x", x)
    shape = x.shape
    if len(shape) not in ndims:
        raise ValueError(f"x must be {form}, got shape {list(shape)}")
    return shape


def first_order(x: Embeddings, linear: Tables | Lookup | None) -> Lookup | None:
    """An op's `linear` argument as a lookup with one number per row."""
    if linear is None:
        return None
    if isinstance(linear, Lookup):
        if linear.shape[0] != x.shape[0]:
            raise ValueError(f"linear must have x's {x.shape[0]} samples, got {linear.ids.shape[0]}")
    elif isinstance(x, Lookup):
        linear = _bind(
            "linear", x.ids, x.values, x.offsets, x.layout.columns, linear, (*x.layout.options[:-1], False)
        )
        per_field = len(x.tables) > 1 and not x.layout.options.by_partner
        if per_field and linear.layout.table_rows == (sum(x.layout.table_rows),):
            raise ValueError(
                "linear is as long as x's tables together, but x's ids count from 0 in each table; "
                "pass one per field, or fastfm.lookup(ids, linear, field_sizes=...)"
            )
    else:
        raise TypeError(
            f"linear must be a fastfm.lookup beside a dense x, which has no ids; got {describe(linear)}"
        )
    if linear.layout.shape[1:] != (1,):
        raise ValueError(f"linear must be [V] or [V, 1], got shape {list(linear.tables[0].shape)}")
    return linear


def _plain(name: str, option: Any) -> Any:
    """An option as Python values or a tuple of them, fit for a cache key: there 1, 1.0 and True are one."""
    if type(option) in _PLAIN_TYPES:
        return option
    if not isinstance(option, (tuple, list)):
        if isinstance(option, (set, frozenset, Mapping)):
            raise TypeError(f"{name} must list the fields in order, got a {type(option).__name__}")
        option = option.tolist() if hasattr(option, "tolist") else option
        if isinstance(option, str) or not isinstance(option, Iterable):
            return _plain_entry(name, option)
    entries = tuple(option)
    if set(map(type, entries)) <= _PLAIN_TYPES:
        return entries
    return tuple(_plain_entry(f"each of {name}", entry) for entry in entries)


def _plain_entry(name: str, entry: Any) -> Any:
    if entry is None:
        return None
    return str(entry) if isinstance(entry, str) or name.endswith("pool") else as_int(name, entry)


def _bind(
    name: str,
    ids: Tensor,
    values: Tensor | None,
    offsets: Tensor | None,
    columns: int,
    table: Any,
    options: tuple,
) -> Lookup:
    compiling, is_sequence = torch.compiler.is_compiling(), False
    if not isinstance(table, (Tensor, nn.Embedding, nn.EmbeddingBag)):
        is_sequence = isinstance(table, _SEQUENCES)
        if not is_sequence:
            raise _not_a_table(name, table, "a tensor, an nn.Embedding or a sequence of them")
    tables = table if is_sequence else (table,)
    weights, specs, modules, has_bag_modules = _open_tables(name, tables)
    if has_bag_modules:
        options = with_bag_options(
            name, options, list(tables), len(options[2]) if isinstance(options[2], tuple) else columns
        )
    slots = tuple(range(len(weights))) if is_sequence else None
    may_repeat = is_sequence and not options[-1] and not modules
    if may_repeat and (compiling or len(set(map(id, weights))) < len(weights)):
        weights, specs, slots = _without_repeats(weights, specs)
    if compiling:
        # Table sizes and the column count are part of the model: pin them, should they be symbolic.
        specs = [(tuple(operator.index(n) for n in shape), *rest) for shape, *rest in specs]
        layout = plan_layout(name, operator.index(columns), tuple(specs), slots, options, offsets is not None)
    else:
        layout = cached_layout(name, columns, tuple(specs), slots, options, offsets is not None)
        if layout.has_sparse:
            protect_running_model()
    if not modules:
        return Lookup(ids, values, tuple(weights), layout, offsets)
    for slot, module in list(modules.items()):
        if module.sparse != layout.sparse[slot]:
            if _is_more_than_its_weight(module, has_own_hooks):
                raise ValueError(
                    f"{name} has a hook or a forward of its own, so it is called and makes its own gradient: "
                    f"set its sparse to {layout.sparse[slot]}, or leave out the lookup's"
                )
            del modules[slot]  # a profiler's hook on every module is no reason to refuse
    return ModuleLookup(ids, values, tuple(weights), layout, offsets, modules=modules)


def _open_tables(name: str, tables: Iterable[Any]) -> tuple[list[Tensor], list[tuple], dict[int, Any], bool]:
    """Each table's tensor and (shape, frozen row, sparse); the modules to call; whether any is a bag."""
    weights: list[Tensor] = []
    specs, modules, dtype, has_bag_modules = [], {}, None, False
    for table in tables:
        weight, frozen, sparse = table, None, False
        if isinstance(table, nn.Embedding):
            weight, frozen, sparse = weight_of(table), table.padding_idx, table.sparse
            if _is_more_than_its_weight(table, is_intercepted):
                modules[len(weights)] = table
        elif isinstance(table, nn.EmbeddingBag):
            weight, sparse, has_bag_modules = weight_of(table), table.sparse, True
        if dtype is None or getattr(weight, "dtype", None) != dtype:
            if not isinstance(weight, Tensor) or weight.dtype not in FLOATS:
                raise _not_a_table(name, weight, "a float32, float16, bfloat16 or float64 tensor")
            if dtype is not None:
                raise TypeError(f"every {name} must have one dtype, got {dtype} and {weight.dtype}")
            dtype = weight.dtype
        weights.append(weight)
        specs.append((weight.shape, frozen, sparse))
    return weights, specs, modules, has_bag_modules


def _is_more_than_its_weight(table: nn.Embedding, is_hooked: Callable[[nn.Module], bool]) -> bool:
    has_options = table.max_norm is not None or table.scale_grad_by_freq
    return has_options or is_hooked(table) or type(table).forward is not nn.Embedding.forward


def _not_a_table(name: str, given: Any, expected: str) -> TypeError:
    if ".quantized." in type(given).__module__ or getattr(given, "is_quantized", False):
        return TypeError(
            f"{name} is quantised, and a lookup reads floating-point tables only: leave the table out of "
            "quantisation, or call it yourself and give the op its [B, F, D] output"
        )
    return TypeError(f"{name} must be {expected}, got {describe(given)}")


def _without_repeats(weights: list[Tensor], specs: list[tuple]) -> tuple[list, list, tuple[int, ...]]:
    """The distinct tables, their specs, and which of them each entry is."""
    places = {weight: at for at, weight in enumerate(weights)}  # torch 2.11 cannot trace id(tensor)
    keys = [(places[weight], *spec[1:]) for weight, spec in zip(weights, specs, strict=True)]
    slots: dict[tuple, int] = {}
    firsts: list[int] = []
    for position, key in enumerate(keys):
        if key not in slots:
            slots[key] = len(firsts)
            firsts.append(position)
    return [weights[at] for at in firsts], [specs[at] for at in firsts], tuple(slots[key] for key in keys)
