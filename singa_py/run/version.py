"""The version that the files of a run carry; docs/reference/run-folder.md describes the format."""

from pathlib import Path

from singa_py.errors import JobError

FORMAT = 2


def refuse_newer_format(path: Path, stated: object) -> None:
    """Raise if the version that a file states, as a number or as text, is above ours."""
    if str(stated).isdecimal() and float(str(stated)) > FORMAT:
        raise JobError(
            f"{path} has format {stated}, and this singa-py reads up to format {FORMAT}. "
            "Upgrade singa-py to use it."
        )
