"""Results as Markdown, with each target beside its figure."""

from collections.abc import Mapping
from statistics import median

from benchmarks.harness.markdown import table
from benchmarks.speed.race import Record
from benchmarks.speed.results import Results, Speeds
from benchmarks.speed.trainers import DDP, JAX, LOCAL, MPI, PYTORCH, ZEROMQ
from benchmarks.speed.workloads import GOALS

_ZEROMQ_NEAR_MPI = {"fashion-cnn": 1 / 1.15, "shakespeare-lstm": 1 / 1.15}
_HALF_THE_MEMORY = dict.fromkeys(["adult", "fashion-mlp", "fashion-cnn", "shakespeare-lstm"], 0.5)
_WARM_SECONDS, _COLD_SECONDS, _HELP_SECONDS = 1.5, 30, 0.3


def figure(value: float | None, least: float | None = None, most: float | None = None) -> str:
    if value is None:
        return "-"
    if (target := least or most) is None:
        return f"{value:.2f}"
    is_met = value >= target if least else value <= target
    return f"{value:.2f} ({target:.2g}{'' if is_met else ', **missed**'})"


def _ratios(speeds: Mapping[str, Speeds]) -> str:
    heads = ["Job", "Local over best PyTorch", "MPI over DDP", "Local over JAX"]
    rows = [
        [
            job,
            figure(x.speed(LOCAL, PYTORCH), GOALS[job].over_pytorch),
            figure(x.speed(MPI, DDP), GOALS[job].over_ddp),
            figure(x.speed(LOCAL, JAX), 1),
            figure(x.speed(ZEROMQ, DDP), 1),
            figure(x.speed(ZEROMQ, MPI), _ZEROMQ_NEAR_MPI.get(job)),
        ]
        for job, x in speeds.items()
    ]
    return table([*heads, "ZeroMQ over DDP", "ZeroMQ over MPI"], rows)


def _times(speeds: Mapping[str, Speeds]) -> str:
    kinds, rows = [LOCAL, MPI, ZEROMQ, PYTORCH, DDP, JAX], []
    for job, x in speeds.items():
        at_peak, local = 1000 * x.multiply_adds / x.peak, x.best_ms(LOCAL)
        share = f"{at_peak / local:.0%}" if local else "-"
        times = [figure(ms) for ms in [*map(x.best_ms, kinds), at_peak]]
        rows.append([job, *times, share, f"{x.peak / 1e9:.0f}"])
    heads = ["Arithmetic at the peak", "Local's share of the peak", "Peak, G multiply-adds/s"]
    return table(["ms a step", *kinds, *heads], rows)


def trainers_table(title: str, records: Mapping[str, Record]) -> str:
    rows = []
    for name, record in records.items():
        if record.failure or not record.losses:
            rows.append([name, "**failed**", "", ""])
            continue
        walls = [turn["wall"] for turn in record.turns]
        phases = [phase for phase in record.turns[0] if phase != "wall"]
        rows.append(
            [
                name,
                f"{median(walls):.2f} ({min(walls):.2f}-{max(walls):.2f})",
                "{:.2f}, {:.2f}".format(*record.losses),
                ", ".join(f"{p} {median(turn[p] for turn in record.turns):.2f}" for p in phases),
            ]
        )
    return table([title, "ms a step: median (least-most)", "Loss: first, last", "Phases"], rows)


def _commands(results: Results) -> str:
    def spread(values: list[float]) -> str:
        return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"

    rows = [
        [
            job,
            f"{x.short_steps:,} and {x.long_steps:,}",
            spread(x.ours_ms),
            f"{spread(x.peer_ms)}, {x.peer}",
            figure(x.speed, GOALS[job].over_pytorch),
            figure(median(x.other_seconds)),
        ]
        for job, x in results.commands.items()
    ]
    heads = ["Whole commands", "Steps", "singa-py, ms a step", "Best PyTorch", "Local over it"]
    return table([*heads, "Seconds to start and end"], rows)


def _starts(results: Results) -> str:
    rows = [
        [job, figure(start.warm, most=_WARM_SECONDS), figure(start.cold, most=_COLD_SECONDS)]
        for job, start in results.starts.items()
    ]
    rows.append(["`--help`", figure(results.help_seconds, most=_HELP_SECONDS), "-"])
    return table(["Seconds to the first step", "Warm cache", "Empty cache"], rows)


def _memory(results: Results) -> str:
    rows = [
        [
            job,
            *(f"{size:.0f}" for size in (x.steps, x.ours, x.ours_ten_times_as_long, x.pytorch)),
            figure(x.ours / x.pytorch, most=_HALF_THE_MEMORY.get(job)),
        ]
        for job, x in results.memory.items()
    ]
    heads = ["Peak MB", "Steps", "singa-py", "Ten times the steps", PYTORCH, "Over PyTorch's"]
    return table(heads, rows)


def markdown(results: Results) -> str:
    parts = [results.machine, "Ratios are of speeds unless they say otherwise; (targets) follow."]
    if results.speeds:
        parts += [_ratios(results.speeds), _times(results.speeds)]
    if results.commands:
        parts.append(_commands(results))
    if results.starts:
        parts.append(_starts(results))
    if results.memory:
        parts.append(_memory(results))
    parts += [trainers_table(job, x.records) for job, x in results.speeds.items()]
    return "\n\n".join(parts) + "\n"
