"""Installed from a wheel or a git URL, away from the checkout, the command trains."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree without the files that git ignores, so builds leave no trace."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip("needs a git checkout")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    copy = tmp_path / "source"
    for name in names.split("\0")[:-1]:
        if os.path.lexists(CHECKOUT / name):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy / name, follow_symlinks=False)
    return copy


def wheel_from_sdist(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    [wheel] = (source / "dist").glob("*.whl")
    return wheel


def git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "commit", "--no-gpg-sign", "--message=All", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("package", "flags"), [(wheel_from_sdist, []), (git_url, ["--workers=2"])])
def test_an_installed_copy_trains_the_example(package, flags, source, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    [site] = home.glob("lib/python*/site-packages")
    # Lends our packages, pip included, but not their .pth files, which lead to the checkout.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin/python"
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed"]
    run(python, "-m", "pip", "install", *options, package(source), cwd=tmp_path)
    shutil.rmtree(source)

    claimed = {path.name for path in site.iterdir() if path.suffix not in (".pth", ".dist-info")}
    assert claimed == {"singa_py"}
    where = run(
        python, "-c", "import singa_py.launch.cli.commands as m; print(m.__file__)", cwd=tmp_path
    )
    assert Path(where.strip()).resolve() == (site / "singa_py/launch/cli/commands.py").resolve()
    assert os.access(site / "singa_py/launch/mpirun.sh", os.X_OK)
    [metadata] = site.glob("*.dist-info")
    version = metadata.stem.partition("-")[2]
    assert run(home / "bin/singa-py", "--version", cwd=tmp_path) == f"singa-py {version}\n"

    run(home / "bin/singa-py", "train", *flags, cwd=tmp_path)
    result = json.loads((tmp_path / "runs/digits/result.json").read_text())
    assert result["test"]["accuracy"] > 0.9
