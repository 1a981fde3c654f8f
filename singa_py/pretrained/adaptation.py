"""How a checkpoint is fitted to a job's data: which layers are new, and how a kept head changes."""

import reprlib
from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from singa_py.data.encoding import Quantity
from singa_py.graph.op import Shape
from singa_py.halves import widened
from singa_py.pretrained.families.family import Family
from singa_py.pretrained.settings import Task
from singa_py.pretrained.tuning import is_adapter, layer_of
from singa_py.pretrained.weights import StoredWeights

UNNAMED_OUTPUT = "LABEL_0"


class Adaptation(Struct, frozen=True, kw_only=True):
    """All that was decided by looking at the weights. A run's model.json holds it."""

    name: str
    """The folder, or the hub name with its commit."""
    digests: dict[str, str]
    """The SHA-256 of each file."""
    labels: list[str]
    """The names of the head's outputs. Only `classify` and `regress` have any."""
    quantity: Quantity | None
    kept_rows: list[int] | None
    """If the checkpoint's head is kept: its row for each of `labels`."""
    fresh: list[str]
    """The layers that are drawn."""
    spare: dict[str, Shape]
    """The tensors that the task does not read, and that are kept for an export."""
    is_tied: bool


def adapted(
    family: Family,
    stored: StoredWeights,
    task: Task,
    labels: list[str],
    quantity: Quantity | None,
    name: str,
    digests: dict[str, str],
) -> Adaptation:
    def lacks(layer: str) -> bool:
        return not any(layer_of(tensor) == layer for tensor in stored.tensors)

    kept_rows, fresh = None, []
    if labels:
        if not any(map(lacks, family.head)):
            rows = len(stored.tensors.get(f"{family.head[-1]}.weight", ()))
            kept_rows = _kept_rows(family, task, labels, rows)
        # A kept head has learned from these layers, so then they must be there.
        fresh = [] if kept_rows else [*filter(lacks, family.optional), *family.head]
    # With a head, a text model reads its pooler or has none.
    spare = [] if labels and family.reads == "text" else family.spare
    names = [f"{family.prefix}.{own}" for own in spare]
    return Adaptation(
        name=name,
        digests=digests,
        labels=labels,
        quantity=quantity,
        kept_rows=kept_rows,
        fresh=fresh,
        spare={x: stored.tensors[x].shape for x in names if x in stored.tensors},
        is_tied=stored.is_tied,
    )


def _kept_rows(family: Family, task: Task, labels: list[str], rows: int) -> list[int] | None:
    """None unless the head has the data's labels. A single output need not have a name."""
    kinds = ("ForSequenceClassification", "ForImageClassification")
    if family.architectures and not family.architectures[0].endswith(kinds):
        return None  # a head for tokens has the same names
    theirs = [str((family.id2label or {}).get(row, f"LABEL_{row}")) for row in range(rows)]
    if task == "regress" and theirs == [UNNAMED_OUTPUT] and len(labels) == 1:
        return [0]
    row_of = {label: row for row, label in enumerate(theirs)}
    return [row_of[label] for label in labels] if sorted(theirs) == sorted(labels) else None


def describe_head(family: Family, adaptation: Adaptation) -> list[str]:
    if adaptation.kept_rows:
        return ["Its head is kept, as its labels are the data's."]
    if not adaptation.fresh:
        return []
    theirs = [str(label) for label in (family.id2label or {}).values()]
    reason = f", as its own labels are {reprlib.repr(theirs)}" if len(theirs) > 1 else ""
    return [f"It gets a new head ({', '.join(adaptation.fresh)}){reason}."]


def loaded_tensors(
    family: Family, stored: StoredWeights, adaptation: Adaptation, shapes: Mapping[str, Shape]
) -> dict[str, np.ndarray]:
    """The first values of those of a model's tensors that are not drawn."""
    tensors = {
        name: stored.take(name, shape)
        for name, shape in shapes.items()
        if layer_of(name) not in adaptation.fresh and not is_adapter(name)
    }
    quantity = adaptation.quantity or Quantity(0.0, 1.0)
    for name in tensors:
        if adaptation.kept_rows and layer_of(name) == family.head[-1]:
            # The checkpoint gives the user's units, and the model learns standardised ones.
            values = widened(tensors[name])[adaptation.kept_rows].astype(np.float64)
            shift = quantity.shift if name.endswith("bias") else 0.0
            tensors[name] = ((values - shift) / quantity.scale).astype(np.float32)
    return tensors
