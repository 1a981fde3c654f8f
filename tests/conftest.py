import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings

from singa_py.kernels.runtime.threads import set_threads
from singa_py.launch.exits import restoring_stop_signals

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that parallel workers end together on short ones."""
    items.sort(key=lambda item: item.path.parent.name not in ("launch", "training"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Restores the signal handlers after each test and its fixtures.

    A command that runs in this process ends by ignoring stop signals. The processes that later
    tests start would inherit that, and could not be stopped.
    """
    with restoring_stop_signals():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    """Keeps prepared tables out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINGA_PY_DATA_CACHE", str(tmp_path_factory.mktemp("data-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_real_gpu():
    """So that the tests mean the same on every machine. A benchmark checks a real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def own_mpi():
    """The tests use the MPI of the extra, even on a machine that has another."""
    with pytest.MonkeyPatch.context() as patch:
        if (library := Path(sys.prefix, "lib/libmpi.so.12")).exists():
            patch.setenv("MPIEXEC", str(Path(sys.executable).with_name("mpiexec")))
            patch.setenv("MPI4PY_LIBMPI", str(library))
        yield


@pytest.fixture(autouse=True)
def threads_as_before():
    """No later test should inherit a run's threads, or a command's OMP_NUM_THREADS."""
    with mock.patch.dict(os.environ):
        yield
    set_threads(1)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference jobs and real data that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the reference jobs and data in ../shared")
    return folder
