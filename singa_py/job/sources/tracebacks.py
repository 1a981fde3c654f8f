"""The message for an exception in the user's code: a line with its place, and its traceback."""

import linecache
import traceback
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

_MOST_CAUSES = 5
_OURS = ("singa_py.", "importlib.")


class Place(NamedTuple):
    file: str
    line: int
    text: str


def places_file(code: Path) -> Path:
    """Beside the file of an inline function: where each line was written. No run keeps it."""
    return code.with_suffix(".json")


def describe(
    error: Exception, path: Path, own: Collection[Path], inline: Mapping[int, Place]
) -> str:
    """`own` are the user's files, and `inline` says where the lines of `path` came from."""

    def frames(raised: BaseException) -> list[tuple[bool, traceback.FrameSummary]]:
        """Those from the user's first on, but for ours, and whether each is the user's."""
        found: list[tuple[bool, traceback.FrameSummary]] = []
        for frame, line in traceback.walk_tb(raised.__traceback__):
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            is_own = Path(file) in own or file == "<inline>"
            is_ours = str(frame.f_globals.get("__name__")).startswith(_OURS)
            if is_own or (found and not is_ours):
                place = inline.get(line) if Path(file) == path else None
                file, line, text = place or (file, line, linecache.getline(file, line))
                found.append((is_own, traceback.FrameSummary(file, line, name, line=text)))
        return found

    passed = frames(error)
    places = [(frame.filename, frame.lineno) for is_own, frame in passed if is_own]
    if isinstance(error, SyntaxError) and error.lineno and Path(error.filename or "") in own:
        places.append((str(error.filename), error.lineno))
    place = "{}, line {}".format(*places[-1]) if places else path
    parts: list[str] = []
    raised: BaseException | None = error
    while raised is not None and passed and len(parts) < _MOST_CAUSES:
        stack = "".join(traceback.format_list([frame for _, frame in passed]))
        parts.insert(0, f"Traceback (most recent call last):\n{stack}{_last_line(raised)}")
        raised = raised.__cause__ or (None if raised.__suppress_context__ else raised.__context__)
        passed = frames(raised) if raised else []
    summary = f"{place}: {_last_line(error)}"
    return f"{summary}\n" + "\nThat led to:\n".join(parts) if parts else summary


def _last_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
