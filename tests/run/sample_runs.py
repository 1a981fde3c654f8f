"""Run folders as each format was first written, which every later release must open.

After raising `singa_py.run.version.FORMAT`, add that format's: python -m tests.run.sample_runs
"""

import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import singa_py
from singa_py.run import RunFolder, stored_job
from singa_py.run.version import FORMAT

SAMPLES = Path(__file__).with_name("samples")
JOB = SAMPLES / "job.toml"


def add_samples():
    folder = SAMPLES / f"format-{FORMAT}"
    folder.mkdir()  # fails rather than replace those that stand
    encode, save = stored_job.encode, RunFolder.save

    def with_relative_root(job):
        return encode(job | {"data": job["data"] | {"root": "../.."}})

    def save_and_stop(self, checkpoint):
        save(self, checkpoint)
        if checkpoint.step == 12:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(stored_job, "encode", with_relative_root):
        singa_py.train(JOB, folder / "finished", threads=1)
        with patch.object(RunFolder, "save", save_and_stop), suppress(KeyboardInterrupt):
            singa_py.train(JOB, folder / "stopped", threads=1)


if __name__ == "__main__":
    add_samples()
