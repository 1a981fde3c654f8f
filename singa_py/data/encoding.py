"""What a loader fitted on the training rows. It is stored with the run, and reads new files."""

from collections.abc import Sequence

from msgspec import Struct

from singa_py.data.examples import Examples
from singa_py.data.files import DataFile

_SHOWN_CLASSES = 20


class Classes(Struct, tag="classes", frozen=True):
    """Class number i stands for `labels[i]`, as the user wrote it."""

    labels: list[str]

    def describe(self) -> str:
        shown = ", ".join(self.labels[:_SHOWN_CLASSES])
        more = ", ..." if len(self.labels) > _SHOWN_CLASSES else ""
        return f"{len(self.labels):,} classes: {shown}{more}"


class Quantity(Struct, tag="quantity", frozen=True):
    """The model learns (y - shift) / scale."""

    shift: float
    scale: float


class Encoding(Struct, tag_field="format", frozen=True, kw_only=True):
    """Each format has a subclass. Its tag and fields are stored in a run's model.json."""

    target: Classes | Quantity | None = None
    """With None, the targets are used as they are stored."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        """One example for each input row, in order. "y" may be absent unless it is needed."""
        raise NotImplementedError

    def describe(self) -> list[str]:
        """What was inferred, as lines to print."""
        return []
