"""Converts plain Python values and arrays to JSON data and back exactly, with no pickle."""

import base64
import math
from typing import Any

import numpy as np


def pack(value: Any) -> Any:
    """A value that JSON would change becomes an object whose one key names the value's type."""
    match value:
        case np.ndarray() | np.generic():
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [value.dtype.str, list(value.shape), _text(value.tobytes())]}
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case bytes():
            return {"bytes": _text(value)}
        case list():
            return [pack(item) for item in value]
        case tuple():
            return {"tuple": pack(list(value))}
        case dict():
            return {"dict": [[pack(key), pack(entry)] for key, entry in value.items()]}
    return value


def unpack(data: Any) -> Any:
    match data:
        case {"array": [dtype, shape, text]}:
            return np.frombuffer(base64.b64decode(text), dtype).reshape(shape).copy()
        case {"scalar": stored}:
            return unpack({"array": stored})[()]
        case {"float": text}:
            return float(text)
        case {"bytes": text}:
            return base64.b64decode(text)
        case list():
            return [unpack(item) for item in data]
        case {"tuple": items}:
            return tuple(unpack(items))
        case {"dict": pairs}:
            return dict(unpack(pairs))
    return data


def _text(content: bytes) -> str:
    return base64.b64encode(content).decode()
