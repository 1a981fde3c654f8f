"""Fits the quantiles between which a `piecewise_linear` layer is straight."""

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.loading import Source
from singa_py.data.normalize import Scaling
from singa_py.data.sample import Sample, sampled
from singa_py.job.building.earlier import Earlier, kept_quantiles
from singa_py.job.spec.schema import Job
from singa_py.nn.table_layers import QUANTILES, PiecewiseLinear
from singa_py.run import digest

_CELLS = 1 << 21
_FEWEST_VALUES = 3  # any function of two values is straight


def add_quantiles(
    job: Job, source: Source, scaling: Scaling | None, earlier: Earlier | None
) -> None:
    """Put them among the data's facts, if a layer needs them and x is a vector of numbers."""
    bins = [x.bins for x in job.model.layers or () if isinstance(x, PiecewiseLinear)]
    x = source.splits["train"].columns.get(INPUT)
    if bins and x is None:  # a table of ids or texts alone
        source.facts[QUANTILES] = [], np.zeros((0, max(bins) + 1), np.float32)
    if not bins or scaling is None or not isinstance(x, np.ndarray) or x.ndim > 2:
        return
    rows = source.encoding.numbers(sampled(x.reshape(len(x), -1), _CELLS))
    shift, scale = scaling.spread(rows.shape[1:])
    with np.errstate(over="ignore"):
        sample = Sample(scaling.clipped((rows.astype(np.float64) - shift) / scale))
    points = max(bins) + 1
    found = {}
    for at in np.flatnonzero(sample.distinct >= _FEWEST_VALUES).tolist():
        ranks = np.arange(points) * (sample.present[at] - 1) // (points - 1)
        found[at] = sample.values[at, ranks].astype(np.float32)
    kept = kept_quantiles(earlier, source.encoding, rows.shape[1], points) if earlier else {}
    positions = sorted(found := found | kept)
    quantiles = np.array([found[at] for at in positions], np.float32).reshape(-1, points)
    source.facts[QUANTILES] = positions, quantiles
    if kept:
        source.fingerprints[QUANTILES] = digest({QUANTILES: quantiles})
