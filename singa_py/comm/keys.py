"""A job's key: one secret, in a file that every process of the job can read."""

import os
import re
import secrets
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from singa_py.errors import JobError

_PREFIX = b"singa-py-key-"
_FORMAT = re.compile(_PREFIX + rb"([0-9a-f]{64})\s*")
_MOST_BYTES = 256


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)


def make_key(path: Path) -> None:
    """Write a new key that only this user can read. Never overwrites."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "wb") as file:
                file.write(_PREFIX + secrets.token_hex(32).encode() + b"\n")
        except OSError:
            path.unlink()
            raise
    except FileExistsError:
        raise JobError(
            f"{path} exists, and a running job may depend on it. Name another file, or remove it."
        ) from None
    except OSError as error:
        raise JobError(f"{path}: cannot write the key: {error.strerror}.") from None


def read_key(path: Path) -> Key:
    """Refuses a file that is open to all users. Sharing it with a group is its owner's choice."""
    cure = "Make one with `singa-py keygen`, and copy it to every host."
    try:
        with path.open("rb") as file:
            mode, found = os.fstat(file.fileno()).st_mode, _FORMAT.fullmatch(file.read(_MOST_BYTES))
    except OSError as error:
        # Someone who gives the key in place of its file must not find it in a log.
        shown = "--key takes a file's name" if _PREFIX in os.fsencode(path) else path
        raise JobError(f"{shown}: cannot read the key: {error.strerror}. {cure}") from None
    if not found:
        raise JobError(f"{path} is not a singa-py key. {cure}")
    if mode & 0o006:
        raise JobError(
            f"{path} is open to every user of this machine, who could then join the job. "
            f"Run `chmod 600 {shlex.quote(str(path))}`."
        )
    return Key(bytes.fromhex(found[1].decode()))
