import pytest

from singa_py.graph import current_graph


@pytest.fixture
def cg():
    current_graph().reset()
    return current_graph()
