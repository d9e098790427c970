"""The lookup: a gather that has not run yet. Its options are checked here and nowhere else."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fastfm.checks import as_int, check_choice, check_float_tensor, describe
from fastfm.layout import NO_PADDING, NO_ROW, Field, Layout, Options

Table: TypeAlias = Tensor | nn.Embedding
Tables: TypeAlias = Table | Sequence[Table] | nn.ModuleList | nn.ParameterList

_ID_DTYPES = frozenset(getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))


@dataclass(frozen=True, eq=False)
class Lookup:
    """Made by `fastfm.lookup`. Each op that takes it reads the tables as they are at that moment."""

    ids: Tensor
    values: Tensor | None
    tables: tuple[Tensor, ...]
    layout: Layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `dense()`."""
        return (self.ids.shape[0], *self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.tables[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tables[0].device

    def dense(self) -> Tensor:
        """Run the gather: the `[B, F, D]` embeddings, differentiable."""
        from fastfm.ops.dense import dense  # ops import this module

        return dense(self)

    def __repr__(self) -> str:
        return f"Lookup(shape={list(self.shape)}, dtype={self.dtype}, tables={len(self.tables)})"


Source: TypeAlias = Tensor | Lookup


def lookup(
    ids: Tensor,
    table: Tables,
    *,
    field_sizes: Iterable[int] | None = None,
    values: Tensor | None = None,
    padding_idx: int | Iterable[int | None] | None = None,
    bag_sizes: Iterable[int] | None = None,
    pool: str | Iterable[str] = "sum",
    sparse: bool | None = None,
    by_partner: bool = False,
) -> Lookup:
    """Describe a gather, for an op to fuse into its kernel.

    Args:
        ids: `[B, F]` integers, or `[B, sum(bag_sizes)]`.
        table: a `[V, D]` tensor or `nn.Embedding`, or one per field.
        field_sizes: the table holds the fields one after another, and ids count from 0 in each.
        values: floats shaped like `ids`, multiplied onto the rows.
        padding_idx: the id that means "absent": a zero row and no gradient. One, or one per field.
        bag_sizes: how many columns of `ids` pool into each field.
        pool: "sum", or "mean" over the ids that are not padding. One, or one per field.
        sparse: whether table gradients are sparse. By default an `nn.Embedding` decides, else dense.
        by_partner: for `ffm`: table j of F holds what every id shows to field j.
    """
    if not isinstance(ids, Tensor) or ids.dtype not in _ID_DTYPES:
        raise TypeError(f"ids must be an integer tensor (floats lose digits above 2^24), got {describe(ids)}")
    if ids.ndim != 2:
        raise ValueError(f"ids must be [B, F], got shape {list(ids.shape)}")
    if values is not None:
        check_float_tensor("values", values)
        if values.shape != ids.shape:
            raise ValueError(f"values must have ids' shape, {list(ids.shape)}, got {list(values.shape)}")
    options = (_plain(field_sizes), _plain(padding_idx), _plain(bag_sizes), _plain(pool), sparse, by_partner)
    return _bind("table", ids, values, table, options)


def check_source(x: Any, ndims: tuple[int, ...] = (3,), form: str = "[B, F, D]") -> tuple[int, ...]:
    """Check an op's `x` and return its shape."""
    if not isinstance(x, Lookup):
        check_float_tensor("x", x)
    shape = x.shape
    if len(shape) not in ndims:
        raise ValueError(f"x must be {form}, got shape {list(shape)}")
    return shape


def first_order(x: Source, linear: Tables | Lookup | None) -> Lookup | None:
    """An op's `linear` argument as a lookup with one number per row."""
    if linear is None:
        return None
    if isinstance(linear, Lookup):
        if linear.ids.shape[0] != x.shape[0]:
            raise ValueError(f"linear must have x's {x.shape[0]} samples, got {linear.ids.shape[0]}")
    elif isinstance(x, Lookup):
        linear = _bind("linear", x.ids, x.values, linear, (*x.layout.options[:-1], False))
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


def _plain(option: Any) -> Any:
    """Lists, arrays and tensors as tuples of Python values."""
    if option is None or isinstance(option, (tuple, int, str)):
        return option
    if hasattr(option, "tolist"):
        option = option.tolist()
    return tuple(option) if isinstance(option, Iterable) else option


def _bind(name: str, ids: Tensor, values: Tensor | None, table: Any, options: tuple) -> Lookup:
    slots = None
    if isinstance(table, (Tensor, nn.Embedding)):
        weight, spec = _open_table(name, table)
        weights, specs = [weight], [spec]
    elif isinstance(table, (list, tuple, nn.ModuleList, nn.ParameterList)):
        weights, specs, slots = _open_tables(name, table, share=not options[-1])
    else:
        raise TypeError(
            f"{name} must be a tensor, an nn.Embedding or a sequence of them, got {describe(table)}"
        )
    if torch.compiler.is_compiling():
        # Table sizes and the column count are part of the model: pin them, should they be symbolic.
        specs = [(tuple(operator.index(n) for n in shape), *rest) for shape, *rest in specs]
        layout = plan_layout(name, operator.index(ids.shape[1]), tuple(specs), slots, options)
    else:
        layout = cached_layout(name, ids.shape[1], tuple(specs), slots, options)
    return Lookup(ids, values, tuple(weights), layout)


def _open_table(name: str, table: Any) -> tuple[Tensor, tuple]:
    """A table's tensor, and its (shape, frozen row, sparse)."""
    frozen, sparse = None, False
    if isinstance(table, nn.Embedding):
        if table.max_norm is not None or table.scale_grad_by_freq:
            raise ValueError(
                f"{name} must be an nn.Embedding without max_norm or scale_grad_by_freq, got {table}"
            )
        table, frozen, sparse = table.weight, table.padding_idx, table.sparse
    check_float_tensor(name, table)
    return table, (table.shape, frozen, sparse)


def _open_tables(name: str, tables: Any, share: bool) -> tuple[list[Tensor], list[tuple], tuple[int, ...]]:
    """The distinct tables, and which of them each entry is."""
    weights: list[Tensor] = []
    specs, slots = [], []
    seen: dict[tuple, int] = {}
    for position, table in enumerate(tables):
        weight, spec = _open_table(name, table)
        slot = seen.setdefault((id(weight) if share else position, *spec[1:]), len(weights))
        if slot == len(weights):
            weights.append(weight)
            specs.append(spec)
        if weight.dtype != weights[0].dtype:
            raise TypeError(f"every {name} must have one dtype, got {weights[0].dtype} and {weight.dtype}")
        slots.append(slot)
    return weights, specs, tuple(slots)


def plan_layout(name: str, columns: int, specs: tuple, slots: tuple[int, ...] | None, given: tuple) -> Layout:
    """Check the options against the tables, and resolve them field by field."""
    options = _checked_options(Options(*given))
    widths = (1,) * columns if options.bag_sizes is None else options.bag_sizes
    if sum(widths) != columns:
        raise ValueError(f"bag_sizes must add up to ids' {columns} columns, got {sum(widths)}")
    count = len(widths)
    if slots is not None and (len(slots) != count or not slots):
        raise ValueError(f"{name} must be one table, or one for each of {count} fields, got {len(slots)}")
    row = _row_shape(name, specs)
    if options.by_partner:
        if slots is None or len(row) != 1 or any(spec[:2] != specs[0][:2] for spec in specs):
            raise ValueError(
                f"by_partner needs {count} tables of one shape [V, D] and one padding_idx, "
                f"got shapes {[list(spec[0]) for spec in specs]}"
            )
        row, slots = (count, *row), None

    rows = tuple(spec[0][0] for spec in specs)
    offsets, sizes = _field_ranges(name, options.field_sizes, rows, slots, count)
    paddings = _per_field("padding_idx", options.padding_idx, count)
    pools = _per_field("pool", options.pool, count)
    fields, start = [], 0
    for f in range(count):
        slot = 0 if slots is None else slots[f]
        padding = NO_PADDING if paddings[f] is None else paddings[f]
        frozen = NO_ROW if specs[slot][1] is None else specs[slot][1]
        fields.append(
            Field(slot, offsets[f], sizes[f], padding, frozen, start, widths[f], pools[f] == "mean")
        )
        start += widths[f]
    return Layout(
        recipe=(
            name,
            columns,
            tuple((tuple(spec[0]), *spec[1:]) for spec in specs),
            tuple(range(count)) if options.by_partner else slots,
            tuple(options),
        ),
        options=options,
        fields=tuple(fields),
        shape=(count, *row),
        table_rows=rows,
        sparse=tuple(spec[2] if options.sparse is None else options.sparse for spec in specs),
        has_padding=any(field.padding != NO_PADDING for field in fields),
        has_frozen=any(field.frozen != NO_ROW for field in fields),
        has_bags=any(width != 1 for width in widths),
    )


cached_layout = functools.lru_cache(maxsize=1024)(plan_layout)


def _checked_options(options: Options) -> Options:
    def sizes(name: str, given: Any) -> tuple[int, ...] | None:
        if given is not None and not isinstance(given, tuple):
            raise TypeError(f"{name} must be a sequence of ints, one per field, got {given!r}")
        return None if given is None else tuple(as_int(f"each of {name}", n, 1) for n in given)

    def padding(given: Any) -> Any:
        if isinstance(given, tuple):
            return tuple(padding(each) for each in given)
        return None if given is None else as_int("padding_idx", given)

    for pool in options.pool if isinstance(options.pool, tuple) else (options.pool,):
        check_choice("pool", pool, ("sum", "mean"))
    check_choice("sparse", options.sparse, (None, False, True))
    check_choice("by_partner", options.by_partner, (False, True))
    return Options(
        sizes("field_sizes", options.field_sizes),
        padding(options.padding_idx),
        sizes("bag_sizes", options.bag_sizes),
        *options[3:],
    )


def _row_shape(name: str, specs: tuple) -> tuple[int, ...]:
    shapes = [tuple(spec[0]) for spec in specs]
    if any(not 1 <= len(shape) <= 3 for shape in shapes):
        raise ValueError(f"{name} must be [V, D], got shapes {shapes}")
    rows = [shape[1:] or (1,) for shape in shapes]
    if any(row != rows[0] for row in rows):
        raise ValueError(f"every {name} must have rows of one width, got shapes {shapes}")
    return rows[0]


def _field_ranges(
    name: str, field_sizes: Any, rows: tuple[int, ...], slots: tuple[int, ...] | None, count: int
) -> tuple[list[int], tuple[int, ...]]:
    """Each field's first table row, and its number of ids."""
    available = (rows[0],) * count if slots is None else tuple(rows[slot] for slot in slots)
    if field_sizes is None:
        return [0] * count, available
    sizes = _per_field("field_sizes", field_sizes, count)
    if slots is not None:
        if sizes != available:
            raise ValueError(f"field_sizes must match each {name}'s rows, {available}, got {sizes}")
        return [0] * count, sizes
    if sum(sizes) > rows[0]:
        raise ValueError(f"field_sizes add up to {sum(sizes)}, but {name} has {rows[0]} rows")
    return [sum(sizes[:f]) for f in range(count)], sizes


def _per_field(name: str, option: Any, count: int) -> tuple:
    if not isinstance(option, tuple):
        return (option,) * count
    if len(option) != count:
        raise ValueError(f"{name} must have an entry for each of {count} fields, got {len(option)}")
    return option
