"""Run folders as each format was first written, which every later release must open.

After raising `singa_py.run.files.FORMAT`, add that format's: python -m tests.run.sample_runs
"""

from pathlib import Path
from unittest.mock import patch

from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run
from singa_py.run import stored_job
from singa_py.run.files import FORMAT

SAMPLES = Path(__file__).with_name("samples")
JOB = SAMPLES / "job.toml"
FREEZE = ["model.layers[2].frozen=true"]
RUNS = {"finished": ([], None), "stopped": ([], 13), "frozen": (FREEZE, 6)}
"""The overrides of each, and the step at which it stops."""


def add_samples():
    folder = SAMPLES / f"format-{FORMAT}"
    folder.mkdir()  # fails rather than replace those that stand
    encode = stored_job.encode

    def with_relative_root(job):
        return encode(job | {"data": job["data"] | {"root": "../.."}})

    with (
        patch.object(stored_job, "encode", with_relative_root),
        patch("socket.gethostname", lambda: "sample"),
    ):
        for name, (overrides, stop_at) in RUNS.items():
            flags = ["cluster.threads=1", *overrides]
            run(RunSpec(str(JOB), flags, str(folder / name), stop_at), None)


if __name__ == "__main__":
    add_samples()
