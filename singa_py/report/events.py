"""A run's metrics as a TensorBoard event file."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path

from singa_py.errors import JobError
from singa_py.report.runs import RunLog

# TensorBoard reads any file with "tfevents" in its name. A fixed name avoids duplicate steps.
_FILE = "events.out.tfevents.singa-py"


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
        writer.write(Event(file_version="brain.Event:2").SerializeToString())
        elapsed = 0.0
        for line in run.lines:
            elapsed += line.seconds.get("wall", 0)
            event = Event(step=line.step, wall_time=elapsed)
            seconds = {f"seconds/{phase}": value for phase, value in line.seconds.items()}
            for tag, value in (scalars[line.step] | seconds).items():
                event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
