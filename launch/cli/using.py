"""`singa-py eval` and `singa-py predict`: the text that they print."""

from pathlib import Path

import msgspec

from singa_py.launch.api import load
from singa_py.use.output import write_predictions


def evaluate(run: Path, data: list[str], top_k: int, as_json: bool, overrides: list[str]) -> str:
    found = load(run, overrides=overrides).evaluate(data or None, top_k=top_k)
    if as_json:
        return msgspec.json.encode(found).decode()
    figures = {name: f"{value:.4f}" for name, value in found.items() if isinstance(value, float)}
    figures["examples"] = f"{found['count']:,}"
    width = max(map(len, figures))
    return "\n".join([*found["notes"], *(f"{n:{width}}  {v}" for n, v in figures.items())])


def predict(run: Path, data: list[str], out: Path, overrides: list[str]) -> str:
    count, notes = write_predictions(load(run, overrides=overrides), data, out)
    return "\n".join([*notes, f"wrote {count:,} row(s) to {out}"])
