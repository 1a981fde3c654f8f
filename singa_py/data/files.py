"""Opening a data file, and saying what is wrong with it."""

import glob
import gzip
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes
from zipfile import ZipExtFile

from singa_py.data.decoding import LongLineError
from singa_py.errors import JobError

_GZIP_MAGIC = b"\x1f\x8b"
_PART = re.compile(r"part-[\w-]+|.*\.(parquet|pq|csv|tsv|jsonl?|txt|libsvm)(\.gz)?", re.IGNORECASE)
_BESIDE_PARTS = (".", "_", "README")  # such as Spark's checksums and _SUCCESS
_URI = "file:"
_MOST_EMPTY_LINES = 2_000_000  # a spreadsheet may end in all its 1,048,576 rows
_EMPTY_LINES_AN_EXAMPLE = 10


@dataclass(frozen=True)
class DataFile:
    """A file, and the place in the job that names it (such as "job.toml: data.train.x")."""

    path: Path
    named_by: str
    partition: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    """For a part of a table: the columns and values that its folders give, as in year=2024."""
    sheet: str | int | None = field(default=None, kw_only=True)
    """For a workbook: the sheet of this file's split, if the job gives each split its own."""

    @property
    def ending(self) -> str:
        """In lower case, and without ".gz"."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def error(self, problem: str) -> JobError:
        return JobError(f"{self.named_by}: {self.path}: {problem}")

    def check_empty_lines(self, lines: int, examples: int) -> None:
        """Given the counts so far. A small gzip file could keep a reader skipping for hours."""
        if lines - examples > _MOST_EMPTY_LINES + _EMPTY_LINES_AN_EXAMPLE * examples:
            raise self.error(
                f"has more empty lines than the limit of {_MOST_EMPTY_LINES:,}, and "
                f"{_EMPTY_LINES_AN_EXAMPLE} for each example. Remove them."
            )

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader | gzip.GzipFile | ZipExtFile]:
        """The file's bytes, unzipped if need be. A failure to read them becomes a JobError."""
        try:
            # A pipe would block here, and could not be read again by each worker.
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise self.error("this is not a regular file. Give the path of a data file.")
            with self.path.open("rb") as stream:
                if stream.peek().startswith(_GZIP_MAGIC):
                    with gzip.GzipFile(fileobj=stream) as unzipped:
                        yield unzipped
                else:
                    yield stream
        except FileNotFoundError:
            raise self.error(
                "no such file. Correct the path, or data.root, where relative paths start."
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise self.error(
                f"the gzip data is truncated or damaged ({error}). Copy or download it again."
            ) from None
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}.") from None
        except LongLineError as error:
            raise self.error(
                f"a line is longer than the limit of {error.args[0]:,} characters. "
                "Check that this is the right file, and shorten or split the line."
            ) from None
        except MemoryError:
            raise self.error("does not fit in this machine's memory. Use fewer examples.") from None


IN_MEMORY = DataFile(Path("in memory"), "data")
"""Stands for a file in messages about data that a program handed over."""


def expand(patterns: Iterable[str], root: Path, named_by: str) -> list[DataFile]:
    """The files of each path or glob in turn; a glob's matches are sorted bytewise.

    A folder that holds only the parts of a table or a text stands for those parts.
    """
    files = []
    for pattern in map(system_path, patterns):
        literal = DataFile(root / pattern, named_by)
        # A file may have brackets in its name.
        if os.path.lexists(literal.path) or glob.escape(pattern) == pattern:
            files.append(literal)
        elif names := glob.glob(pattern, root_dir=root, recursive=True):
            files += [DataFile(root / name, named_by) for name in sorted(names, key=os.fsencode)]
        else:
            raise literal.error("no file matches this pattern. Correct it.")
    return [part for file in files for part in _parts(file) or [file]]


def _parts(folder: DataFile) -> list[DataFile]:
    parts = []
    for parent, folders, names in os.walk(folder.path):
        folders[:] = [name for name in folders if not name.startswith(_BESIDE_PARTS)]
        pairs = [name.partition("=") for name in Path(parent).relative_to(folder.path).parts]
        partition = tuple((unquote(key), unquote(value)) for key, equals, value in pairs if equals)
        for name in names:
            if name.startswith(_BESIDE_PARTS):
                continue
            if not _PART.fullmatch(name):
                return []
            path = Path(parent, name)
            if not path.is_file() or path.stat().st_size:  # Spark also writes empty parts
                parts.append(DataFile(path, folder.named_by, partition=partition))
    return sorted(parts, key=lambda part: os.fsencode(part.path))


def job_path(path: str) -> str:
    """A path as a job file can hold it. One whose bytes are not text becomes a file: URI."""
    try:
        path.encode()
    except UnicodeEncodeError:
        return _URI + quote(path.encode(errors="surrogateescape"), safe="/:*?[]{}")
    return path


def system_path(path: str) -> str:
    """The inverse of `job_path`, with ~ expanded."""
    if path.startswith(_URI) and "%" in path:
        path = os.fsdecode(unquote_to_bytes(path.removeprefix(_URI)))
    elif sys.getfilesystemencoding() == "ascii":  # the locale says nothing, and names are UTF-8
        path = os.fsdecode(path.encode(errors="surrogateescape"))
    return os.path.expanduser(path)
