"""What was released stays: names, arguments, commands, flags and job keys."""

import copy
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

import singa_py.graph
from singa_py.job.tools.json_schema import job_schema
from tests import public_surface
from tests.public_surface import broken, command_surface, job_surface, python_surface

PINNED = public_surface.from_text(Path(__file__).with_name("public_surface.txt").read_text())


def test_the_released_surface_is_kept():
    assert broken(PINNED, public_surface.current_surface()) == []


def test_a_surface_survives_being_stored():
    surface = public_surface.current_surface()
    assert public_surface.from_text(public_surface.to_text(surface)) == surface


def test_a_lost_name_and_a_lost_method_are_noticed(monkeypatch):
    names = [name for name in singa_py.graph.__all__ if name != "relu"]
    monkeypatch.setattr(singa_py.graph, "__all__", names)
    monkeypatch.delattr(singa_py.graph.ComputationGraph, "revert")
    lost = {line.partition(":")[0] for line in broken(PINNED, public_surface.current_surface())}
    assert lost == {"graph.relu()", "graph.ComputationGraph.revert()"}


def surface_of(function):
    return python_surface([SimpleNamespace(__name__="module", __all__=["f"], f=function)])


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda x, axis=0, *, keep=False: 0, True),
        (lambda x, axis=0, out=None, *, fast=True, keep=False: 0, True),
        (lambda y, axis=0, *, keep=False: 0, False),
        (lambda x, axis=1, *, keep=False: 0, False),
        (lambda x, out=None, axis=0, *, keep=False: 0, False),
        (lambda x, *, axis=0, keep=False: 0, False),
        (lambda x, axis=0, *, keep=False, needed: 0, False),
        (lambda x, axis=0: 0, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(function, is_kept):
    pinned = surface_of(lambda x, axis=0, *, keep=False: 0)
    assert (not broken(pinned, surface_of(function))) == is_kept


def test_the_members_of_a_returned_object_are_pinned():
    class Result:
        __module__ = "singa_py.private"

        def total(self, axis=0): ...

    def function() -> list[Result]: ...

    pinned = surface_of(function)
    del Result.total
    assert broken(pinned, surface_of(function)) == ["module.f()->.total(): was ['axis=0'], is gone"]


def flags(*options):
    return dict(command_surface("command", click.Command("command", params=list(options))))


def mode(*names, choices="ab", **settings):
    return click.Option(names or ["-m", "--mode"], type=click.Choice(list(choices)), **settings)


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ([mode(choices="abc"), click.Option(["--new"])], True),
        ([mode(), click.Option(["--new"], required=True)], False),
        ([mode(), click.Argument(["new"])], False),
        ([mode("--mode")], False),
        ([mode(choices="a")], False),
        ([mode(default="a")], False),
        ([], False),
    ],
)
def test_a_command_may_only_gain_optional_flags_and_choices(options, is_kept):
    assert (not broken(flags(mode()), flags(*options))) == is_kept


@pytest.mark.parametrize(
    ("table", "edit", "is_kept"),
    [
        ("Train", lambda t: t["properties"].update(new={"type": "string"}), True),
        ("Train", lambda t: t["properties"]["mode"]["enum"].append("new"), True),
        ("Train", lambda t: t["properties"]["mode"]["enum"].remove("stale"), False),
        ("Train", lambda t: t["properties"]["batch"].update(type="string"), False),
        ("Train", lambda t: t["required"].append("epochs"), False),
        ("Train", lambda t: t["properties"].pop("shuffle"), False),
        ("Adam", lambda t: t["properties"]["clip_norm"].update(default=1.0), False),
    ],
)
def test_a_job_may_only_gain_optional_keys_and_choices(table, edit, is_kept):
    pinned = {name: facts for name, facts in PINNED.items() if name.startswith("job.")}
    schema = copy.deepcopy(job_schema())
    edit(schema["$defs"][table])
    assert (not broken(pinned, job_surface(schema))) == is_kept
