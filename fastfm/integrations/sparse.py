"""`fuse(model, sparse=True)`: tables whose gradients hold only the rows that a batch read."""

import warnings

from torch import nn

from fastfm.integrations.report import Entry
from fastfm.integrations.rules import original_class, penalties_in
from fastfm.integrations.shared import TABLE_CLASSES


def make_sparse(model: nn.Module) -> tuple[list[Entry], list[Entry]]:
    """Returns the report's entry for the tables that are sparse now, and one for each reason why not."""
    penalised = penalties_in(model)
    names: dict[str | None, list[str]] = {}
    for name, table in model.named_modules():
        if isinstance(table, TABLE_CLASSES):
            reason = _obstacle(table) or penalised.get(table.weight)
            names.setdefault(reason, []).append(name)
            if reason is None:
                table.sparse = True
    layer, done = original_class(model).__name__, names.pop(None, [])
    left = [f"dense gradients for {_listed(tables)}: {reason}" for reason, tables in names.items()]
    for detail in left:  # the report may go unread, and the step is then as slow as before
        warnings.warn(f"fuse(sparse=True) keeps {detail}", stacklevel=3)
    fused = [Entry("", layer, f"sparse gradients for {_listed(done)}")] if done else []
    return fused, [Entry("", layer, detail) for detail in left]


def _obstacle(table: nn.Embedding | nn.EmbeddingBag) -> str | None:
    if table.scale_grad_by_freq or getattr(table, "mode", None) == "max":
        return "torch has no sparse gradient with scale_grad_by_freq or mode='max'"
    return None if isinstance(table.weight, nn.Parameter) else "the weight is computed from other parameters"


def _listed(names: list[str]) -> str:
    return f"table {names[0] or '(model)'}" if len(names) == 1 else f"{len(names)} tables"
