"""Where a result is to live."""

import re
from dataclasses import dataclass

from singa_py.random.arguments import whole

_DEVICE_TYPES = ("cpu", "cpu_pinned", "gpu")


@dataclass(frozen=True)
class Context:
    """A device, written as in `cpu(0)`. Every CPU context is the same memory."""

    device_type: str
    device_id: int = 0

    def __post_init__(self) -> None:
        if self.device_type not in _DEVICE_TYPES:
            raise ValueError(f"a device is cpu, cpu_pinned or gpu, not {self.device_type!r}")
        whole("a device's number", self.device_id, 0, 2**31 - 1)

    def __str__(self) -> str:
        return f"{self.device_type}({self.device_id})"


def cpu(device_id: int = 0) -> Context:
    """Main memory."""
    return Context("cpu", device_id)


def cpu_pinned(device_id: int = 0) -> Context:
    """Main memory too: with no GPU to copy to, nothing needs pinning."""
    return Context("cpu_pinned", device_id)


def gpu(device_id: int = 0) -> Context:
    """A GPU. None is available, so a call that is given one refuses it."""
    return Context("gpu", device_id)


def require_available(ctx: Context | str) -> None:
    if not isinstance(ctx, Context):
        parts = re.fullmatch(r"(\w+)\(([0-9]+)\)", ctx) if isinstance(ctx, str) else None
        if not parts:
            raise ValueError(f"ctx is cpu(n), cpu_pinned(n) or gpu(n), not {ctx!r}")
        ctx = Context(parts[1], int(parts[2]))
    if ctx.device_type == "gpu":
        raise ValueError(f"{ctx} is not available: singa-py runs on CPUs")
