"""Small trained runs for the tests of their use."""

import sys

import numpy as np
import pytest

import singa_py
from singa_py.launch.cli.commands import main


def linear(units):
    return {"type": "linear", "units": units}


def train(out, data, model, steps=6, **settings):
    job = {
        "data": data,
        "model": model,
        "train": {"batch": 16, "steps": steps, **settings},
        "updater": {"type": "adam", "lr": 0.05},
    }
    return singa_py.train(job, out, threads=1)


def saved(folder, **arrays):
    """Arrays as files, by name."""
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return {name: str(folder / f"{name}.npy") for name in arrays}


def command(capfd, *arguments):
    """The exit status, output and errors of the command, run in this process."""
    capfd.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setattr(sys, "argv", ["singa-py", *map(str, arguments)])
        main()
    return ending.value.code, *capfd.readouterr()
