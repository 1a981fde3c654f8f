"""Why a module is refused, and where in the user's source."""

import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

import singa_py.pytorch
from singa_py.errors import JobError

_MOST_SHOWN = 20
_LIBRARIES = tuple(
    os.path.dirname(str(module.__file__)) + os.sep for module in (torch, singa_py.pytorch)
)
_STANDARD = os.path.dirname(os.__file__)


class Place(NamedTuple):
    """A line of source, or only a name if PyTorch's own classes make up the whole module."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        is_near = self.file.startswith(os.getcwd() + os.sep)
        file = os.path.relpath(self.file) if is_near else self.file
        return f"{file}:{self.line}" if self.line else file

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()


def is_users(file: str) -> bool:
    return not file.startswith((*_LIBRARIES, "<frozen")) and os.path.dirname(file) != _STANDARD


def current_place() -> Place | None:
    """The innermost line of the user's that is running inside the importer's call of the module."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") != f"{__package__}.tracing.calling":
        if is_users(frame.f_code.co_filename):
            return Place(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def place_of_error(error: BaseException) -> Place | None:
    frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users(x.filename)]
    return Place(frames[-1].filename, frames[-1].lineno or 0) if frames else None


def first_line(error: BaseException) -> str:
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line.rstrip('.')}"


def place_of_function(function: Any, otherwise: str) -> Place:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and is_users(code.co_filename):
        return Place(code.co_filename, code.co_firstlineno)
    return Place(otherwise)


def place_of_module(module: torch.nn.Module) -> Place:
    return place_of_function(module.forward, type(module).__name__)


class Problem(NamedTuple):
    place: Place
    what: str
    cure: str

    def __str__(self) -> str:
        code = f"\n      {self.place.code}" if self.place.code else ""
        return f"  {self.place}: {self.what}. {self.cure}.{code}"


class ImportRefused(JobError):
    def __init__(self, problems: Iterable[Problem], traceback: str = "") -> None:
        self.problems = sorted(set(problems))
        lines = [str(problem) for problem in self.problems[:_MOST_SHOWN]]
        if more := len(self.problems) - len(lines):
            lines.append(f"  ... and {more} more.")
        super().__init__("\n".join(["the module cannot be imported:", *lines]) + traceback)


class Unsupported(Exception):
    """A rule cannot translate its op. The translator adds the place."""

    def __init__(self, what: str, cure: str = "Write it with other ops") -> None:
        super().__init__(what)
        self.what, self.cure = what, cure


def inexact(largest: int) -> tuple[str, str]:
    what = f"its whole numbers may pass {largest:,}, beyond which they are not exact"
    return what, "Compute them in the data, as a column of their own"


class ShapeFromValues(Unsupported):
    def __init__(self) -> None:
        super().__init__(
            "the shape of this result depends on a tensor's values",
            "Keep the whole shape, and multiply by a mask or use torch.where",
        )


class MixesExamples(Unsupported):
    def __init__(self, how: str, cure: str = "Check its axes, and keep each example apart") -> None:
        super().__init__(f"this mixes up the examples of a batch: it {how}", cure)
