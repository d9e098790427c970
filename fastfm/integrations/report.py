"""What `fuse` did."""

from dataclasses import dataclass
from typing import NamedTuple


class Entry(NamedTuple):
    name: str  # as in `named_modules`: empty for the model itself
    layer: str  # its class
    detail: str  # what runs now, or why it was left


@dataclass(frozen=True)
class Report:
    fused: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __repr__(self) -> str:
        rows = [("fused", entry) for entry in self.fused] + [("left", entry) for entry in self.left]
        if not rows:
            return "Nothing fused: found no layer that fastfm knows."
        labels = [f"{entry.name or '(model)'}: {entry.layer}" for _, entry in rows]
        width = max(map(len, labels))
        return "\n".join(
            f"{verdict:5}  {label:{width}}  {entry.detail}"
            for label, (verdict, entry) in zip(labels, rows, strict=True)
        )
