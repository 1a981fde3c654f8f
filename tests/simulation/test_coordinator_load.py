"""The coordinator's messages and bytes grow as the workers plus the servers."""

import pytest

from singa_py.server import links
from singa_py.step.layout import Layout
from tests.simulation.coordinator_load import PHASES, measure


@pytest.mark.parametrize(
    ("servers", "mode", "audit"),
    [(3, "sync", 0), (0, "sync", 0), (3, "sync", 1), (3, "local", 0), (0, "local", 1)],
)
def test_four_times_the_processes_cost_the_same_for_each(servers, mode, audit, monkeypatch):
    monkeypatch.setattr(links, "FAN_OUT", 2)
    layouts = Layout(6, servers), Layout(24, 4 * servers)
    used = [measure(layout, mode, audit) for layout in layouts]
    for phase in PHASES:
        for unit in ("messages", "bytes"):
            few, many = (x[phase][unit] / (y.size - 1) for x, y in zip(used, layouts, strict=True))
            assert 0 < many < 1.3 * few, (phase, unit)
