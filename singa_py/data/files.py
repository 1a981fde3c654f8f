"""Opening a data file, and saying what is wrong with it."""

import glob
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipExtFile

from singa_py.errors import JobError

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class DataFile:
    """A file, and the place in the job that names it (such as "job.toml: data.train.x")."""

    path: Path
    named_by: str

    def error(self, problem: str) -> JobError:
        return JobError(f"{self.named_by}: {self.path}: {problem}")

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
        except MemoryError:
            raise self.error("does not fit in this machine's memory. Use fewer examples.") from None


IN_MEMORY = DataFile(Path("in memory"), "data")
"""Stands for a file in messages about data that a program handed over."""


def expand(patterns: Iterable[str], root: Path, named_by: str) -> list[DataFile]:
    """The files of each path or glob in turn; a glob's matches are sorted bytewise."""
    files = []
    for pattern in map(os.path.expanduser, patterns):
        literal = DataFile(root / pattern, named_by)
        # A file may have brackets in its name.
        if os.path.lexists(literal.path) or glob.escape(pattern) == pattern:
            files.append(literal)
        elif names := glob.glob(pattern, root_dir=root, recursive=True):
            files += [DataFile(root / name, named_by) for name in sorted(names, key=os.fsencode)]
        else:
            raise literal.error("no file matches this pattern. Correct it.")
    return files
