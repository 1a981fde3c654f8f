"""The schema for editors, and the reference that is generated from it."""

import json
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft7Validator

from singa_py.job.spec.overrides import apply_override
from singa_py.job.tools.json_schema import job_schema
from singa_py.job.tools.reference import reference_text
from singa_py.launch.cli.commands import _commands
from tests.job.jobs import JOB

ROOT = Path(__file__).resolve().parents[3]
SCHEMA = job_schema()


def accepts(*overrides):
    table = tomllib.loads(JOB)
    for override in overrides:
        apply_override(table, override, "job.toml")
    return Draft7Validator(SCHEMA).is_valid(table)


def test_the_committed_copies_are_current():
    printed = CliRunner().invoke(_commands, ["schema"]).output
    assert (ROOT / "docs/job.schema.json").read_text("utf-8") == printed, "run `make docs`"
    reference = (ROOT / "docs/reference/job-reference.md").read_text("utf-8")
    assert reference == reference_text() + "\n", "run `make docs`"


def test_it_is_a_schema_with_no_null():
    Draft7Validator.check_schema(SCHEMA)
    assert "null" not in json.dumps(SCHEMA).replace(",", " ").replace('"', " ").split()


def test_every_key_and_every_type_has_a_description():
    bare = [
        f"{name}.{key}"
        for name, table in {"": SCHEMA, **SCHEMA["$defs"]}.items()
        for key, schema in table["properties"].items()
        if "description" not in (table if key == "type" else schema)
    ]
    assert not bare


@pytest.mark.parametrize("job", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.name)
def test_it_accepts_our_jobs(job):
    Draft7Validator(SCHEMA).validate(tomllib.loads(job.read_text("utf-8")))


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("train.epochs=1", "train.epoch=1"),
        ("model.layers.0.units=1", "model.layers.0.unit=1"),
        ("model.layers.0.units=1", "model.layers.0.units=0"),
        ("model.layers.1.type=tanh", "model.layers.1.type=tan"),
        ("model.loss=mse", "model.loss=rmse"),
        ("updater.eps=0.1", "updater.momentum=0.1"),
        ("updater.betas=[0.5, 0.5]", "updater.betas=[0.5, 1.5]"),
        ("data.holdout=0.5", "data.holdout=half"),
    ],
)
def test_it_refuses_a_mistake(good, bad):
    assert accepts(good)
    assert not accepts(bad)


def test_the_reference_gives_types_bounds_and_defaults():
    text = reference_text()
    assert "| `batch` | integer ≥ 1 | required | " in text
    assert "| `holdout` | number > 0 and < 1 | none | " in text
    assert "| `weight_decay` | number ≥ 0 | `0.01` | " in text.partition("### `adamw`")[2]
