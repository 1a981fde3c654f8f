"""Validation shares, and splits by class, group and time."""

import itertools

import numpy as np
import pytest
from PIL import Image
from sklearn.model_selection import StratifiedGroupKFold, train_test_split

from singa_py.data import splitting
from singa_py.errors import JobError
from singa_py.random import Stream
from tests.data.formats import readers
from tests.data.formats.tables.tables import read

SHARES = {"holdout": 0.2, "validation_share": 0.1}
ROWS = 300
RNG = np.random.default_rng(0)
LABELS = RNG.choice(3, ROWS, p=[0.7, 0.2, 0.1])
GROUPS = RNG.integers(0, 60, ROWS)
DAYS = RNG.integers(0, 40, ROWS)


def csv_of(**columns):
    rows = zip(*columns.values(), strict=True)
    return "\n".join(",".join(map(str, row)) for row in [columns, *rows]) + "\n"


def rows_of(source):
    """By split, the indices of its rows in the file."""
    rows = {split: np.asarray(own.places) - 2 for split, own in source.splits.items()}
    assert sorted(np.concatenate([*rows.values()])) == list(range(ROWS))
    return rows


def table(**more):
    return csv_of(a=np.arange(ROWS) * 0.5, **more, y=LABELS)


@pytest.mark.parametrize("stratify", [None, True])
def test_a_validation_share_leaves_the_test_set_as_it_was(tmp_path, stratify):
    keys = {"stratify": stratify} if stratify else {}
    rows = rows_of(read(tmp_path, table(), **SHARES, **keys))
    assert {split: len(own) for split, own in rows.items()} == {
        "train": 210, "validation": 30, "test": 60,
    }  # fmt: skip
    assert list(rows) == ["train", "validation", "test"]
    alone = rows_of(read(tmp_path, table(), holdout=0.2, **keys))
    assert rows["test"].tolist() == alone["test"].tolist()


def test_stratified_shares_have_the_classes_that_scikit_learn_gives_them(tmp_path):
    rows = rows_of(read(tmp_path, table(), **SHARES, stratify=True))
    rest, test = train_test_split(LABELS, test_size=60, stratify=LABELS, random_state=0)
    _, validation = train_test_split(rest, test_size=30, stratify=rest, random_state=0)
    for split, theirs in {"test": test, "validation": validation}.items():
        assert np.bincount(LABELS[rows[split]]).tolist() == np.bincount(theirs).tolist()


@pytest.mark.parametrize("keys", [{}, {"stratify": True}, {"group": "g"}])
def test_folds_share_out_the_rows_that_the_test_set_leaves(tmp_path, keys):
    text = table(g=GROUPS)
    alone = rows_of(read(tmp_path, text, holdout=0.2, **keys))
    folds = [rows_of(read(tmp_path, text, **SHARES, fold=[i, 4], **keys)) for i in (1, 2, 3, 4)]
    validated = [rows["validation"] for rows in folds]
    assert all(rows["test"].tolist() == alone["test"].tolist() for rows in folds)
    assert sorted(np.concatenate(validated)) == alone["train"].tolist()
    if "group" in keys:
        assert not any(set(GROUPS[x["train"]]) & set(GROUPS[x["validation"]]) for x in folds)
    else:
        assert [*map(len, validated)] == [60] * 4
    if "stratify" in keys:
        assert np.ptp([np.bincount(LABELS[rows]) for rows in validated], axis=0).max() <= 1


def test_nothing_is_fitted_on_held_out_rows(tmp_path):
    a, kind, y = RNG.normal(size=ROWS), np.array(["p", "q", "r"] * 100), RNG.normal(size=ROWS)
    first = read(tmp_path, csv_of(a=a, kind=kind, y=y), loss="mse", **SHARES)
    held = np.setdiff1d(np.arange(ROWS), rows_of(first)["train"])
    a[held], kind[held], y[held] = a[held] * 7 + 3, "z", y[held] * 5 - 9
    second = read(tmp_path, csv_of(a=a, kind=kind, y=y), loss="mse", **SHARES)
    assert second.encoding == first.encoding
    same = [second.fingerprints[split] == own for split, own in first.fingerprints.items()]
    assert same == [True, False, False]


@pytest.mark.parametrize("stratify", [False, True])
def test_a_group_stays_in_one_split_and_is_no_input(tmp_path, stratify):
    # 7 and 7.0 are one group, and NA is a name like any other.
    names = [f"{x}.0" if at % 2 else x for at, x in enumerate(GROUPS)]
    names = ["NA" if x == 5 else name for x, name in zip(GROUPS, names, strict=True)]
    source = read(tmp_path, table(patient=names), group="Patient", stratify=stratify, **SHARES)
    rows = rows_of(source)
    for one, other in itertools.combinations(rows.values(), 2):
        assert not set(GROUPS[one]) & set(GROUPS[other])
    assert abs(len(rows["test"]) - 60) <= 4 and abs(len(rows["validation"]) - 30) <= 4
    assert [field.name for field in source.encoding.inputs] == ["a"]
    pairs = set(zip(source.splits["train"].groups, GROUPS[rows["train"]], strict=True))
    assert len(pairs) == len(set(GROUPS[rows["train"]])) == len(dict(pairs))


def test_stratified_groups_are_nearly_as_even_as_those_of_scikit_learn():
    def error(rows):
        return abs(np.bincount(LABELS[rows], minlength=3) - np.bincount(LABELS) / 5).sum()

    groups, errors = np.unique(GROUPS, return_inverse=True)[1], {True: 0, False: 0}
    for seed, stratify in itertools.product(range(5), errors):
        parts = np.zeros(ROWS, np.uint8)
        splitting.by_group(parts, [60], Stream(seed), groups, LABELS if stratify else None)
        errors[stratify] += error(parts == 1)
    theirs = sum(error(test) for _, test in StratifiedGroupKFold(5).split(LABELS, LABELS, groups))
    assert errors[True] <= 2 * theirs and 2 * errors[True] < errors[False]


@pytest.mark.parametrize("sizes", [[100, 100, 100], [1, 1, 298], [2, 149, 149]])
@pytest.mark.parametrize("seed", range(3))
def test_three_groups_make_three_splits(sizes, seed):
    parts, groups = np.zeros(ROWS, np.uint8), np.repeat(np.arange(3), sizes)
    splitting.by_group(parts, [60, 30], Stream(seed), groups, None)
    assert sorted(set(zip(parts, groups, strict=True)))[-1][0] == 2
    assert len(set(parts)) == len(set(zip(parts, groups, strict=True))) == 3


TIMES = {
    "numbers": DAYS,
    "dates": np.datetime64("2023-12-20") + DAYS,
    "day first": [f"{x.item():%d/%m/%Y}" for x in np.datetime64("2023-12-20") + DAYS],
    "months": np.datetime64("2021-03") + DAYS,
    "quarters": [f"{2010 + x // 4}-Q{x % 4 + 1}" for x in DAYS],
}


@pytest.mark.parametrize("kind", TIMES)
def test_the_latest_rows_are_held_out_and_equal_times_stay_together(tmp_path, kind):
    source = read(tmp_path, table(when=TIMES[kind]), time="when", **SHARES)
    train, validation, test = (DAYS[own] for own in rows_of(source).values())
    assert train.max() < validation.min() and validation.max() < test.min()
    assert abs(len(test) - 60) == min(abs((day <= DAYS).sum() - 60) for day in range(40))
    assert [field.name for field in source.encoding.inputs] == ["a", "when"]
    order = np.argsort(source.splits["train"].times, kind="stable")
    assert order.tolist() == np.argsort(train, kind="stable").tolist()


def test_a_time_need_not_be_an_input(tmp_path):
    source = read(tmp_path, table(t=DAYS), time="t", columns={"t": "ignore"}, holdout=0.2)
    rows = rows_of(source)
    assert source.encoding.width == 1 and DAYS[rows["train"]].max() < DAYS[rows["test"]].min()


def with_cell(values, cell):
    return [*values[:3], cell, *values[4:]]


REFUSED = {
    "one group": ({"g": [1] * ROWS}, {"group": "g"}, "test set would be empty.*too few groups"),
    "two times": ({"g": DAYS % 2}, {"time": "g"}, "validation_share.*too few different times"),
    "no group": ({"g": with_cell(GROUPS, "")}, {"group": "g"}, "line 5.*the group is missing"),
    "no time": ({"g": with_cell(DAYS, "NA")}, {"time": "g"}, "line 5.*the time is missing"),
    "words": ({"g": ["early", "late"] * 150}, {"time": "g"}, "line 2.*'early' is no time"),
    "misspelt": ({"g": GROUPS}, {"group": "gg"}, "data.group names the column 'gg'.*'g'"),
    "the target": ({}, {"group": "y"}, "data.target and data.group both name"),
    "too much": ({}, {"holdout": 0.5, "validation_share": 0.499}, "leaves none to train on"),
    "too little": ({}, {"validation_share": 0.001}, "leaves none to validate on"),
}


@pytest.mark.parametrize(("columns", "keys", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals(tmp_path, columns, keys, message):
    with pytest.raises(JobError, match=message):
        read(tmp_path, table(**columns), **SHARES | keys)


def other_formats(folder):
    x, y = np.arange(40, dtype=np.float32).reshape(20, 2) + 1, np.arange(20) % 2
    np.save(folder / "x.npy", x), np.save(folder / "y.npy", y)
    np.savez(folder / "a.npz", x=x, y=y, x_val=x[:7], y_val=y[:7])
    (folder / "a.svm").write_text("".join(f"{y[i]} 1:{x[i, 0]}\n" for i in range(20)))
    (folder / "a.jsonl").write_text("".join(f'{{"x": [{i}, 1], "y": {y[i]}}}\n' for i in range(20)))
    for i in range(20):
        (folder / "pictures" / str(y[i])).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), i).save(folder / "pictures" / str(y[i]) / f"{i}.png")
    yield {"train": {"x": "x.npy", "y": "y.npy"}}
    yield from ({"train": name} for name in ("a.npz", "a.svm", "pictures"))
    yield {"train": "a.jsonl", "format": "sequences"}


def test_other_formats_take_a_validation_share(tmp_path):
    for data in other_formats(tmp_path):
        splits = readers.source(tmp_path, **data, **SHARES, stratify=True).splits
        counts = [(split, np.bincount(own.y.ravel()).tolist()) for split, own in splits.items()]
        assert counts == [("train", [7, 7]), ("validation", [1, 1]), ("test", [2, 2])]
        with pytest.raises(JobError, match=r"data\.weight"):
            readers.source(tmp_path, **data, weight="w")


def test_of_a_text_the_validation_set_comes_before_the_test_set(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 70 + "b" * 10 + "c" * 20)
    splits = readers.source(tmp_path, train="a.txt", format="text", context=1, **SHARES).splits
    assert [(len(own), set(own.y.ravel())) for own in splits.values()] == [
        (69, {0}), (9, {1}), (19, {2}),
    ]  # fmt: skip
