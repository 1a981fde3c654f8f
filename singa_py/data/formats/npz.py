"""Examples from the arrays that numpy.savez has put in one file."""

import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from singa_py.column_names import INPUT, STANDARD_COLUMNS
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples, converted, float64_in
from singa_py.data.files import DataFile
from singa_py.data.formats.arrays import read_arrays, standardised
from singa_py.data.loading import Request, Source, source_of_arrays
from singa_py.data.shared import concatenated
from singa_py.errors import JobError

SUFFIXES = {
    "train": ("_train",),
    "validation": ("_validation", "_valid", "_val"),
    "test": ("_test",),
}
"""What follows x, y and mask in the names of a split's own arrays."""
_CHANNELS = (1, 3, 4)


@contextmanager
def _archive(file: DataFile) -> Iterator[zipfile.ZipFile]:
    with DataFile.open(file) as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                yield archive
        except (zipfile.BadZipFile, NotImplementedError) as error:
            raise file.error(
                f"this is not a whole .npz file ({error}). Save it again with numpy.savez."
            ) from None


@dataclass(frozen=True)
class _Member(DataFile):
    """One array inside an archive."""

    name: str

    def error(self, problem: str) -> JobError:
        return super().error(f"{self.name.removesuffix('.npy')}: {problem}")

    @contextmanager
    def open(self) -> Iterator[zipfile.ZipExtFile]:
        with _archive(self) as archive, archive.open(self.name) as stream:
            assert isinstance(stream, zipfile.ZipExtFile)
            yield stream


def members(file: DataFile, keep_case: bool = False) -> dict[str, DataFile]:
    """The arrays, by their names in lower case unless `keep_case`."""
    with _archive(file) as archive:
        names = {name.removesuffix(".npy"): name for name in archive.namelist()}
    return {
        short if keep_case else short.lower(): _Member(file.path, file.named_by, name)
        for short, name in names.items()
    }


def splits_in(file: DataFile) -> dict[str, str]:
    """For each split that has arrays of its own in the file, the name of its inputs."""
    names, found = members(file), dict[str, str]()
    for split, suffixes in SUFFIXES.items():
        if inputs := [INPUT + suffix for suffix in suffixes if INPUT + suffix in names]:
            found[split] = inputs[0]
    return found


def with_channels_first(examples: Examples, name: str) -> Examples:
    """Transposes inputs that look like (N, H, W, C) images. `name` is theirs, for the note."""
    shape = examples.x.shape
    if len(shape) != 4 or shape[3] not in _CHANNELS or shape[1] in _CHANNELS:
        return examples
    note = f"{name} has shape {shape}, and is taken as images with their channels last."
    planes = converted(examples.x.transpose(0, 3, 1, 2), examples.x.dtype)
    return replace(examples.with_column(INPUT, planes), notes=[note])


class NpzEncoding(Encoding, tag="npz", frozen=True, kw_only=True):
    keep_integers: bool

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        return standardised(self.read_split(files, "test", need_targets, self.float64), self)

    def read_split(
        self,
        files: Sequence[DataFile],
        split: str,
        need_targets: bool,
        float64: Collection[str] | None = (),
    ) -> Examples:
        parts = [self._read_one(file, split, need_targets, float64) for file in files]
        if len(parts) == 1:
            return parts[0]
        if float64 is None and (needed := {x for part in parts for x in float64_in(part) or ()}):
            return self.read_split(files, split, need_targets, needed)
        kinds = [{n: (p.array(n).shape[1:], p.array(n).dtype.name) for n in p.files} for p in parts]
        for file, kind in zip(files, kinds, strict=True):
            if kind != kinds[0]:
                raise file.error(
                    f"holds {kind}, but {files[0].path} holds {kinds[0]}. Save them alike."
                )
        columns = {name: concatenated([part.array(name) for part in parts]) for name in kinds[0]}
        return replace(parts[0], columns=dict(columns), places=range(sum(map(len, parts))))

    def _read_one(
        self, file: DataFile, split: str, need_targets: bool, float64: Collection[str] | None
    ) -> Examples:
        arrays = members(file)
        suffix = next((s for s in SUFFIXES[split] if f"x{s}" in arrays), "")
        x, y, mask = (arrays.get(name + suffix) for name in STANDARD_COLUMNS)
        if x is None or (y is None and need_targets):
            own = SUFFIXES[split][0]
            raise file.error(
                f"holds the arrays {list(arrays)}, but needs x and y, or x{own} and y{own}. "
                "Name them as in numpy.savez(file, x=inputs, y=targets)."
            )
        examples = read_arrays(x, y, mask, self.keep_integers, float64)
        return with_channels_first(examples, f"x{suffix}")


def load(request: Request, encoding: NpzEncoding | None = None) -> Source:
    """The first training file also supplies any split that it holds and the job does not give."""
    files, encoding = request.files, encoding or NpzEncoding(keep_integers=request.may_read_ids)
    held, splits, unused = splits_in(files["train"][0]), dict[str, Examples](), []
    for split in SUFFIXES:
        is_given = split in files or split in request.shares
        own = files["train"] if split in held and not is_given else files.get(split, [])
        if own:
            splits[split] = encoding.read_split(own, split, True, float64_in(splits.get("train")))
        if split in held and [file.path for file in own] != [file.path for file in files["train"]]:
            unused.append(f"{held[split]} is not used, as the job has another {split} set.")
    splits["train"].notes.extend(unused)
    return source_of_arrays(request, splits, encoding)
