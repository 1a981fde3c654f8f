"""NumPy views as tables of offsets, so that one kernel reads any layout and stays in bounds."""

import functools

import numpy as np


@functools.lru_cache(maxsize=1024)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...], spare: int) -> np.ndarray:
    table = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        table = np.add.outer(table, np.arange(size, dtype=np.int64) * (stride // 4)).ravel()
    table = np.concatenate([table, table[-1:].repeat(spare)])
    table.flags.writeable = False
    return table


def offsets(floats: np.ndarray, axes: slice, spare: int = 0) -> np.ndarray:
    """The offset of each position over `axes`, row-major, then `spare` copies of the last one."""
    return _offsets(floats.shape[axes], floats.strides[axes], spare)


def step(floats: np.ndarray, axis: int) -> int:
    """The stride of an axis in elements, or 1 if the axis has a single element."""
    return floats.strides[axis] // floats.itemsize if floats.shape[axis] > 1 else 1


def broadcast(x: np.ndarray | float, shape: tuple[int, ...]) -> np.ndarray:
    array = x if isinstance(x, np.ndarray) else np.array(x, np.float32)
    return array if array.shape == shape else np.broadcast_to(array, shape)


def memory_order(array: np.ndarray) -> list[int]:
    """The axes from the outermost in memory to the innermost."""
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def merge_axes(*arrays: np.ndarray) -> list[np.ndarray]:
    """Views of equally shaped arrays, in the memory order of the first, with the fewest axes."""
    if contiguous(*arrays):
        return [array.reshape(-1) for array in arrays]
    order = memory_order(arrays[0])
    arrays = tuple(array.transpose(order) for array in arrays)
    shape: list[int] = []
    previous = 0
    for axis, size in enumerate(arrays[0].shape):
        if size == 1:
            continue
        if shape and all(a.strides[previous] == a.strides[axis] * size for a in arrays):
            shape[-1] *= size
        else:
            shape.append(size)
        previous = axis
    return [array.reshape(shape or [1]) for array in arrays]


def require(condition: bool, kernel: str, *arrays: np.ndarray) -> None:
    """Raise unless `condition` holds. Kernels check no index, so their callers check the arrays."""
    if not condition:
        layouts = ", ".join(f"{array.shape} by {array.strides}" for array in arrays)
        raise ValueError(f"{kernel} cannot work on arrays of {layouts}")


def contiguous(*arrays: np.ndarray) -> bool:
    return all(array.flags.c_contiguous for array in arrays)
