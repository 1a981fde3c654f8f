"""Updaters and their schedules."""

from singa_py.optim.updaters import AnyUpdater as AnyUpdater

__all__: list[str] = []
