"""Messages come from the types alone: these Structs are unknown to the library."""

import datetime
import math
from typing import Annotated, Any

import pytest
from msgspec import Meta, Struct

from singa_py.job.spec.validate import InvalidKey, convert

Share = Annotated[float, Meta(ge=0, lt=1, description="any extra metadata is ignored")]


class Window(Struct, forbid_unknown_fields=True):
    size: int | tuple[int, int] = 1
    share: Share = 0.0
    panes: dict[str, Share] = {}

    def __post_init__(self):
        if self.size == 13:
            raise ValueError("size is unlucky. Use 12.")


class House(Struct):
    windows: list[Window]
    extras: dict[str, Any] = {}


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
        ({"share": math.nan}, "windows[1].share", "must be a finite number, not nan."),
        ({"panes": {"a": 0, "b": []}}, "windows[1].panes.b", "must be a number, not a list."),
        ({"tint": 1}, "windows[1].tint", "unknown key. The keys here are size, share, panes."),
    ],
)
def test_problem_and_key(window, key, problem):
    with pytest.raises(InvalidKey) as caught:
        convert({"windows": [{}, window]}, House)
    assert (caught.value.key, caught.value.problem) == (key, problem)


def test_a_free_form_table_takes_any_number_but_no_date():
    house = {"windows": [], "extras": {"limit": math.inf}}
    assert convert(house, House, free_form=["extras"]).extras == {"limit": math.inf}
    with pytest.raises(InvalidKey, match="finite"):
        convert(house, House)
    house["extras"]["built"] = datetime.date(2020, 1, 1)
    with pytest.raises(InvalidKey, match=r"extras\.built.*not a date or time"):
        convert(house, House, free_form=["extras"])
