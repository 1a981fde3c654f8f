"""What a table holds, for whoever is about to write a job for it."""

from collections.abc import Sequence
from typing import NamedTuple

from singa_py.data import cache
from singa_py.data.encoding import Classes
from singa_py.data.files import DataFile
from singa_py.data.tables.encoding import TableEncoding
from singa_py.data.tables.fields import Spelling, Task
from singa_py.data.tables.fit import fit
from singa_py.data.tables.kinds import infer_kinds
from singa_py.data.tables.parse import parse


class Survey(NamedTuple):
    rows: int
    task: Task
    classes: list[str]
    """Empty for a quantity."""
    width: int
    """What the first layer reads: x, and the embeddings that are joined to it."""
    encoding: TableEncoding
    """Fitted on all the rows."""


def survey(
    files: Sequence[DataFile],
    target: str | int,
    task: Task | None = None,
    spelling: Spelling | None = None,
) -> Survey:
    """Read and check the whole table. With no `task`, take the one that the target looks like."""
    draft = infer_kinds(files, spelling or Spelling(), target, {}, task or "as it looks")
    with cache.scratch() as folder:
        parsed = parse(draft, files, folder / "parsed", has_targets=True)
        table = fit(draft, parsed, None, standardise=True)
    classes = table.target.labels if isinstance(table.target, Classes) else []
    width = table.width + sum(field.units or 0 for field in table.embedded)
    return Survey(parsed.count, "classes" if classes else "quantity", classes, width, table)
