"""LIBSVM files: on each line a label, and then index:value for each feature that is not zero."""

import codecs
import math
import re
import reprlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data import decoding
from singa_py.data.encoding import Classes, Encoding, Quantity
from singa_py.data.examples import Column, Examples
from singa_py.data.files import DataFile
from singa_py.data.loading import NARROWED, Request, Source, TargetUse, source_of
from singa_py.data.sample import LARGEST, Sample, common_features, in_range, needs_float64
from singa_py.data.sparse import SparseRows
from singa_py.errors import JobError
from singa_py.machine import granted_memory

_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_WHOLE = re.compile(r"[-+]?\d{1,30}", re.ASCII)
_ENTRY = re.compile(rf"\d{{1,9}}:{_NUMBER.pattern}", re.ASCII)
_GAP = r"(?:\s+|$)"
_LINE = re.compile(rf"([^\s:]+{_GAP})?(qid:\d+{_GAP})?((?:{_ENTRY.pattern}{_GAP})*+)")
_SNIFFED_LINE = re.compile(rb"^[ \t]*[-+.\w]+([ \t]+(qid|\d+):[-+.\deE]+)+[ \t]*(#.*)?\r?$")
_BLOCK = 1 << 20


@dataclass(frozen=True, eq=False)
class Lines:
    """Parsed lines, with the label, file and line number of each."""

    x: SparseRows
    """With the indices as they are written, and float64 values."""
    labels: list[str]
    """Empty for a line that has none."""
    files: list[DataFile]
    numbers: np.ndarray
    notes: list[str]

    def take(self, rows: np.ndarray) -> "Lines":
        labels, files = [self.labels[i] for i in rows], [self.files[i] for i in rows]
        return Lines(self.x[rows], labels, files, self.numbers[rows], self.notes)

    def error(self, row: int, problem: str) -> JobError:
        return self.files[row].error(f"line {self.numbers[row]}: {problem}")


class LibsvmEncoding(Encoding, tag="libsvm", frozen=True, kw_only=True):
    first_index: int
    features: int

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        return self.encode(read_lines(files), need_targets)

    def encode(self, lines: Lines, need_targets: bool) -> Examples:
        is_dense, notes = INPUT in self.float64, list(lines.notes)
        with np.errstate(over="ignore"):
            x = lines.x if is_dense else lines.x.with_values(lines.x.values.astype(np.float32))
        if (wrong := ~in_range(x.values)).any():
            raise lines.error(
                x.row_of_each_entry()[wrong][0],
                f"the value of index {x.features[wrong][0]} is not a finite float32. Replace it.",
            )
        features = x.features - self.first_index
        known, present = (features >= 0) & (features < self.features), x.values != 0
        if (unknown := present & ~known).any():
            row = x.row_of_each_entry()[unknown][0]
            notes.append(
                f"{np.count_nonzero(unknown):,} value(s) have an index outside training's "
                f"{self._indices}, and are not used. The first is on line {lines.numbers[row]} "
                f"of {lines.files[row].path}."
            )
        kept = np.flatnonzero(known & present)
        sparse = SparseRows(
            kept.searchsorted(x.starts), features[kept], x.values[kept], self.features
        )
        if is_dense and (needed := 8 * math.prod(sparse.shape)) > granted_memory() // 2:
            raise lines.files[0].error(
                "float32 would lose the differences between a feature's values unless it is "
                f"centred, and dense rows need {needed:,} bytes. Subtract its mean in the file."
            )
        columns: dict[str, Column] = {INPUT: sparse.dense() if is_dense else sparse}
        if need_targets:
            columns[TARGET] = self._targets(lines)
        files = dict.fromkeys(columns, lines.files[0])
        return Examples(columns, files, lines.numbers, "line", notes=notes)

    def describe(self) -> list[str]:
        return [
            f"{self.features:,} sparse features, with the indices {self._indices}.",
            self.target.describe()
            if isinstance(self.target, Classes)
            else "The label is a quantity.",
        ]

    def input_name(self, position: int) -> str:
        return f"index {self.first_index + position}"

    @property
    def _indices(self) -> str:
        return f"{self.first_index} to {self.first_index + self.features - 1}"

    def _targets(self, lines: Lines) -> np.ndarray:
        if isinstance(self.target, Classes):
            numbers = {_label_key(label): i for i, label in enumerate(self.target.labels)}
            found = {label: numbers.get(_label_key(label), -1) for label in _spellings(lines)}
            y = np.array([found[label] for label in lines.labels], np.int64)
            if y[row := int(y.argmin())] < 0:
                raise lines.error(
                    row,
                    f"the label {reprlib.repr(lines.labels[row])} is one that training never saw. "
                    'Correct it, or, if the labels are quantities, set model.loss = "mse".',
                )
            return y
        largest = LARGEST["float64" if TARGET in self.float64 else "float32"]
        target = self.target if isinstance(self.target, Quantity) else Quantity(0.0, 1.0)
        return target.standardised(_quantities(lines, largest))


def sniff(head: bytes) -> bool:
    """The first line that is more than a comment or a lone label decides."""
    lines = head.removeprefix(codecs.BOM_UTF8).splitlines()
    first = next((line for line in lines if len(line.partition(b"#")[0].split()) > 1), b"")
    if head.endswith(first) and len(first.split()) > 2:  # the head may end within an entry
        first = first.rsplit(maxsplit=1)[0]
    return bool(_SNIFFED_LINE.match(first))


def load(request: Request) -> Source:
    lines = {split: read_lines(own) for split, own in request.files.items()}
    if request.shares:
        whole = lines["train"]
        labels = list(map(_label_key, whole.labels)) if request.stratify else None
        for split, rows in request.split_rows(len(whole.x), labels).items():
            lines[split] = whole.take(rows)
    train = lines["train"]
    target = request.kept(_fit_target(train, request.target_use))
    if not len(indices := train.x.features):
        raise train.error(0, "no line has any index:value. Correct the file, or data.format.")
    first = min(1, int(indices.min()))  # indices count from 1, unless the training rows have a 0
    features = int(indices.max()) + 1 - first
    # Only centring keeps the differences that float32 would lose, and it fills in the zeros.
    sample = Sample(common := common_features(train.x)[1])
    float64 = [INPUT] if (sample.needs_float64() & (2 * sample.present > len(common))).any() else []
    if isinstance(target, Quantity) and needs_float64(_quantities(train)):
        float64.append(TARGET)
    wide, narrows = tuple(sorted({*float64, *request.earlier_float64})), "float32" in request.legacy
    encoding = LibsvmEncoding(
        target=target,
        float64=() if narrows else wide,
        first_index=first,
        features=features,
    )
    splits = {split: encoding.encode(own, need_targets=True) for split, own in lines.items()}
    return source_of(splits, encoding)._replace(remarks=(NARROWED,) if narrows and wide else ())


def _fit_target(lines: Lines, use: TargetUse) -> Classes | Quantity | None:
    if use in ("unused", "unknown"):
        return None
    if use == "quantity":
        return Quantity.fit(_quantities(lines))
    # Each class keeps the first spelling of its label.
    labels = {_label_key(label): label for label in reversed(_spellings(lines))}
    return Classes([labels[key] for key in sorted(labels)])


def _label_key(label: str) -> tuple[float, str]:
    """Equal for +1, 1 and 1.0. Numbers sort by value, and before words."""
    if _WHOLE.fullmatch(label):  # as floats, long ones would be equal
        return int(label), ""
    return (float(label), "") if _NUMBER.fullmatch(label) else (math.inf, label)


def _spellings(lines: Lines) -> list[str]:
    """The labels as they are written, in order of first appearance."""
    spellings = list(dict.fromkeys(lines.labels))
    for label in spellings:
        if not label or "," in label or not label.isprintable() or "\ufffd" in label:
            problem = f"starts with {reprlib.repr(label)}" if label else "has no label"
            cure = "Begin each line with one label, in UTF-8, as in: +1 3:0.5 17:1"
            raise lines.error(lines.labels.index(label), f"it {problem}. {cure}")
    return spellings


def _quantities(lines: Lines, largest: float = LARGEST["float64"]) -> np.ndarray:
    for label in _spellings(lines):
        if abs(_label_key(label)[0]) > largest:
            raise lines.error(
                lines.labels.index(label),
                f"the label {reprlib.repr(label)} is not a finite float32. Correct it, or, if the "
                'labels are classes, set model.loss = "cross_entropy".',
            )
    return np.array(list(map(float, lines.labels)))


def read_lines(files: Sequence[DataFile]) -> Lines:
    starts, indices, values, numbers = array("q", [0]), array("q"), array("d"), array("q")
    labels, origins, queries = list[str](), list[DataFile](), 0
    for file in files:
        with file.open() as stream:
            text = decoding.open_text(stream, encoding="utf-8-sig", errors="replace")
            blocks = iter(partial(decoding.read_lines, text, _BLOCK), [])
            for number, line in enumerate(chain.from_iterable(blocks), 1):
                if not (content := line.partition("#")[0].strip()):
                    file.check_empty_lines(number, len(labels) - len(origins))
                    continue
                if not (parts := _LINE.fullmatch(content)):
                    raise file.error(f"line {number}: {_syntax_problem(content)}")
                entries = parts[3].replace(":", " ").split()
                indices.extend(map(int, entries[::2]))
                values.extend(map(float, entries[1::2]))
                starts.append(len(indices))
                labels.append((parts[1] or "").strip())
                numbers.append(number)
                queries += bool(parts[2])
        if len(labels) == len(origins):
            raise file.error("the file holds no examples. Export it again.")
        origins += [file] * (len(labels) - len(origins))
    features = np.asarray(indices)
    width = int(features.max(initial=0)) + 1
    x = SparseRows(np.asarray(starts), features, np.asarray(values), width)
    notes = [f"The qid of {queries:,} line(s) is not used."] if queries else []
    lines = Lines(x, labels, origins, np.asarray(numbers), notes)
    _sort_and_check(lines)
    return lines


def _syntax_problem(content: str) -> str:
    words = content.split()
    if ":" not in words[0]:
        del words[0]  # the label
    words = [word for word in words if not re.fullmatch(r"qid:\d+", word)]
    wrong = next((word for word in words if not _ENTRY.fullmatch(word)), content)
    return (
        f"{reprlib.repr(wrong)} is not index:value, with a whole index from 0 to 999,999,999 and "
        "a number. Write each line as in: +1 3:0.5 17:1"
    )


def _sort_and_check(lines: Lines) -> None:
    x = lines.x
    rows = x.row_of_each_entry()
    same_row = rows[1:] == rows[:-1]
    if (same_row & (x.features[1:] < x.features[:-1])).any():
        order = np.lexsort((x.features, rows))
        x.features[:], x.values[:] = x.features[order], x.values[order]
    if (wrong := same_row & (x.features[1:] == x.features[:-1])).any():
        problem = f"the index {x.features[1:][wrong][0]} is given twice. Keep one."
        raise lines.error(rows[1:][wrong][0], problem)
