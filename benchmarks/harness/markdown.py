"""Markdown tables: whole, or printed a row at a time as their figures come."""

from collections.abc import Container, Iterable, Sequence


def table(
    names: Sequence[str], rows: Iterable[Sequence[object]], right: Container[int] = ()
) -> str:
    """`right` has the numbers of the columns that are aligned to the right."""
    rule = "".join("|---:" if column in right else "|---" for column in range(len(names)))
    return "\n".join([_line(names), f"{rule}|", *map(_line, rows)])


def heads(*names: str, right: Container[int] = ()) -> None:
    print(table(names, [], right), flush=True)


def row(*cells: object) -> None:
    print(_line(cells), flush=True)


def _line(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"
