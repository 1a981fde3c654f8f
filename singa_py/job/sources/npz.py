"""A job's examples from .npz files, which may hold more splits than the one that names them."""

from singa_py.data.files import DataFile
from singa_py.data.formats.npz import SUFFIXES, NpzEncoding, members
from singa_py.data.loading import Source, check_shapes, fingerprints_of, with_holdout
from singa_py.job.spec.schema import Job


def load(job: Job, files: dict[str, list[DataFile]]) -> Source:
    encoding = NpzEncoding(keep_integers=job.model.may_read_ids)
    names, splits, unused = members(files["train"][0]), {}, []
    for split, suffixes in SUFFIXES.items():
        inside = [f"x{suffix}" for suffix in suffixes if f"x{suffix}" in names]
        is_given = split in files or (split == "test" and job.data.holdout is not None)
        own = files.get(split, [] if is_given or not inside else files["train"])
        if own:
            splits[split] = encoding.read_split(own, split, need_targets=True)
        if inside and [file.path for file in own] != [file.path for file in files["train"]]:
            unused.append(f"{inside[0]} is not used, as the job has another {split} set.")
    splits["train"].notes.extend(unused)
    check_shapes(splits)
    splits = with_holdout(job, splits)
    return Source(splits, {}, fingerprints_of(splits), encoding)
