"""A run's metrics as a TensorBoard event file."""

import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from singa_py.errors import JobError
from singa_py.report.runs import RunLog
from singa_py.run.files import METRICS
from singa_py.run.metrics import read_dates

# TensorBoard reads any file with "tfevents" in its name. A fixed name avoids duplicate steps.
_FILE = "events.out.tfevents.singa-py"


def _times(run: RunLog) -> list[float]:
    """When each line was logged. A line with no date is counted back from the next."""
    dates = read_dates(run.path)
    times, at = [], (run.path / METRICS).stat().st_mtime if run.lines else 0.0
    for line in reversed(run.lines):
        times.append(at := dates.get(line.step, at))
        at -= line.seconds.get("wall", 0)
    return times[::-1]


def write_events(run: RunLog, folder: Path) -> None:
    try:
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event
    except ImportError:
        raise JobError(
            "--tensorboard needs the package tensorboardX. Install singa-py with the extra "
            "`tensorboard`, or run: pip install tensorboardX"
        ) from None

    scalars: dict[int, dict[str, float]] = defaultdict(dict)
    for metric, splits in run.curves.items():
        for split, points in splits.items():
            for step, value in points:
                scalars[step][f"{metric}/{split}"] = value
    folder.mkdir(parents=True, exist_ok=True)
    # Absolute, since the writer takes a name that starts like "s3:" for an address.
    with closing(RecordWriter(str(folder.absolute() / _FILE))) as writer:
        times = _times(run)
        first = Event(file_version="brain.Event:2", wall_time=min(times, default=time.time()))
        writer.write(first.SerializeToString())
        for line, logged_at in zip(run.lines, times, strict=True):
            event = Event(step=line.step, wall_time=logged_at)
            seconds = {f"seconds/{name}": x for name, x in line.seconds.items()}
            for tag, value in (scalars[line.step] | seconds).items():
                event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
