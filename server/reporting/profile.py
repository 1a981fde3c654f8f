"""`--profile`: each process notes its phases and ops, and the coordinator puts them together."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from singa_py.columns import aligned
from singa_py.kernels.runtime.compiler import Kernel
from singa_py.step.protocol import ProfileData
from singa_py.step.stopwatch import PHASES

_MOST_SPANS = 50_000  # of each process in the trace; the totals go on
_MOST_OPS = 20


class Profiler:
    """One process's, since they were last taken."""

    def __init__(self) -> None:
        self._room, self._loaded = _MOST_SPANS, Kernel.loading_seconds
        self._epoch = time.time() - time.perf_counter()  # hosts share only the time of day
        self._taken = ProfileData({}, [])

    def note(self, name: str, start: float, stop: float) -> None:
        seconds, loading = self._taken.seconds, 0.0
        if name in PHASES:  # the totals leave out what only a first step pays
            loading, self._loaded = Kernel.loading_seconds - self._loaded, Kernel.loading_seconds
        seconds[name] = seconds.get(name, 0.0) + stop - start - loading
        if self._room:
            self._room -= 1
            self._taken.spans.append((name, self._epoch + start, stop - start))

    def take(self) -> ProfileData | None:
        taken, self._taken = self._taken, ProfileData({}, [])
        return taken if taken.seconds else None


class Profile:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._spans: defaultdict[str, list[tuple[str, float, float]]] = defaultdict(list)

    def add(self, process: str, notes: ProfileData) -> None:
        self._seconds[process].update(notes.seconds)
        self._spans[process] += notes.spans

    def tables(self, steps: int) -> Iterator[str]:
        def each_step(seconds: float) -> str:
            return f"{1000 * seconds / max(1, steps):,.3f}"

        rows = [["ms a step", *PHASES]]
        for process, own in sorted(self._seconds.items()):
            rows.append([process, *(each_step(own[phase]) for phase in PHASES)])
        yield from aligned(rows, set(range(1, len(PHASES) + 1)))
        totals = sum(self._seconds.values(), Counter[str]())
        ops = [(name, seconds) for name, seconds in totals.most_common() if name not in PHASES]
        whole, rows = sum(seconds for _, seconds in ops), [["op, in all", "ms a step", "share"]]
        rows += [[name, each_step(x), f"{x / whole:.1%}"] for name, x in ops[:_MOST_OPS]]
        yield from aligned(rows, {1, 2})

    def trace(self) -> bytes:
        """In Chrome's trace event format, with a row of phases and one of ops for each process."""
        first = min((span[1] for spans in self._spans.values() for span in spans), default=0.0)
        events: list[dict[str, object]] = []
        for pid, (process, spans) in enumerate(sorted(self._spans.items())):
            events.append(
                {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": process}}
            )
            for name, start, seconds in spans:
                times = {"ts": round(1e6 * (start - first), 1), "dur": round(1e6 * seconds, 1)}
                row = int(name not in PHASES)
                events.append({"ph": "X", "pid": pid, "tid": row, "name": name, **times})
        return msgspec.json.encode({"traceEvents": events})
