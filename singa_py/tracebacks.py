"""The traceback of an exception in the user's code, as text and without singa-py's frames."""

import linecache
import os
import sys
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

_MOST_CAUSES = 5
_HEADING = "\nTraceback (most recent call last):\n"
_HIDDEN = ("singa_py.", "importlib.", "torch.nn.modules.module")


class Place(NamedTuple):
    file: str
    line: int
    text: str


Moved = Mapping[tuple[str, int], Place]
"""Where the user wrote each line of a file that singa-py generated."""


def file_name(file: str) -> str:
    """IPython names a cell after a temporary file, and shows it as "Cell In[3]"."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return " ".join(cell) if (cell := shell and shell.compile.format_code_name(file)) else file


def describe(error: Exception, path: Path, own: Collection[Path], moved: Moved) -> str:
    """One line with the last place in the files `own`, or else `path`, and then the traceback."""
    places = [(x.filename, x.lineno) for is_own, x in _frames(error, own, moved) if is_own]
    if isinstance(error, SyntaxError) and error.lineno and Path(error.filename or "") in own:
        places.append((str(error.filename), error.lineno))
    place = "{}, line {}".format(*places[-1]) if places else path
    return f"{place}: {_last_line(error)}{users_traceback(error, own, moved)}"


def users_traceback(
    error: BaseException, own: Collection[Path] | None = None, moved: Moved | None = None
) -> str:
    """Lines to add to a message, or "" if the exception passed through no code of the user's.

    Without `own`, that is all code outside the standard library and the installed packages.
    """
    parts: list[str] = []
    raised: BaseException | None = error
    while raised and len(parts) < _MOST_CAUSES and (passed := _frames(raised, own, moved or {})):
        stack = "".join(traceback.format_list([frame for _, frame in passed]))
        parts.insert(0, f"{_HEADING}{stack}{_last_line(raised)}")
        raised = raised.__cause__ or (None if raised.__suppress_context__ else raised.__context__)
    return "\nThat led to:".join(parts)


def in_one_line(message: str) -> str:
    """A message for a list. Of a traceback, only the exception is kept."""
    text, _, stack = message.partition(_HEADING)
    if (last := stack.rstrip().rpartition("\n")[2]) not in text:
        text = f"{text} ({last})"
    return " ".join(line.strip() for line in text.splitlines())


def _frames(
    error: BaseException, own: Collection[Path] | None, moved: Moved
) -> list[tuple[bool, traceback.FrameSummary]]:
    """Those from the user's first on, and whether each is the user's or a library's."""
    found: list[tuple[bool, traceback.FrameSummary]] = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        is_hidden = str(frame.f_globals.get("__name__")).startswith(_HIDDEN)
        if own is None:
            is_own = not is_hidden and not _is_installed(file)
        else:
            is_own = Path(file) in own or file == "<inline>"
        if is_own or (found and not is_hidden):
            usual = Place(file_name(file), line, linecache.getline(file, line))
            file, line, text = moved.get((file, line), usual)
            found.append((is_own, traceback.FrameSummary(file, line, name, line=text)))
    return found


def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith((os.path.dirname(os.__file__), "<frozen"))


def _last_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
