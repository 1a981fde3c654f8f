import pytest

from singa_py.errors import JobError
from singa_py.launch.mpi import find_mpirun
from singa_py.launch.specs import RunSpec
from singa_py.launch.train import run

TWO_TASKS = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
ONE_TASK = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"


def launched_with(variables, monkeypatch):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    return find_mpirun()


@pytest.mark.parametrize(
    ("variables", "found"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),
        (f"{ONE_TASK} PMI_RANK=0 PMI_SIZE=1 PMI_FD=9", None),
        (f"{ONE_TASK} PMIX_RANK=0", None),
        (f"{TWO_TASKS} SLURM_PTY_PORT=1", None),
        (TWO_TASKS, (1, 2, "none", True, ())),
        (f"{TWO_TASKS} PMIX_RANK=1", (1, 2, "PMIx", True, ())),
        (f"{TWO_TASKS} PMI_RANK=1 PMI_SIZE=2 PMI_FD=9", (1, 2, "PMI", True, (9,))),
        (f"{ONE_TASK} PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=3", (2, 3, "PMI", False, ())),
        ("PMIX_RANK=3", (3, 4, "PMIx", False, ())),
    ],
)
def test_only_one_of_several_tasks_is_a_rank(variables, found, monkeypatch):
    assert launched_with(variables, monkeypatch) == found


def test_several_tasks_without_mpi_are_refused_by_the_first(monkeypatch):
    second, spec = launched_with(TWO_TASKS, monkeypatch), RunSpec("job.toml", [], "run")
    assert run(spec, second) == 2
    with pytest.raises(JobError, match="2 tasks without MPI"):
        run(spec, second._replace(rank=0))
