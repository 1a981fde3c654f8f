"""What a run knows about its texts, and how it turns a table's rows into examples."""

import array
import functools
from collections.abc import Sequence
from dataclasses import replace as changed
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT, MATCH, TARGET
from singa_py.columns import printable
from singa_py.data import cache
from singa_py.data.encoding import Classes, Encoding, Quantity
from singa_py.data.examples import Column, Examples, Unit
from singa_py.data.files import DataFile
from singa_py.data.formats.tables.fields import Spelling
from singa_py.data.formats.tables.load import TableEncoding
from singa_py.data.formats.tokenized.chat import BadExample
from singa_py.data.formats.tokenized.tasks import Flaw, TextTask
from singa_py.data.formats.tokenized.tokenizer import CheckpointTokenizer, library
from singa_py.data.ragged import RaggedRows
from singa_py.data.shared import concatenated
from singa_py.hub import Repository

_FLAWS = "flaws"
_PROBLEMS = {
    Flaw.EMPTY: "an empty text",
    Flaw.NO_ANSWER: "no answer",
    Flaw.NO_ROOM: "a prompt that leaves no room for its answer in {limit:,} tokens",
}
_CURES = {
    Flaw.EMPTY: "Fill it in, or remove the row.",
    Flaw.NO_ANSWER: "Check data.target, or add a turn of the assistant.",
    Flaw.NO_ROOM: "Shorten it, or raise any model.max_tokens.",
}


class _Tokenized(NamedTuple):
    """All the rows of one file. A row that cannot be used has no ids."""

    arrays: dict[str, np.ndarray]
    unit: Unit
    notes: list[str]


class TokenEncoding(Encoding, tag="tokenized", frozen=True, kw_only=True, dict=True):
    """The tokenizer is not stored with it, so it must be given the checkpoint with `using`."""

    task: TextTask
    spelling: Spelling
    names: list[str]
    """The names of all training columns."""
    table: TableEncoding | None = None
    """Reads the classes or the quantities, where the task has any."""

    def using(self, repository: Repository) -> "TokenEncoding":
        vars(copy := replace(self))["repository"] = repository
        return copy

    def respelled(self, key: str, value: object) -> Self | None:
        if key not in Spelling.__struct_fields__:
            return None
        table = self.table and self.table.respelled(key, value)
        return replace(self, spelling=replace(self.spelling, **{key: value}), table=table)

    @property
    def max_tokens(self) -> int:
        return self.task.max_tokens

    @property
    def _repository(self) -> Repository:
        repository: Repository = vars(self)["repository"]
        return repository

    @functools.cached_property
    def tokenizer(self) -> CheckpointTokenizer:
        return CheckpointTokenizer(self._repository, self.task.name)

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        texts = self._joined(files, [self._tokenize(x, need_targets) for x in files], need_targets)
        if need_targets and self.table:
            texts = with_targets(texts, self.table.read(files, need_targets=True))
        return self.usable(texts, keeps_all=not need_targets)

    def cached(self, files: Sequence[DataFile]) -> Examples:
        """All the rows of the files, for training. Give the result to `usable`."""
        return self._joined(files, [*map(self._from_cache, files)], True)

    def _from_cache(self, file: DataFile) -> _Tokenized:
        def build(folder: Path) -> None:
            arrays, unit, notes = self._tokenize(file, with_answers=True)
            for name, values in arrays.items():
                np.save(folder / f"{name}.npy", values)
            (folder / "facts").write_text("\n".join([unit, *notes]), "utf-8")

        tokenizer = sorted(self._repository.digests.items()), library().__version__
        key = (
            "tokenized",
            self.task,
            self.spelling,
            self.names,
            tokenizer,
            file.partition,
            file.sheet,
        )
        with cache.prepared([file], key, build) as folder:
            arrays = {path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")}
            unit, *notes = (folder / "facts").read_text("utf-8").split("\n")
        return _Tokenized(arrays, "row" if unit == "row" else "line", notes)

    def _tokenize(self, file: DataFile, with_answers: bool) -> _Tokenized:
        # Importing Arrow takes time and memory, and texts that are in the cache do not need it.
        from singa_py.data.formats.tokenized import cells

        task, places, flaws = self.task, array.array("q"), array.array("B")
        ids = {name: array.array("i") for name in task.columns(with_answers)}
        counts = {name: array.array("q") for name in ids}
        with cells.open_texts(file, self.spelling, self.names) as sheet:
            wanted = task.cells(with_answers)
            if task.name == "embed" and not with_answers:  # either column has a vector
                wanted = (*(x for x in task.texts if cells.has_column(sheet, x)), *wanted)[:1]
            for place, texts in cells.rows_of(sheet, cells.find_texts(sheet, self.names, wanted)):
                try:
                    row, flaw = task.row(self.tokenizer, texts, with_answers)
                except BadExample as problem:
                    raise file.error(f"{sheet.unit} {place}: {problem}") from None
                places.append(place)
                flaws.append(flaw)
                for name in ids:
                    ids[name].extend(own := row.get(name, ()))
                    counts[name].append(len(own))
        if not places:
            raise file.error("has a header but no examples. Export the table again.")
        named = {"places": places, _FLAWS: flaws, **ids}
        named |= {f"{name}_counts": own for name, own in counts.items()}
        return _Tokenized({k: np.asarray(x) for k, x in named.items()}, sheet.unit, sheet.notes)

    def _joined(
        self, files: Sequence[DataFile], parts: Sequence[_Tokenized], with_answers: bool
    ) -> Examples:
        def whole(name: str) -> np.ndarray:
            arrays = [part.arrays[name] for part in parts]
            return concatenated([x for x in arrays if x.size] or arrays) if parts[1:] else arrays[0]

        columns: dict[str, Column] = {
            name: RaggedRows.of(whole(name), whole(f"{name}_counts"))
            for name in self.task.columns(with_answers)
        }
        columns[_FLAWS] = whole(_FLAWS)
        firsts = np.cumsum([0, *(len(part.arrays[_FLAWS]) for part in parts[:-1])]).tolist()
        return Examples(
            columns,
            dict.fromkeys([*columns, MATCH, TARGET], files[0]),
            whole("places"),
            parts[0].unit,
            notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
            starts=list(zip(firsts, files, strict=True)),
        )

    def usable(self, texts: Examples, keeps_all: bool = False) -> Examples:
        """Without the rows that have no ids, and with notes that count all flaws.

        With `keeps_all`, such a row is refused.
        """
        flaws, has_ids = texts.array(_FLAWS), texts.ragged(INPUT).counts > 0
        limit, notes = self.task.max_tokens, list(texts.notes)
        room = self.task.most_tokens if keeps_all else limit
        problems = {flaw: words.format(limit=room) for flaw, words in _PROBLEMS.items()}
        if not has_ids.any() or (keeps_all and not has_ids.all()):
            flaw = Flaw(flaws[at := int(has_ids.argmin())])
            others = "" if keeps_all else ", and no other row can be used either"
            raise texts.error_at(INPUT, at, f"it has {problems[flaw]}{others}. {_CURES[flaw]}")
        fate = "" if keeps_all else " and are left out"
        said = {flaw: f"have {problem}{fate}" for flaw, problem in problems.items()}
        for flaw, what in {**said, Flaw.CUT: f"are cut to {limit:,} tokens"}.items():
            if count := int(np.count_nonzero(flaws == flaw)):
                first = texts.place(int((flaws == flaw).argmax()), with_file=True)
                notes.append(f"{count:,} of {len(texts):,} row(s) {what}, the first on {first}.")
        columns = {name: column for name, column in texts.columns.items() if name != _FLAWS}
        texts = changed(texts, columns=columns, notes=notes)
        return texts if has_ids.all() else _rows(texts, np.flatnonzero(has_ids))

    def describe(self) -> list[str]:
        task, texts = self.task, " and ".join(map(repr, self.task.texts))
        kind = "Chats" if task.is_chat else "Pairs of texts" if task.texts[1:] else "Texts"
        lines = [f"{kind}: {texts}, of up to {task.max_tokens:,} tokens."]
        if isinstance(self.target, Classes):
            lines.append(f"Target: {self.target_name()}, {self.target.describe()}")
        elif isinstance(self.target, Quantity):
            spread = f"mean {self.target.shift:.4g}, deviation {self.target.scale:.4g}"
            lines.append(f"Target: {self.target_name()}, a quantity ({spread}).")
        elif task.answer:
            lines.append(f"Answers: {task.answer!r}. Only their tokens count in the loss.")
        elif task.is_chat:
            lines.append("Only the assistant's turns count in the loss.")
        elif task.name == "generate":
            lines.append("No data.target names a column of answers, so all of the text counts.")
        return list(map(printable, lines))

    def target_name(self, position: int = 0) -> str:
        return self.table.target_name(position) if self.table else super().target_name(position)


def _rows(texts: Examples, rows: np.ndarray) -> Examples:
    """As `take` of ascending rows, but the examples still know their files."""
    starts = [(int(rows.searchsorted(start)), file) for start, file in texts.starts]
    return changed(texts.take(rows), starts=starts)


def with_targets(texts: Examples, labelled: Examples) -> Examples:
    """The rows of `labelled`, which the table reader chose from the same files, with texts."""
    rows, stops = [], [*(start for start, _ in texts.starts[1:]), len(texts)]
    by_file = np.split(np.asarray(labelled.places), [start for start, _ in labelled.starts[1:]])
    for (start, _), stop, places in zip(texts.starts, stops, by_file, strict=True):
        rows.append(start + np.searchsorted(texts.places[start:stop], places))
    if len(labelled) < len(texts):
        texts = texts.take(np.concatenate(rows))
    if not np.array_equal(texts.places, labelled.places):
        raise labelled.files[TARGET].error(
            "its header is unclear, as the texts and the targets were found in different rows. "
            "Put the names of the columns on the first line, and set data.header = true."
        )
    y = labelled.y if labelled.y.dtype.kind == "i" else labelled.y.reshape(len(labelled), -1)
    columns = texts.columns | labelled.columns | {TARGET: y}
    return changed(labelled, columns=columns, files=texts.files | labelled.files)
