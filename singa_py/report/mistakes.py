"""The held-out examples that a model got most wrong, with the user's own cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.report.outcomes import Outcomes, visible

_SHOWN = 10
_MOST_COLUMNS = 30
_LONGEST_CELL = 300


@dataclass(frozen=True)
class Mistakes:
    headings: list[str]
    rows: list[list[str]]
    own_columns: int
    """How many of the first columns are the report's. The others are the user's."""
    caption: str


def worst_mistakes(
    outcomes: Outcomes, examples: Examples, encoding: Encoding, by_importance: Sequence[str]
) -> Mistakes | str:
    differs = (outcomes.actual != outcomes.predicted).reshape(len(examples), -1).any(1)
    wrong = np.flatnonzero(differs & (outcomes.weights > 0))
    if not len(wrong):
        return "The model makes no mistake on this set."
    worst = wrong[np.argsort(-outcomes.errors[wrong], kind="stable")[:_SHOWN]].tolist()
    measure, caption = "error", f"The {len(worst)} largest errors."
    if outcomes.readout.kind != "values":
        measure = "probability of the truth"
        caption = f"Of {len(wrong):,} mistake(s), the {len(worst)} that the model was surest of."
    cells = _cells(examples, encoding, worst)
    names = _shown_columns(cells, by_importance)
    if hidden := len({name for row in cells for name in row}) - len(names):
        caption += f" {hidden:,} less important column(s) are left out."
    rows = [
        [
            examples.names[at] if examples.names else examples.place(at, with_file=True),
            *map(_shortened, [*_outcome(outcomes, at), *(row.get(name, "") for name in names)]),
        ]
        for at, row in zip(worst, cells, strict=True)
    ]
    own = ["where", "true", "predicted", measure]
    return Mistakes([*own, *names], rows, len(own), caption)


def _outcome(outcomes: Outcomes, at: int) -> list[str]:
    """An example's truth, its prediction, and how bad that is."""
    readout, error = outcomes.readout, abs(float(outcomes.errors[at]))
    both = outcomes.actual[at], outcomes.predicted[at]
    if readout.classes is not None:
        return [*(visible(readout.classes[number]) for number in both), f"{error:.3g}"]
    if readout.kind == "flags":
        return [*(", ".join(map(str, x.nonzero()[0])) or "none" for x in both), f"{error:.3g}"]
    # The error has four digits, and the values end at the same decimal place.
    decimals = 3 - math.floor(math.log10(error)) if 0 < error < math.inf else 0
    decimals = max(0, decimals)
    return [
        "; ".join(f"{round(x, decimals) + 0.0:,.15g}" for x in values)
        for values in (both[0].tolist(), both[1].tolist(), [error])
    ]


def _shortened(cell: str) -> str:
    return cell if len(cell) <= _LONGEST_CELL else cell[:_LONGEST_CELL] + "\N{HORIZONTAL ELLIPSIS}"


def _cells(examples: Examples, encoding: Encoding, chosen: list[int]) -> list[dict[str, str]]:
    """Each chosen example's row of its table. The rows are empty for other data."""
    # This loads pyarrow, which starts a thread, and a sweep with threads cannot fork its children.
    from singa_py.use.written import cells_at, table_of

    if (table := table_of(encoding)) is None or not examples.starts:
        return [{} for _ in chosen]
    by_file: dict[DataFile, list[int]] = {}
    for at in chosen:
        file = [file for start, file in examples.starts if start <= at][-1]
        by_file.setdefault(file, []).append(at)
    found: dict[int, dict[str, str]] = {}
    for file, own in by_file.items():
        rows = cells_at(table, file, [int(examples.places[at]) for at in own])
        found |= {at: rows.get(int(examples.places[at]), {}) for at in own}
    return [found[at] for at in chosen]


def _shown_columns(cells: list[dict[str, str]], by_importance: Sequence[str]) -> list[str]:
    """In the file's order. A wide table shows its first columns, often ids, and important ones."""
    names = list(dict.fromkeys(name for row in cells for name in row))
    wanted = [*dict.fromkeys([*names[:3], *by_importance, *names])][:_MOST_COLUMNS]
    return [name for name in names if name in wanted]
