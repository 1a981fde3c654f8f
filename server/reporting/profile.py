"""`--profile`: the times of every process's phases and ops, as tables and as a trace."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from singa_py.columns import aligned
from singa_py.step.protocol import ProfileData
from singa_py.step.stopwatch import PHASES

_MOST_OPS = 20


class Profile:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._spans: defaultdict[str, list[tuple[str, float, float]]] = defaultdict(list)

    def add(self, process: str, data: ProfileData) -> None:
        self._seconds[process].update(data.seconds)
        self._spans[process] += data.spans

    def tables(self, steps: int) -> Iterator[str]:
        def ms_per_step(seconds: float) -> str:
            return f"{1000 * seconds / max(1, steps):,.3f}"

        rows = [["ms a step", *PHASES]]
        for process, own in sorted(self._seconds.items()):
            rows.append([process, *(ms_per_step(own[phase]) for phase in PHASES)])
        yield from aligned(rows, set(range(1, len(PHASES) + 1)))
        totals = sum(self._seconds.values(), Counter[str]())
        ops = [(name, seconds) for name, seconds in totals.most_common() if name not in PHASES]
        whole, rows = sum(seconds for _, seconds in ops), [["op, in all", "ms a step", "share"]]
        rows += [[name, ms_per_step(x), f"{x / whole:.1%}"] for name, x in ops[:_MOST_OPS]]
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
