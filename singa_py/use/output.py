"""What `singa-py eval` prints, and the CSV file that `singa-py predict` writes."""

import contextlib
import csv
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from singa_py.columns import aligned, by_target, figure
from singa_py.data.files import DataFile
from singa_py.errors import JobError
from singa_py.job.building.baselines import verdict
from singa_py.use import given
from singa_py.use.metrics import split_baseline
from singa_py.use.run import Predictions, Run

_Rows = list[list[str]]

_MOST_SHOWN_CLASSES = 30
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl", ".arff", ".tsv", ".gz")
# Some spreadsheets take the full-width signs too.
_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_HARMLESS = re.compile(r"[-+]|[-+]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?%?")


def format_metrics(metrics: dict[str, Any], as_json: bool) -> str:
    """The result of `Run.evaluate`, as `singa-py eval` prints it."""
    if as_json:
        return msgspec.json.encode(metrics).decode()
    scores, baseline = split_baseline(metrics)
    guessed = {name: f"guessing {figure(name, x)}" for name, x in baseline.items()}
    rows = [[name, figure(name, x), guessed.get(name, "")] for name, x in scores.items()]
    rows.append(["examples", f"{metrics['count']:,}", ""])
    lines = [*metrics["notes"], *aligned(rows, numeric=set())]
    if remark := verdict(metrics, baseline):
        lines.append(remark)
    if isinstance(by_class := metrics.get("by_class"), list):
        lines += ["", *_class_table(by_class)]
    for target, own in by_target(metrics).items():
        if isinstance(by_class := own.get("by_class"), list):
            lines += ["", *_class_table(by_class, target)]
    return "\n".join(lines)


def _class_table(by_class: list[dict[str, Any]], heading: str = "class") -> list[str]:
    """Of many classes, those with the lowest recall."""
    shown, rows = by_class, [[heading, "precision", "recall", "support"]]
    if len(by_class) > _MOST_SHOWN_CLASSES:
        present = (each for each in by_class if each["support"])
        shown = sorted(present, key=lambda each: each["recall"])[:_MOST_SHOWN_CLASSES]
    for each in shown:
        # A label must not be able to steer the terminal.
        label = name if (name := str(each["class"])).isprintable() else repr(name)
        shares = ["-" if each[key] is None else f"{each[key]:.4f}" for key in rows[0][1:3]]
        digits = 6 if each["support"] % 1 else 10  # weights are float32
        rows.append([label, *shares, f"{each['support']:,.{digits}g}"])
    more = [f"These have the lowest recall of {len(by_class):,} classes. --json lists all."]
    return [*aligned(rows, numeric={1, 2, 3}), *(more if shown is not by_class else [])]


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else cell


def write_predictions(
    run: Run, data: list[str], out: Path, keep: Sequence[str] = (), layer: str | None = None
) -> str:
    """Replace `out` atomically with the predictions for `data`. Returns what to tell the user.

    Each row begins with the cells that its example has in the columns `keep`. With `layer`, the
    rest of the row is that layer's values.
    """
    files = given.files_of(data) or []
    _refuse_overwriting(out, files, run._trained.folder)
    names, kept = list[str](), None
    if keep:
        from singa_py.use.written import kept_cells  # Arrow is slow to import

        names, kept = kept_cells(run._description.encoding, files, keep)
    paths = list(map(Path, data))  # strings might be taken for texts
    batches = (
        run._predict_in_batches(paths) if layer is None else run._layer_in_batches(paths, layer)
    )
    first, count = next(batches), 0
    if layer is None:
        is_ragged = run._description.output_like is not None
    else:
        is_ragged = first.values.dtype == object
    if layer is not None and out.suffix.lower() == ".npy":
        if is_ragged or keep:
            what = "--keep" if keep else "A value for each token of sequences with lengths"
            raise JobError(f"{what} does not fit in a .npy file. Name a CSV file with -o.")
        values = np.concatenate([first.values, *(batch.values for batch in batches)])
        with _replacing(out) as partial, partial.open("wb") as binary:
            np.save(binary, values)
        return "\n".join([*first.notes, f"wrote an array of shape {values.shape} to {out}"])
    header = _header(_of_example(first, 0) if is_ragged else first, run if layer is None else None)
    header = ["example", "position"] * is_ragged + header
    names, notes = _without_clashes(names, header)
    examples = _rows_by_example(itertools.chain([first], batches), is_ragged)
    with (
        _replacing(out) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow([*map(as_text, names), *header])
        for rows in _beside(kept, examples) if kept else examples:
            writer.writerows(rows)
            count += len(rows)
    if out.suffix.lower() in _OTHER_FORMATS:
        notes.append(f"predict writes only CSV, so give {out.name} the ending .csv to open it.")
    return "\n".join([*first.notes, *notes, f"wrote {count:,} row(s) to {out}"])


@contextlib.contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """A path to write, which takes the place of `out` only once it is whole."""
    target = out.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".singa-py-", dir=target.parent) as scratch:
            yield (partial := Path(scratch, target.name))
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(target)
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}. Name another with -o.") from None


def _without_clashes(kept: list[str], header: list[str]) -> tuple[list[str], list[str]]:
    """The kept columns' names, and remarks. The predictions' own names never change."""
    names, notes, taken = [], [], {*kept, *header}
    for name in kept:
        if (new := name) in header:
            while new in taken:
                new = f"input_{new}"
            taken.add(new)
            notes.append(f"The column {name!r} is written as {new!r}, as predict uses its name.")
        names.append(new)
    return names, notes


def _beside(kept: Iterator[Sequence[str]], examples: Iterator[_Rows]) -> Iterator[_Rows]:
    for cells, rows in itertools.zip_longest(kept, examples):
        if cells is None or rows is None:
            raise JobError(
                "--keep: the table's rows do not match the examples one for one. If the data "
                "changed meanwhile, run the command again."
            )
        yield [[*map(as_text, cells), *row] for row in rows]


def _refuse_overwriting(out: Path, inputs: list[DataFile], folder: Path) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise JobError(f"{out} is not a regular file. Name a CSV file with -o.")
    if any(
        out.samefile(file.path) or file.path.resolve() in out.resolve().parents for file in inputs
    ):
        raise JobError(f"{out} is among the data to predict. Name another file with -o.")
    if folder.resolve() in out.resolve().parents and out.suffix not in (".csv", ".npy"):
        raise JobError(f"{out} is part of the run. Name another file with -o.")


def _header(batch: Predictions, run: Run | None) -> list[str]:
    """An example with several predictions has columns for each, named by its position.

    Without `run`, the values are a layer's.
    """
    places = ["".join(f"_{i}" for i in index) for index in np.ndindex(batch.values.shape[1:])]
    names = ["file"] if batch.files else []
    if run is None:
        return names + [f"value{place}" for place in places]
    classes = run.classes
    if run.targets:
        names += [f"prediction_{target}" for target in run.targets]
        return names + [f"probability_{target}_{label}" for target, label in classes or ()]
    names += [f"prediction{place}" for place in places]
    if batch.probabilities is None:
        return names
    endings = [f"_{label}" for label in classes] if classes else [""]
    return names + [f"probability{place}{ending}" for place in places for ending in endings]


def _of_example(batch: Predictions, number: int) -> Predictions:
    """One example of ragged predictions, with its tokens in the place of examples."""
    chances = None if batch.probabilities is None else batch.probabilities[number]
    return batch._replace(values=batch.values[number], probabilities=chances)


def _rows_by_example(batches: Iterable[Predictions], is_ragged: bool) -> Iterator[_Rows]:
    """An example has one row, or with ragged predictions one for each token."""
    numbers = itertools.count()
    for batch in batches:
        if not is_ragged:
            yield from ([row] for row in _rows(batch))
            continue
        for at in range(len(batch.values)):
            number, tokens = str(next(numbers)), _rows(_of_example(batch, at))
            yield [[number, str(position), *row] for position, row in enumerate(tokens)]


def _rows(batch: Predictions) -> Iterator[list[str]]:
    count = len(batch.values)
    values = batch.values.reshape(count, -1).astype(str).tolist()
    chances = np.empty((count, 0)) if batch.probabilities is None else batch.probabilities
    for row, figures in enumerate(chances.reshape(count, -1).astype(str).tolist()):
        names = [batch.files[row]] if batch.files else []
        yield [*map(as_text, names + values[row]), *figures]
