"""A toy format, as an example: JSON lines of `{"x": [...], "y": class number}`."""

import json

import numpy as np

from singa_py.column_names import INPUT, TARGET
from singa_py.data.encoding import Encoding
from singa_py.data.examples import Examples
from singa_py.data.loading import read_splits


class ToyEncoding(Encoding, tag="toy", frozen=True, kw_only=True):
    header: bool

    def read(self, files, need_targets):
        rows = []
        for file in files:
            with file.open() as stream:
                lines = stream.readlines()
            rows += map(json.loads, lines[1:] if self.header else lines)
        columns = {INPUT: np.array([row["x"] for row in rows], np.float32)}
        if need_targets:
            columns[TARGET] = np.array([row["y"] for row in rows], np.int64)
        return Examples.of(columns, files[0])


def load(request, header):
    return read_splits(request, ToyEncoding(header=bool(header)))
