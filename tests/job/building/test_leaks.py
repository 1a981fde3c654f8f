"""Columns that give the target away are named, and no others."""

import csv
import re

import numpy as np
import pytest

from singa_py.job.tools.starter import write_job
from tests.use.runs import command

ROWS = 600
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=(6, ROWS))
DAYS = np.datetime64("2020-01-01") + np.arange(ROWS)
CLASSES = np.sort(RNG.choice(3, ROWS))  # a sorted file, whose order must not count
RARE = np.arange(ROWS) % 40 == 0
PRICES = np.sort(RNG.lognormal(8, 2, ROWS))
PLANS = RNG.choice(4, ROWS)


def words(numbers):
    return [f"kind_{int(number)}" for number in numbers]


def mostly(labels, share):
    return np.where(RNG.uniform(size=ROWS) < share, labels, RNG.permutation(labels))


INNOCENT = {
    "noise": NOISE[0],
    "town": words(RNG.choice(200, ROWS)),
    "code": words(range(ROWS)),
    "order_id": RNG.permutation(ROWS),
    "serial": 1000 + np.cumsum(RNG.integers(1, 9, ROWS)),
    "day": DAYS,
    "constant": np.ones(ROWS),
    "one_rare_value": np.arange(ROWS) == ROWS - 1,
}
CASES = {
    "classes": (
        words(CLASSES),
        {
            "renamed": words(7 * CLASSES),
            "measured": (CLASSES + 1) % 3 + NOISE[1] / 20,
            "many_codes": words(CLASSES * 100 + RNG.choice(25, ROWS)),
        },
        {"strong": words(mostly(CLASSES, 0.92)), "strong_number": CLASSES + NOISE[2] / 3.5},
    ),
    "a rare class": (
        words(RARE),
        {"closed_on": np.where(RARE, DAYS.astype(str), ""), "refund": RARE * (5 + NOISE[1])},
        {"mostly_zero": (RNG.uniform(size=ROWS) < 0.02) * NOISE[2]},
    ),
    "a skewed quantity": (
        PRICES,
        {"tax": PRICES * (0.2 + NOISE[1] / 500), "logarithm": -np.log(PRICES)},
        {"strong": np.log(PRICES) + NOISE[2] / 2},
    ),
    "a quantity by category": (
        np.array([5, 9, 20, 31])[PLANS] + NOISE[1] / 10,
        {"plan": words(PLANS)},
        {"strong": words(mostly(PLANS, 0.95))},
    ),
}


def write_table(path, columns, copies=1):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *[*zip(*columns.values(), strict=True)] * copies])
    return str(path)


def named(said):
    return set(re.findall(r"The column '(\w+)' gives the target away", said))


@pytest.mark.parametrize("case", CASES)
def test_init_names_the_leaks_and_nothing_else(tmp_path, case):
    target, leaking, strong = CASES[case]
    table = write_table(tmp_path / "t.csv", INNOCENT | leaking | strong | {"t": target})
    assert named(write_job(table, "t", None, tmp_path / "job.toml", [])) == set(leaking)


def test_repeated_rows_do_not_make_leaks_or_hide_them(tmp_path):
    columns = {"a": NOISE[0], "b": NOISE[1], "copy": words(CLASSES), "t": words(CLASSES)}
    table = write_table(tmp_path / "t.csv", columns, copies=4)
    assert named(write_job(table, "t", None, tmp_path / "job.toml", [])) == {"copy"}


def test_check_and_train_say_it_first_until_the_column_is_ignored(tmp_path, capfd):
    columns = {"plan": words(PLANS), "copy": CLASSES, "t": words(CLASSES)}
    write_job(write_table(tmp_path / "t.csv", columns), "t", None, job := tmp_path / "j.toml", [])
    assert named(command(capfd, "check", job)[1]) == {"copy"}
    said = command(capfd, "train", job, "--out", tmp_path / "run", "--set", "train.steps=1")[1]
    assert named(said.partition("parameters")[0]) == {"copy"}
    assert not named(command(capfd, "check", job, "--set", "data.columns.copy=ignore")[1])


SENTENCES = [" ".join(words(RNG.choice(60, 9))) for _ in range(ROWS)]
AGES = RNG.choice(60, ROWS)


@pytest.mark.parametrize(
    ("columns", "copies", "overrides", "is_said"),
    [
        ({"a": NOISE[0], "town": INNOCENT["town"]}, 2, [], True),
        ({"note": SENTENCES}, 2, ["data.columns.note=text"], True),
        ({"a": NOISE[0], "g": INNOCENT["town"]}, 2, ["data.group=g"], False),
        ({"a": NOISE[0]}, 1, [], False),
        ({"age": AGES}, 1, [], False),  # equal by chance
        ({"age": AGES, "t": words(AGES > 30), "note": SENTENCES}, 1, [], False),
        ({"plan": PLANS, "t": words(PLANS > 1)}, 1, [], False),
    ],
)
def test_copied_rows_are_remarked_on(tmp_path, columns, copies, overrides, is_said):
    table = write_table(tmp_path / "t.csv", {"t": words(CLASSES)} | columns, copies)
    said = write_job(table, "t", None, tmp_path / "job.toml", overrides)
    assert ("are copies of others" in said) == is_said
