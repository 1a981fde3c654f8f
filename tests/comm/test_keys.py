import stat
from pathlib import Path

import pytest

from singa_py.comm.keys import make_key, read_key
from singa_py.errors import JobError


@pytest.fixture
def path(tmp_path):
    make_key(tmp_path / "job.key")
    return tmp_path / "job.key"


def test_a_key_is_private_new_and_never_shown(path):
    make_key(path.with_name("other"))
    key = read_key(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text() == f"singa-py-key-{key.secret.hex()}\n"
    assert len(key.secret) == 32 and key != read_key(path.with_name("other"))
    assert repr(key) == "Key()"


def test_a_key_is_never_overwritten(path):
    before = path.read_bytes()
    with pytest.raises(JobError, match="exists"):
        make_key(path)
    assert path.read_bytes() == before
    with pytest.raises(JobError, match="cannot write the key: No such file"):
        make_key(path.parent / "absent" / "job.key")


def test_a_key_may_be_shared_with_a_group_but_not_with_everyone(path):
    path.chmod(0o640)
    assert read_key(path)
    path.chmod(0o644)
    with pytest.raises(JobError, match=r"open to every user.*chmod 600"):
        read_key(path)


def test_errors_give_the_cure_and_not_the_secret(path):
    text = path.read_text().strip()
    path.write_text(text[:-1])
    for wrong in (path, Path(text), path.parent, path.with_name("absent")):
        with pytest.raises(JobError, match="singa-py keygen") as caught:
            read_key(wrong)
        assert text[-20:-1] not in str(caught.value)
