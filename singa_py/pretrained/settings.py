"""The keys of a job that say how a pretrained model is trained."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Task = Literal["classify", "regress", "embed", "generate"]
Pattern = Annotated[str, Meta(min_length=1)]


class Lora(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A target layer gives its frozen result plus B A x * alpha / rank, and only A and B learn."""

    rank: Annotated[int, Meta(ge=1, le=4096)] = 8
    """The rows of A, and the columns of B."""
    alpha: Annotated[float, Meta(gt=0, le=1_000_000)] = 8.0
    """With `rank`, it scales the added term."""
    targets: Annotated[tuple[Pattern, ...], Meta(min_length=1)] | Pattern | None = None
    """The ends of the names of linear or convolutional layers, such as `["q_proj", "v_proj"]`. One
    string is a regular expression for the whole name, or `"all-linear"`. By default, the
    attention's queries and values."""
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """The dropout on the input of A."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
