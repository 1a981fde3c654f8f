import json

import pytest

from singa_py.kernels import NUMERICS
from tests.training.golden import NAMES, STORED, job_file, outcome
from tests.training.harness import train, train_on_other_cpus

GOLDEN = json.loads(STORED.read_text())


def test_the_stored_results_are_of_this_numerics_version():
    assert GOLDEN["numerics"] == NUMERICS, "run: python -m tests.training.golden"


@pytest.mark.parametrize("name", NAMES)
def test_the_bits_have_not_changed(name, tmp_path):
    run = train(job_file(name, tmp_path), tmp_path / "run")
    assert outcome(run) == GOLDEN[name], "a change of bits must raise singa_py.kernels.NUMERICS"
    assert run.result["numerics"] == NUMERICS


def test_other_cpus_give_the_stored_bits(tmp_path):
    for run in train_on_other_cpus(job_file("images", tmp_path), tmp_path):
        assert outcome(run) == GOLDEN["images"], run.out.name
