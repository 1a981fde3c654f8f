"""Behaviours that have been corrected, and that a job keeps by naming them in its key `legacy`.

A run that was stored before the corrections keeps them all. See docs/guides/upgrading.md.
"""

from typing import Literal, get_args

Legacy = Literal[
    "by_position",
    "unused_init_from",
    "float32",
    "tabs",
    "loose_dates",
    "first_use_freezes",
    "shared_imports",
    "metric_names",
]
BEFORE_FORMAT_3: tuple[Legacy, ...] = get_args(Legacy)


def remark(name: Legacy, effect: str) -> str:
    """What to tell a user whose job the old behaviour has made a difference to."""
    return f'legacy "{name}": {effect}. A new run without it has this corrected.'
