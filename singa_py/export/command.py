"""`singa-py export`. Unlike the rest of the package, it can be imported without onnx."""

from collections.abc import Sequence
from pathlib import Path

from singa_py.errors import JobError, RunError
from singa_py.run import durable
from singa_py.use import Run


def export(folder: Path, out: Path, kind: str = "onnx", overrides: Sequence[str] = ()) -> str:
    """Write `out` atomically, and return what to tell the user. `kind` is the flag --format."""
    if kind == "onnx":
        return _write_onnx(folder, out, overrides)
    from singa_py.export.folders.writing import write_folder

    return write_folder(Run(folder, overrides)._trained, out, kind)


def _write_onnx(folder: Path, out: Path, overrides: Sequence[str]) -> str:
    """Returns a description of the model's inputs and outputs."""
    try:
        from singa_py.export.builder import NotExportable, signature
        from singa_py.export.model import onnx_model
    except ModuleNotFoundError as error:
        raise RunError(f"Export needs {error.name}. Run: pip install 'singa-py[onnx]'") from None
    if out.exists() and (out.suffix.lower() != ".onnx" or not out.is_file()):
        raise JobError(f"{out} exists, and is not a .onnx file to replace. Name another.")
    try:
        model = onnx_model(Run(folder, overrides))
    except NotExportable as error:
        raise JobError(f"The model in {folder} cannot be exported: {error}") from None
    content = model.SerializeToString()
    try:
        durable.replace(out.resolve(), content)
    except OSError as error:
        raise JobError(f"Cannot write {out}: {error.strerror}. Name another file.") from None
    ends = {"input ": model.graph.input, "output": model.graph.output}
    lines = [f"{end} {signature(x)}" for end, given in ends.items() for x in given]
    return "\n".join([*lines, f"wrote {len(content):,} bytes to {out}"])
