import json
import shutil

MARKUP = "<img src=a.png onerror=alert(1)>"
CLASSES = [MARKUP, "R&D {{ 7 * 7 }}", "plain"]  # in the order of their bytes
LAYER = "<i>hidden"


def job_for(outputs, loss):
    layers = [
        {"type": "flatten"},
        {"type": "linear", "units": 8, "name": LAYER},
        {"type": "relu"},
        {"type": "linear", "units": outputs},
    ]
    return {
        "model": {"layers": layers, "loss": loss},
        "train": {"steps": 60, "batch": 16, "log_every": 2},
        "updater": {"type": "sgd", "lr": 0.05},
    }


def read_lines(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def copy_run(run, to, lines=None):
    """With `lines`, its metrics are those."""
    shutil.copytree(run, to)
    if lines is not None:
        (to / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return to
