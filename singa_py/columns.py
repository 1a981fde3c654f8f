"""Tables as plain text, and the names of their figures."""

from collections.abc import Mapping
from typing import TypeVar

_Value = TypeVar("_Value")


def printable(text: str) -> str:
    """A user's text must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: list[list[str]], numeric: set[int]) -> list[str]:
    """Pad the cells into lines of text. The columns in `numeric` are aligned to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if i in numeric else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def metric_of(metric: str, target: str) -> str:
    """The name of a metric for one of several targets."""
    return f"{metric}/{target}"


def by_target(figures: Mapping[str, _Value]) -> dict[str, dict[str, _Value]]:
    """The inverse of `metric_of`: each target's figures, under their plain names."""
    found: dict[str, dict[str, _Value]] = {}
    for name, value in figures.items():
        metric, _, target = name.partition("/")
        if target:
            found.setdefault(target, {})[metric] = value
    return found


def figure(metric: str, value: float) -> str:
    """Four decimals. An error in the user's units may be of any size, and so need an exponent."""
    is_error = metric.partition("/")[0] in ("rmse", "mae")
    needs_exponent = is_error and value and not 0.001 <= value < 1e15
    return f"{value:.3e}" if needs_exponent else f"{value:.4f}"
