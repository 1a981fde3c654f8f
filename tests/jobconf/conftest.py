import pytest


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """The paths of a job.conf start from the working folder."""
    monkeypatch.chdir(tmp_path)
