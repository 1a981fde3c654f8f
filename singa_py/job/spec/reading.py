"""The rules between the keys that say how examples are read, scaled and ordered."""

from singa_py.job.spec.schema import STORES, JobFile
from singa_py.job.spec.validate import InvalidKey

# For a key, the other key that it depends on, and the values which that must have.
_NEEDS: dict[str, tuple[str, tuple[str, ...]]] = {
    "data.shape": ("data.format", STORES),
    "data.labelled": ("data.format", STORES),
    "data.delimiters": ("data.format", ("textfile",)),
    "data.vocabulary": ("data.format", ("text",)),
    "data.mean": ("data.normalize", ("fixed",)),
    "data.std": ("data.normalize", ("fixed",)),
    "data.scale": ("data.normalize", ("fixed",)),
    "train.random_skip": ("train.order", ("wrap",)),
}


def check_reading(job: JobFile) -> None:
    def value(key: str) -> object:
        table, name = key.split(".")
        return getattr(getattr(job, table), name)

    for key, (other, allowed) in _NEEDS.items():
        if value(key) is not None and value(other) not in allowed:
            choices = " or ".join(f'"{choice}"' for choice in allowed)
            raise InvalidKey(key, f"needs {other} = {choices}. Set that, or remove this.")
    data, train = job.data, job.train
    if data.format in STORES and data.shape is None:
        raise InvalidKey("data.shape", "missing. Add one example's shape, such as [1, 28, 28].")
    if data.format in STORES and data.separator:
        raise InvalidKey("data.separator", "is for tables. A text store takes data.delimiters.")
    if data.format == "text" and data.normalize == "fixed":
        raise InvalidKey("data.normalize", "text is ids, which are never scaled. Remove it.")
    if train.order and (train.shuffle or train.drop_last):
        raise InvalidKey("train.order", "needs train.shuffle = false, and no train.drop_last.")
    if train.order == "lanes" and data.format != "text":
        raise InvalidKey("train.order", '"lanes" is for data.format = "text". Use "wrap".')
