"""The files of a pretrained model, in a folder or from the Hugging Face hub through its cache."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from singa_py.errors import JobError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
POOLING = "1_Pooling/config.json"
SMALL_FILES = (
    *(CONFIG, "generation_config.json", "preprocessor_config.json", "chat_template.jinja"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("modules.json", POOLING, "sentence_bert_config.json", "config_sentence_transformers.json"),
)
"""All that is read besides the weights. Files are asked for by name, as a mirror may not list."""
_VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")  # only without a tokenizer.json
_SHARD_INDEX = f"{WEIGHTS}.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_DIGESTED_BYTES = 8 << 20
_ABSENT = ".singa-py-absent"
_LAST_COMMITS = ".singa-py-refs"
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NAME = re.compile(r"([\w.-]+/)?[\w.-]+(@[\w./-]+)?", re.ASCII)


class _Unavailable(Exception):
    """The message says why, and what to do."""


def is_hub_name(text: str) -> bool:
    """Whether `text` has the form name, owner/name or owner/name@revision."""
    return bool(_NAME.fullmatch(text)) and not text.startswith(".")


class _Folder:
    commit: str | None = None
    unreachable: str | None = None
    """Why the hub cannot say whether a file exists."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self, file: str) -> bool:
        return os.path.isfile(self.path / file)

    def fetch(self, file: str) -> Path | None:
        return self.path / file if self.exists(file) else None


class _Snapshot(_Folder):
    """One commit's folder in the hub's cache. Files that it lacks are downloaded."""

    def __init__(self, repository: str, revision: str) -> None:
        from huggingface_hub import try_to_load_from_cache

        self._repository, self._revision = repository, revision
        config = try_to_load_from_cache(repository, CONFIG, revision=revision)
        if not (isinstance(config, str) and _COMMIT.fullmatch(revision)):
            answer = self._ask(CONFIG)
            if not isinstance(answer, Exception):
                if not (isinstance(config, str) and Path(config).parent.name == answer):
                    config = self._download(CONFIG)
                snapshot = Path(config).parent
                _write_note(_last_commit_note(snapshot, revision), snapshot.name)
            elif isinstance(config, str):
                self.unreachable = _reason(answer)
                config = str(_fuller_snapshot(Path(config).parent, revision) / CONFIG)
            else:
                raise _Unavailable(_explained(answer, revision))
        self.path = Path(config).parent
        self.commit = self._revision = self.path.name

    def exists(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        if super().exists(file):
            return True
        # The library remembers that a commit lacks a file, but not if it was a mirror that said so.
        note = self.path.parent.parent / _ABSENT / self._revision / file
        if note.exists() or try_to_load_from_cache(self._repository, file, revision=self._revision):
            return False
        if self.unreachable is None:
            if not isinstance(answer := self._ask(file), Exception):
                return True
            if _status(answer) == 404:
                _write_note(note, "")
                return False
            self.unreachable = _reason(answer)
        raise _Unknown

    def fetch(self, file: str) -> Path | None:
        if not self.exists(file):
            return None
        return self.path / file if super().exists(file) else Path(self._download(file))

    def _ask(self, file: str) -> str | Exception:
        """The commit, if the hub has the file. Unlike a download, this does not keep retrying."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self._repository, file, revision=self._revision)
        try:
            found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # its HTTP library's errors have no class in common with its own
            return error
        return found.commit_hash or ""

    def _download(self, file: str) -> str:
        from huggingface_hub import hf_hub_download

        try:
            return hf_hub_download(self._repository, file, revision=self._revision)
        except Exception as error:
            raise _Unavailable(
                f"has a {file} that could not be downloaded ({_reason(error)}). Run the command "
                "again. If the disk is full, set HF_HOME to another place."
            ) from None


class _Unknown(Exception):
    """The cache lacks a file, and the hub cannot be asked."""


def _write_note(path: Path, text: str) -> None:
    with suppress(OSError):  # the cache may be read-only
        if not path.exists() or path.read_text() != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def _last_commit_note(snapshot: Path, revision: str) -> Path:
    return snapshot.parent.parent / _LAST_COMMITS / quote(revision, safe="")


def _fuller_snapshot(latest: Path, revision: str) -> Path:
    """`latest`, unless the commit that was last read here has files that it lacks.

    Any program moves the cache's branch to a new commit, even if it fetches one file of that.
    """
    with suppress(OSError):
        last = latest.parent / _last_commit_note(latest, revision).read_text()
        needed = [x for x in (*SMALL_FILES, WEIGHTS, _SHARD_INDEX) if (last / x).exists()]
        if CONFIG in needed and not all((latest / file).exists() for file in needed):
            return last
    return latest


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _reason(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return re.split(r"\n|\. ", str(error).strip())[0] or type(error).__name__


def _explained(error: Exception, revision: str) -> str:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return (
            "is gated. Accept its terms on its page of the hub, then set HF_TOKEN or run "
            "`hf auth login`."
        )
    if isinstance(error, RevisionNotFoundError):
        return f"has no revision {revision!r}. Name one of its branches, tags or commits."
    if _status(error) in (401, 403, 404):
        return (
            f"is no folder here, and the hub gives no {CONFIG} for it ({_reason(error)}). Correct "
            "the name. For a private or gated model, set HF_TOKEN or run `hf auth login`."
        )
    return f"is not in this machine's cache, and {_out_of_reach(_reason(error))}"


def _out_of_reach(reason: str | None) -> str:
    return (
        f"the hub cannot be reached ({reason}). Connect, or download the model elsewhere and name "
        "a copy of its folder."
    )


@functools.lru_cache(maxsize=64)
def _file_digest(path: Path, *_status: int) -> str:
    # After each read and update, a thread must win the GIL back. So it takes few, large pieces.
    digest, piece = hashlib.sha256(), memoryview(bytearray(_DIGESTED_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(piece):
            digest.update(piece[:count])
    return digest.hexdigest()


def file_digest(path: Path) -> str:
    """The SHA-256 that the hub also shows. It is computed again only if the file has changed."""
    status = path.stat()
    return _file_digest(path, status.st_ino, status.st_size, status.st_ctime_ns)


@contextmanager
def digesting_weights(name: str | None) -> Iterator[None]:
    """Meanwhile, a thread finds the `file_digest` of this model's weights, if they are cached.

    It only saves time, so any problem is left for `Repository` to explain.
    """
    cached = None
    if name and is_hub_name(name):
        with suppress(ImportError, ValueError, OSError):
            from huggingface_hub import try_to_load_from_cache

            repository, _, revision = name.partition("@")
            cached = try_to_load_from_cache(repository, WEIGHTS, revision=revision or None)
    with ThreadPoolExecutor(1) as pool:
        if isinstance(cached, str):
            with suppress(RuntimeError):  # no thread can be started
                pool.submit(file_digest, Path(cached))
        yield


class Repository:
    """A model's small files, which are read at once, and its weights, which are fetched on demand.

    `name` is an absolute path or a hub name. `where` is the start of any message about it.
    """

    def __init__(self, name: str, where: str) -> None:
        self._asked, self._where = name, where
        self.texts: dict[str, str] = {}
        """The content of each small file that exists."""
        self.remarks: list[str] = []
        with self._explaining():
            self._source = self._open(name)
            unknown = self._read(SMALL_FILES)
            if "tokenizer.json" not in self.texts:
                unknown += self._read(_VOCABULARIES)
        if CONFIG not in self.texts:
            raise self.error(f"has no {CONFIG}. Name a folder that `save_pretrained` wrote.")
        self.folder = self._source.path
        commit = self._source.commit
        self.name = f"{name.partition('@')[0]}@{commit}" if commit else name
        """The folder, or the hub name with its commit."""
        self._unknown = unknown
        if unknown:
            self.remarks.append(
                f"The hub cannot be reached ({self._source.unreachable}), so these files, which "
                f"the cache lacks, are taken not to exist: {', '.join(unknown)}."
            )

    def _open(self, name: str) -> _Folder:
        if os.path.isabs(name):
            if not os.path.isdir(name):
                raise self.error("is no folder. Name a model's folder, or a model on the hub.")
            return _Folder(Path(name))
        try:
            from huggingface_hub.errors import HFValidationError
        except ModuleNotFoundError:
            raise self.error(
                "is no folder, and a download needs huggingface_hub. "
                "Run: pip install 'singa-py[pretrained]'"
            ) from None
        repository, _, revision = name.partition("@")
        try:
            return _Snapshot(repository, revision or "main")
        except HFValidationError:
            raise self.error('is no folder, and no name such as "owner/model".') from None

    def _read(self, files: tuple[str, ...]) -> list[str]:
        """Returns the files of which it cannot be known whether they exist."""
        unknown = []
        for file in files:
            try:
                if path := self._source.fetch(file):
                    self.texts[file] = path.read_bytes().decode()
            except _Unknown:
                unknown.append(file)
            except UnicodeDecodeError:
                raise self.error(f"has a {file} that is not UTF-8. Restore the file.") from None
        return unknown

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Those of the small files."""
        return {file: hashlib.sha256(x.encode()).hexdigest() for file, x in self.texts.items()}

    def json(self, file: str, kind: type = dict) -> Any:
        """The table, or the list, in one of the small files. It is empty if there is no file."""
        return self._parsed(file, self.texts[file], kind) if file in self.texts else kind()

    def _parsed(self, file: str, text: str | bytes, kind: type) -> Any:
        try:
            content = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, RecursionError) as error:
            raise self.error(f"has a damaged {file}: {error}. Restore the file.") from None
        if not isinstance(content, kind):
            raise self.error(f"has a {file} that holds no {kind.__name__}. Restore the file.")
        return content

    def weight_files(self) -> dict[str, Path]:
        """The one safetensors file, or each shard, by its name."""
        with self._explaining():
            # Without the hub, it cannot be known that a cached model in shards has no single file.
            cached = [file for file in (WEIGHTS, _SHARD_INDEX) if (self.folder / file).exists()]
            if cached != [_SHARD_INDEX] and (path := self._source.fetch(WEIGHTS)):
                return {WEIGHTS: path}
            if index := self._source.fetch(_SHARD_INDEX):
                return self._shards(index)
            if any(map(self._source.exists, _PICKLES)):
                raise self.error(
                    "has only pickled weights, which can run code and are never read. If you "
                    "trust them, load the model with transformers, call `save_pretrained`, and "
                    "name that folder."
                )
        raise self.error(f"has no {WEIGHTS}. Name a model whose weights are in safetensors.")

    def _shards(self, index: Path) -> dict[str, Path]:
        places = self._parsed(_SHARD_INDEX, index.read_bytes(), dict).get("weight_map")
        if not isinstance(places, dict) or not places:
            raise self.error(f"has a {_SHARD_INDEX} with no weight_map. Restore the file.")
        shards = {}
        for file in sorted(set(map(str, places.values()))):
            is_beside = re.fullmatch(r"[\w.-]+\.safetensors", file)
            if not is_beside or (path := self._source.fetch(file)) is None:
                raise self.error(f"lacks the shard {file!r}, which its index names. Restore it.")
            shards[file] = path
        return shards

    def error(self, problem: str) -> JobError:
        """`problem` goes on from the model's name, as in "has no tokenizer"."""
        return JobError(f"{self._where}: {self._asked} {problem}")

    def lacking(self, file: str, cure: str) -> JobError:
        """For a small file that is needed. The model may have it, if only the cache does not."""
        if file not in self._unknown:
            return self.error(f"has no {file}. {cure}")
        reach = _out_of_reach(self._source.unreachable)
        return self.error(f"has no {file} in this machine's cache, and {reach}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _Unavailable as problem:
            raise self.error(str(problem)) from None
        except _Unknown:
            reach = _out_of_reach(self._source.unreachable)
            raise self.error(f"has weights that this machine's cache lacks, and {reach}") from None
        except OSError as error:
            raise self.error(f"cannot be read: {error}.") from None
