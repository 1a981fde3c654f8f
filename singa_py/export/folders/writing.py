"""Writes a folder for another library, whole or not at all."""

import json
import tempfile
from pathlib import Path

from singa_py.errors import JobError
from singa_py.export.folders.formats import FOLDER_FORMATS, Contents
from singa_py.export.folders.tuned import Tuned
from singa_py.run import durable, tensors
from singa_py.use.trained import Trained


def write_folder(trained: Trained, out: Path, library: str) -> str:
    """Returns what to tell the user."""
    if trained.pretrained is None:
        raise JobError(
            f"The run in {trained.folder} did not start from model.pretrained, so {library} has "
            "no class for it. Use --format onnx, or its model.safetensors."
        )
    target = out.resolve()
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise JobError(f"{out} exists, and is not an empty folder. Delete it, or name another.")
        contents = FOLDER_FORMATS[library](Tuned(trained))
        durable.make_directory(target.parent)
        with tempfile.TemporaryDirectory(prefix=".singa-py-", dir=target.parent) as scratch:
            _write(contents, partial := Path(scratch, target.name))
            partial.replace(target)
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}. Name another folder.") from None
    usage = ["  " + line.replace("FOLDER)", f"{str(out)!r})") for line in contents.usage]
    return "\n".join([f"wrote {len(contents.files) + 1} files to {out}. To load them:", *usage])


def _write(contents: Contents, folder: Path) -> None:
    for name, content in contents.files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=2) + "\n"
        durable.make_directory((folder / name).parent)
        durable.replace(folder / name, text.encode())
    weights = tensors.encode(contents.tensors, {"format": "pt"})
    durable.replace(folder / contents.weights_file, weights)
