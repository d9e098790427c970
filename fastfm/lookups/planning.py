"""A lookup's options, checked against its tables and resolved to a `Layout`."""

import copyreg
import functools
import itertools
from typing import Any

from fastfm.common.checks import as_int, check_choice
from fastfm.lookups.layout import NO_PADDING, NO_ROW, Field, Layout, Options


def plan_layout(
    name: str,
    columns: int,
    specs: tuple,
    slots: tuple[int, ...] | None,
    given: tuple,
    is_jagged: bool = False,
) -> Layout:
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
    paddings = per_field("padding_idx", options.padding_idx, count)
    pools = per_field("pool", options.pool, count)
    fields, start = [], 0
    for f in range(count):
        slot = 0 if slots is None else slots[f]
        padding = NO_PADDING if paddings[f] is None else paddings[f]
        frozen = NO_ROW if specs[slot][1] is None else specs[slot][1]
        fields.append(
            Field(slot, offsets[f], sizes[f], padding, frozen, start, widths[f], pools[f] == "mean")
        )
        start += widths[f]
    sparse = tuple(spec[2] if options.sparse is None else options.sparse for spec in specs)
    return Layout(
        recipe=(
            name,
            columns,
            tuple((tuple(spec[0]), *spec[1:]) for spec in specs),
            tuple(range(count)) if options.by_partner else slots,
            tuple(options),
            is_jagged,
        ),
        options=options,
        fields=tuple(fields),
        columns=columns,
        shape=(count, *row),
        table_shapes=tuple(tuple(spec[0]) for spec in specs),
        table_rows=rows,
        sparse=sparse,
        has_sparse=any(sparse),
        has_padding=any(field.padding != NO_PADDING for field in fields),
        has_frozen=any(field.frozen != NO_ROW for field in fields),
        has_bags=is_jagged or any(width != 1 for width in widths),
        is_jagged=is_jagged,
    )


@functools.lru_cache(maxsize=1024)
def cached_layout(*recipe: Any) -> Layout:
    return plan_layout(*recipe)


copyreg.pickle(Layout, lambda layout: (cached_layout, layout.recipe))


def _checked_options(options: Options) -> Options:
    def sizes(name: str, given: Any) -> tuple[int, ...] | None:
        if given is not None and not isinstance(given, tuple):
            raise TypeError(f"{name} must be a sequence of ints, one per field, got {given!r}")
        return None if given is None else tuple(as_int(f"each of {name}", n, 1) for n in given)

    def padding(given: Any) -> Any:
        if isinstance(given, tuple):
            return tuple(padding(each) for each in given)
        if given is not None and not abs(as_int("padding_idx", given)) < 2**63:
            raise ValueError(f"padding_idx must fit in int64, got {given}")
        return given

    for pool in options.pool if isinstance(options.pool, tuple) else (options.pool,):
        check_choice("pool", pool, ("sum", "mean"))
    return Options(
        sizes("field_sizes", options.field_sizes),
        padding(options.padding_idx),
        sizes("bag_sizes", options.bag_sizes),
        options.pool,
        None if options.sparse is None else bool(options.sparse),
        bool(options.by_partner),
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
    sizes = per_field("field_sizes", field_sizes, count)
    if slots is not None:
        if sizes != available:
            raise ValueError(f"field_sizes must match each {name}'s rows, {available}, got {sizes}")
        return [0] * count, sizes
    if sum(sizes) > rows[0]:
        raise ValueError(f"field_sizes add up to {sum(sizes)}, but {name} has {rows[0]} rows")
    return [0, *itertools.accumulate(sizes[:-1])], sizes


def per_field(name: str, option: Any, count: int) -> tuple:
    if not isinstance(option, tuple):
        return (option,) * count
    if len(option) != count:
        raise ValueError(f"{name} must have an entry for each of {count} fields, got {len(option)}")
    return option
