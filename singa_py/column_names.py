"""The names of the columns that readers make, and that layers and losses read by default.

Job files, models in Python and run folders spell these names out, so they cannot change.
"""

from typing import Final

INPUT: Final = "x"
TARGET: Final = "y"
MASK: Final = "mask"
TYPES: Final = "types"
"""For a pretrained model: which text of a pair each token of x belongs to."""
MATCH: Final = "match"
"""For a pretrained model that embeds: the tokens of the text that matches x."""
STANDARD_COLUMNS: Final = (INPUT, TARGET, MASK)
TARGET_NAMES: Final = (TARGET, "label", "labels", "target", "targets")
"""What people call the target among named arrays, in order of preference."""
DICT_JOB_PREFIX: Final = "singa-py-job-"
"""Begins the name of the temporary folder in which `singa_py.train` saves columns in memory."""
