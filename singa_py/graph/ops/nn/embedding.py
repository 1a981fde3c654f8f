"""Rows of a table, picked by each example's own ids."""

from numpy.typing import ArrayLike

from singa_py.graph.computation import apply
from singa_py.graph.expression import Expression
from singa_py.graph.ids import Ids
from singa_py.graph.leaves import Embedding
from singa_py.graph.parameter import Parameter


def embedding(table: Parameter, ids: Ids | ArrayLike) -> Expression:
    """For ids of shape (batch, *shape), examples of shape (*shape, *row).

    The gradients of a repeated id add in position order.
    """
    return apply(Embedding(table, False, Ids.of(ids)))
