"""Finding a model's files, with the real client and a hub of the test's own on this machine."""

import hashlib
import json
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import singa_py
from singa_py.data.formats.tokenized.tokenizer import CheckpointTokenizer
from singa_py.errors import JobError
from singa_py.hub import Repository, digesting_weights, file_digest
from tests.pretrained import synthetic

constants = pytest.importorskip("huggingface_hub.constants")
FIRST, SECOND = "a" * 40, "b" * 40
REFUSALS = {"gated": (401, "GatedRepo"), "unknown": (401, "RepoNotFound"), "down": (503, None)}


class Handler(BaseHTTPRequestHandler):
    """Like a mirror, it does not say why a file is not found."""

    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        _, _, model, _, revision, file = self.path.split("/", 5)
        commit = hub.main if revision == "main" else revision
        status, code = REFUSALS.get("down" if hub.is_down else model, (200, None))
        content = hub.commits.get(commit, {}).get(file)
        if status == 200 and content is None:
            status, code = 404, None if commit in hub.commits else "RevisionNotFound"
        content = content if status == 200 else b""
        self.send_response(status)
        headers = {"X-Error-Code": code, "Content-Length": len(content)}
        if status == 200:
            headers |= {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Handler)
    files = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": b"weights"}
    server.commits, server.main, server.requests, server.is_down = {FIRST: files}, FIRST, [], False
    address = f"http://127.0.0.1:{server.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_model_is_downloaded_once_and_then_needs_no_hub(hub):
    first = Repository("owner/model", "job")
    assert first.name == f"owner/model@{FIRST}" and set(first.texts) == {
        "config.json",
        "tokenizer.json",
    }
    assert not any("safetensors" in path for _, path in hub.requests)
    assert first.weight_files()["model.safetensors"].read_bytes() == b"weights"
    hub.requests.clear()
    assert Repository(first.name, "job").weight_files() == first.weight_files()
    assert not hub.requests
    Repository("owner/model", "job").weight_files()
    assert hub.requests == [("HEAD", "/owner/model/resolve/main/config.json")]
    hub.is_down = True
    offline = Repository("owner/model", "job")
    assert (offline.name, offline.texts, offline.remarks) == (first.name, first.texts, [])


def test_the_cache_still_serves_after_another_program_fetched_part_of_a_new_commit(hub):
    from huggingface_hub import hf_hub_download

    Repository("owner/model", "job").weight_files()
    hub.commits[SECOND], hub.main = hub.commits[FIRST], SECOND
    for files, commit in (["config.json"], FIRST), (hub.commits[SECOND], SECOND):
        hub.is_down = False
        for file in files:
            hf_hub_download("owner/model", file)
        hub.is_down = True
        offline = Repository("owner/model", "job")
        assert offline.name == f"owner/model@{commit}" and "tokenizer.json" in offline.texts
        assert offline.weight_files()


def test_cached_weights_are_digested_ahead(hub, monkeypatch):
    for name in None, "owner/model", "owner/a--b", "/a/folder":
        with digesting_weights(name):
            assert not hub.requests
    path = Repository("owner/model", "job").weight_files()["model.safetensors"]
    expected = hashlib.sha256(b"weights").hexdigest()
    monkeypatch.setattr("singa_py.hub._DIGESTED_BYTES", 3)
    with digesting_weights("owner/model"):
        pass
    monkeypatch.delattr(hashlib, "sha256")
    assert file_digest(path) == expected


def test_a_file_that_cannot_be_asked_for_is_not_silently_absent(hub):
    (Repository("owner/model", "job").folder / "tokenizer.json").unlink()
    hub.is_down = True
    offline = Repository("owner/model", "job")
    assert "taken not to exist: tokenizer.json" in offline.remarks[0]
    with pytest.raises(JobError, match=r"no tokenizer\.json in this machine's cache, and the hub"):
        CheckpointTokenizer(offline, "classify")
    with pytest.raises(JobError, match=r"cache lacks, and the hub cannot be reached \(HTTP 503\)"):
        offline.weight_files()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/gated", "is gated. Accept its terms"),
        ("owner/unknown", "Correct the name"),
        ("owner/down", "not in this machine's cache, and the hub cannot be reached"),
        ("owner/model@v9", "has no revision 'v9'"),
        ("owner/a--b", "no name such as"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_message(hub, name, words):
    with pytest.raises(JobError, match=f"^job: {name} .*{words}"):
        Repository(name, "job")


def test_pickles_are_not_downloaded(hub):
    hub.commits[FIRST] = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    with pytest.raises(JobError, match="only pickled weights"):
        Repository("owner/model", "job").weight_files()
    assert [method for method, path in hub.requests if path.endswith(".bin")] == ["HEAD"]


def test_a_run_resumes_from_its_commit_when_main_has_moved(hub, tmp_path):
    job, run = synthetic.job_in(tmp_path, "pretrained-llama"), tmp_path / "run"
    job["data"]["root"] = str(tmp_path)
    job["model"] = job["model"] | {"pretrained": "owner/model"}
    hub.commits[FIRST] = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
    other = json.dumps(synthetic.LLAMA | {"rms_norm_eps": 0.1}).encode()
    hub.commits[SECOND] = hub.commits[FIRST] | {"config.json": other}
    result = singa_py.train(job, run, threads=1)
    stored = tomllib.loads((run / "job.toml").read_text())
    assert stored["model"]["pretrained"] == f"owner/model@{FIRST}"
    hub.requests.clear()
    singa_py.train(job, tmp_path / "again", threads=1)
    assert len(hub.requests) == 1
    hub.main = SECOND
    assert singa_py.train(job, run, threads=1) == result
    assert singa_py.load(run).evaluate()["loss"] == result["test"]["loss"]
    assert singa_py.train(job, tmp_path / "new", threads=1)["digest"] != result["digest"]
