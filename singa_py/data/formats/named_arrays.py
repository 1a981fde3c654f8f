"""Examples from an .npz file in which every array is a column, with its own name and shape."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from singa_py.column_names import TARGET, TARGET_NAMES
from singa_py.data.examples import Examples
from singa_py.data.files import DataFile
from singa_py.data.formats import npz
from singa_py.data.formats.arrays import ArrayEncoding, read_columns
from singa_py.data.loading import Request, Source


class NamedArraysEncoding(npz.NpzEncoding, tag="named_arrays", frozen=True, kw_only=True):
    target_array: str | None = None
    """The array that is the column y, if it has another name."""

    def read(self, files: Sequence[DataFile], need_targets: bool) -> Examples:
        if files[0].ending == ".npz":
            return super().read(files, need_targets)
        pair = ArrayEncoding(
            target=self.target, float64=self.float64, keep_integers=self.keep_integers
        )
        return pair.read(files, need_targets)

    def arrays_of(self, file: DataFile, split: str) -> dict[str, DataFile]:
        """A split's arrays by column. In a file of several splits, a suffix tells them apart."""
        arrays = npz.members(file, keep_case=True)
        for suffix in npz.SUFFIXES[split] if split in npz.splits_in(file) else ():
            if own := [name for name in arrays if name.lower().endswith(suffix)]:
                arrays = {name[: -len(suffix)]: arrays[name] for name in own}
                break
        standard = {"X": "x", "Y": TARGET, self.target_array: TARGET}
        return {
            name if standard.get(name) in arrays else standard.get(name, name): array
            for name, array in arrays.items()
        }

    def _read_one(
        self, file: DataFile, split: str, need_targets: bool, float64: Collection[str] | None
    ) -> Examples:
        if not (arrays := self.arrays_of(file, split)):
            raise file.error("holds no arrays. Give each column as an array with a name.")
        return read_columns(arrays, self.keep_integers, float64)


def load(request: Request) -> Source:
    encoding = NamedArraysEncoding(keep_integers=request.may_read_ids)
    names = encoding.arrays_of(request.files["train"][0], "train")
    if TARGET not in names and request.loss_reads_y:
        encoding = replace(
            encoding, target_array=next((x for x in TARGET_NAMES if x in names), None)
        )
    return npz.load(request, encoding)
