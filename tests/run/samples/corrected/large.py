import numpy as np


def rows(root):
    x = 900_000_000.0 + np.arange(48).reshape(24, 2) * 7 % 200
    return {"train": {"x": x, "y": x[:, :1].astype(np.int64)}}
