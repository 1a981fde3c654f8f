"""The lines of LIBSVM files: a label, and then index:value for each feature that is not zero."""

import io
import re
import reprlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from singa_py.data.files import DataFile
from singa_py.data.sparse import SparseRows
from singa_py.errors import JobError

NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)
_ENTRY = re.compile(rf"\d{{1,9}}:{NUMBER.pattern}", re.ASCII)
_GAP = r"(?:\s+|$)"
_LINE = re.compile(rf"([^\s:]+{_GAP})?(qid:\d+{_GAP})?((?:{_ENTRY.pattern}{_GAP})*+)")


@dataclass(frozen=True, eq=False)
class Lines:
    x: SparseRows
    """With the indices as they are written."""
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


def read_lines(files: Sequence[DataFile]) -> Lines:
    starts, indices, values, numbers = array("q", [0]), array("q"), array("f"), array("q")
    labels, origins, queries = list[str](), list[DataFile](), 0
    for file in files:
        with file.open() as stream:
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
            for number, line in enumerate(text, 1):
                if not (content := line.partition("#")[0].strip()):
                    continue
                if not (parts := _LINE.fullmatch(content)):
                    raise file.error(f"line {number}: {_fault(content)}")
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
    notes = [f"The qid of {queries:,} line(s) is not used."] * bool(queries)
    lines = Lines(x, labels, origins, np.asarray(numbers), notes)
    _sort_and_check(lines)
    return lines


def _fault(content: str) -> str:
    words = content.split()
    words = [word for word in words[":" not in words[0] :] if not re.fullmatch(r"qid:\d+", word)]
    wrong = next((word for word in words if not _ENTRY.fullmatch(word)), content)
    return (
        f"{reprlib.repr(wrong)} is not index:value, with a whole index from 0 to 999,999,999 and "
        "a number. Write each line as in: +1 3:0.5 17:1"
    )


def _sort_and_check(lines: Lines) -> None:
    x = lines.x
    rows = x.row_of_each_entry()
    if (wrong := ~np.isfinite(x.values)).any():
        problem = f"the value of index {x.features[wrong][0]} is not a finite float32. Replace it."
        raise lines.error(rows[wrong][0], problem)
    same_row = rows[1:] == rows[:-1]
    if (same_row & (x.features[1:] < x.features[:-1])).any():
        order = np.lexsort((x.features, rows))
        x.features[:], x.values[:] = x.features[order], x.values[order]
    if (wrong := same_row & (x.features[1:] == x.features[:-1])).any():
        problem = f"the index {x.features[1:][wrong][0]} is given twice. Keep one."
        raise lines.error(rows[1:][wrong][0], problem)
