"""`singa-py report`: one page of HTML that needs no other file, no network and no script."""

import functools
import html
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from singa_py.errors import JobError
from singa_py.report import tables
from singa_py.report.analysis import Analysis, analyse
from singa_py.report.charts import curve_charts, splits_drawn
from singa_py.report.events import write_events
from singa_py.report.runs import RunLog, read_runs
from singa_py.report.tables import step_ranges
from singa_py.step.stopwatch import PHASES

_HEADING = b"<!DOCTYPE html>\n<!-- singa-py report -->\n"


class SweepSummary(NamedTuple):
    """What heads the report of a sweep. That report loads no model, so it has no predictions."""

    name: str
    rows: list[list[str]]
    """The headings come first."""
    remarks: list[str]


def write_report(
    paths: Sequence[Path],
    out: Path,
    tensorboard: Path | None = None,
    sweep: SweepSummary | None = None,
) -> str:
    """Write the page, and the event files if asked. Returns what to tell the user."""
    runs = read_runs(paths)
    messages = [f"{run.path}: {note}" for run in runs for note in run.notes]
    try:
        _refuse_other_files(out)
        if tensorboard is not None:
            for run in runs:
                write_events(run, tensorboard / run.name)
            messages.append(f"wrote TensorBoard events in {tensorboard}")
        out.parent.mkdir(parents=True, exist_ok=True)
        # A path need not be valid Unicode.
        out.write_bytes(_HEADING + _render(runs, sweep).encode(errors="replace"))
    except OSError as error:
        raise JobError(
            f"Cannot write {error.filename or out}: {error.strerror}. Name another place."
        ) from error
    return "\n".join([*messages, f"wrote {out}"])


def framed_report(run: Path) -> str:
    """For a notebook's cell. The frame keeps the page's styles and the notebook's apart."""
    page = html.escape(_render(read_runs([run]))).encode(errors="replace").decode()
    style = "width: 100%; height: 48em; border: 0; resize: vertical"
    return f'<iframe sandbox title="singa-py report" style="{style}" srcdoc="{page}"></iframe>'


def _refuse_other_files(out: Path) -> None:
    if out.is_file():
        with out.open("rb") as file:
            if file.read(len(_HEADING)) not in (_HEADING, b""):
                raise JobError(f"{out} exists and is not a report. Name another file with -o.")


@functools.cache
def page_template() -> jinja2.Template:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("singa_py.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": tables.duration, "grouped": "{:,}".format}
    templates.filters["figure"] = tables.figure
    templates.globals["OF_GUESSING"] = tables.OF_GUESSING
    for name in templates.list_templates():  # the page would load its parts only in use
        templates.get_template(name)
    return templates.get_template("page.html")


def _render(runs: Sequence[RunLog], sweep: SweepSummary | None = None) -> str:
    analyses = [Analysis("", "") if sweep else analyse(run, i) for i, run in enumerate(runs)]
    differing, agreeing = tables.job_keys(runs)
    return page_template().render(
        runs=runs,
        sweep=sweep,
        results=tables.results(runs, analyses),
        verdicts=list(map(tables.verdicts, runs, analyses)),
        differing=differing,
        agreeing=agreeing,
        charts=curve_charts(runs),
        splits=splits_drawn(runs),
        analyses=analyses,
        times=[step_ranges(run.lines) for run in runs],
        phases=PHASES,
    )
