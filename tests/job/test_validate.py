"""Messages come from the types alone: these Structs are unknown to the library."""

from typing import Annotated

import pytest
from msgspec import Meta, Struct

from singa_py.job.spec.validate import InvalidKey, convert

Share = Annotated[float, Meta(ge=0, lt=1, description="any extra metadata is ignored")]


class Window(Struct, forbid_unknown_fields=True):
    size: int | tuple[int, int] = 1
    share: Share = 0.0

    def __post_init__(self):
        if self.size == 13:
            raise ValueError("size is unlucky. Use 12.")


class House(Struct):
    windows: list[Window]


def test_values_take_their_declared_types():
    [window] = convert({"windows": [{"size": [2, 3], "share": 0}]}, House).windows
    assert (window.size, type(window.share)) == ((2, 3), float)


@pytest.mark.parametrize(
    ("window", "key", "problem"),
    [
        ({"size": 13}, "windows[1]", "size is unlucky. Use 12."),
        ({"size": 1.5}, "windows[1].size", "must be a whole number or a list, not 1.5."),
        ({"size": [1]}, "windows[1].size", "must have 2 item(s), not 1."),
        ({"size": [1, 2, 3]}, "windows[1].size", "must have 2 item(s), not 3."),
        ({"size": [1, {}]}, "windows[1].size[1]", "must be a whole number, not a table."),
        ({"share": 1}, "windows[1].share", "must be at least 0 and below 1, not 1."),
        ({"tint": 1}, "windows[1].tint", "unknown key. The keys here are size, share."),
    ],
)
def test_problem_and_key(window, key, problem):
    with pytest.raises(InvalidKey) as caught:
        convert({"windows": [{}, window]}, House)
    assert (caught.value.key, caught.value.problem) == (key, problem)
