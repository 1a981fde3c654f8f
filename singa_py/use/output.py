"""What `singa-py eval` prints, and the CSV file that `singa-py predict` writes."""

import csv
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from singa_py.columns import aligned, figure
from singa_py.data.files import DataFile
from singa_py.errors import JobError
from singa_py.use import given
from singa_py.use.run import Predictions, Run

_MOST_SHOWN_CLASSES = 30
# Some spreadsheets take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_HARMLESS = re.compile(r"[-+]|[-+]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?%?")


def format_metrics(metrics: dict[str, Any], as_json: bool) -> str:
    """The result of `Run.evaluate`, as `singa-py eval` prints it."""
    if as_json:
        return msgspec.json.encode(metrics).decode()
    rows = [[name, figure(name, x)] for name, x in metrics.items() if isinstance(x, float)]
    rows.append(["examples", f"{metrics['count']:,}"])
    lines = [*metrics["notes"], *aligned(rows, numeric=set())]
    if isinstance(by_class := metrics.get("by_class"), list):
        lines += ["", *_class_table(by_class)]
    return "\n".join(lines)


def _class_table(by_class: list[dict[str, Any]]) -> list[str]:
    """Of many classes, those with the lowest recall."""
    shown, rows = by_class, [["class", "precision", "recall", "support"]]
    if len(by_class) > _MOST_SHOWN_CLASSES:
        present = (each for each in by_class if each["support"])
        shown = sorted(present, key=lambda each: each["recall"])[:_MOST_SHOWN_CLASSES]
    for each in shown:
        # A label must not be able to steer the terminal.
        label = name if (name := str(each["class"])).isprintable() else repr(name)
        shares = ["-" if each[key] is None else f"{each[key]:.4f}" for key in rows[0][1:3]]
        rows.append([label, *shares, f"{each['support']:,.10g}"])
    more = [f"These have the lowest recall of {len(by_class):,} classes. --json lists all."]
    return [*aligned(rows, numeric={1, 2, 3}), *(more if shown is not by_class else [])]


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def write_predictions(run: Run, data: list[str], out: Path) -> str:
    """Replace `out` atomically with the predictions for `data`. Returns what to tell the user."""
    _refuse_overwriting(out, given.files_of(data) or [], run._trained.folder)
    batches, is_ragged = run._predict_in_batches(data), run._description.output_like is not None
    first, count, examples, target = next(batches), 0, 0, out.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".singa-py-", dir=target.parent) as scratch:
            partial = Path(scratch, target.name)
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                writer = csv.writer(file)
                header = _header(_of_example(first, 0) if is_ragged else first, run.classes)
                writer.writerow(["example", "position"] * is_ragged + header)
                for batch in itertools.chain([first], batches):
                    rows = list(_token_rows(batch, examples) if is_ragged else _rows(batch))
                    writer.writerows(rows)
                    count, examples = count + len(rows), examples + len(batch.values)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}. Name another with -o.") from None
    return "\n".join([*first.notes, f"wrote {count:,} row(s) to {out}"])


def _refuse_overwriting(out: Path, inputs: list[DataFile], folder: Path) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise JobError(f"{out} is not a regular file. Name a CSV file with -o.")
    if any(
        out.samefile(file.path) or file.path.resolve() in out.resolve().parents for file in inputs
    ):
        raise JobError(f"{out} is among the data to predict. Name another file with -o.")
    if folder.resolve() in out.resolve().parents and out.suffix != ".csv":
        raise JobError(f"{out} is part of the run. Name another file with -o.")


def _header(batch: Predictions, classes: list[Any] | None) -> list[str]:
    """An example with several predictions has columns for each, named by its position."""
    places = ["".join(f"_{i}" for i in index) for index in np.ndindex(batch.values.shape[1:])]
    names = ["file"] if batch.files else []
    names += [f"prediction{place}" for place in places]
    if batch.probabilities is None:
        return names
    endings = [f"_{label}" for label in classes] if classes else [""]
    return names + [f"probability{place}{ending}" for place in places for ending in endings]


def _of_example(batch: Predictions, number: int) -> Predictions:
    """One example of ragged predictions, with its tokens in the place of examples."""
    chances = None if batch.probabilities is None else batch.probabilities[number]
    return batch._replace(values=batch.values[number], probabilities=chances)


def _token_rows(batch: Predictions, first: int) -> Iterator[list[str]]:
    for number in range(len(batch.values)):
        for position, row in enumerate(_rows(_of_example(batch, number))):
            yield [str(first + number), str(position), *row]


def _rows(batch: Predictions) -> Iterator[list[str]]:
    count = len(batch.values)
    values = batch.values.reshape(count, -1).astype(str).tolist()
    chances = np.empty((count, 0)) if batch.probabilities is None else batch.probabilities
    for row, figures in enumerate(chances.reshape(count, -1).astype(str).tolist()):
        names = [batch.files[row]] if batch.files else []
        yield [*map(as_text, names + values[row]), *figures]
