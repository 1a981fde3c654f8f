"""Checks and extrapolates the cost model: `python -m benchmarks.cluster.scaling DATA`."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.cluster.calibration import GRAINS, calibrate
from benchmarks.cluster.cost_model import Cluster, Costs, Mode, estimate
from benchmarks.cluster.runs import cores, data_folder, fashion, network, over_zeromq
from benchmarks.harness.markdown import heads, row

_WITH_ADAM = 2.5  # a change in bfloat16, and two states in float32
_SYNC = Mode("sync", GRAINS)
_POINTS = [
    (_SYNC, Cluster(1, 1, 100)),
    (_SYNC, Cluster(2, 2, 100)),
    (_SYNC, Cluster(3, 1, 400)),
    (_SYNC, Cluster(4, 2, 200)),
    (_SYNC, Cluster(8, 2, 200)),
    (Mode("stale", GRAINS, staleness=1), Cluster(4, 2, 200)),
    (Mode("async", GRAINS, groups=4), Cluster(4, 1, 100)),
    (Mode("local", GRAINS, groups=4, period=25, sent=_WITH_ADAM), Cluster(4, 2, 200)),
]
_WORKERS = 4, 16, 64, 256, 1024
_MODES: dict[str, Callable[[int], Mode]] = {
    "`sync`, one batch": lambda _: _SYNC,
    "`sync`": lambda workers: Mode("sync", GRAINS * workers),
    "`stale`": lambda workers: Mode("stale", GRAINS * workers, staleness=1),
    "`async`": lambda workers: Mode("async", GRAINS, groups=workers),
    "`local`, period 25": lambda n: Mode("local", GRAINS, groups=n, period=25, sent=_WITH_ADAM),
    "`local`, period 500": lambda n: Mode("local", GRAINS, groups=n, period=500, sent=_WITH_ADAM),
}


def measure(data: Path, mode: Mode, cluster: Cluster) -> float:
    """The seconds of a step, over several windows that follow the first."""
    window = mode.groups * mode.period if mode.groups > 1 else 2
    job = fashion("mlp" if mode.name == "sync" else mode.name, data, log_every=window)
    with (
        network(cluster.servers + cluster.workers, cluster.megabits) as hosts,
        over_zeromq(job, hosts[: cluster.servers], hosts[cluster.servers :]) as run,
    ):
        run.until_lines(4 if mode.name == "local" else 6)
        first, *rest = run.folder.metrics
    seconds: float = sum(line["seconds"]["wall"] for line in rest)
    return seconds / int(rest[-1]["step"] - first["step"])


def check(data: Path, costs: Costs) -> None:
    heads("Mode", "Workers", "Servers", "Mbit/s", "Step, ms", "Model, ms", "Error")
    for mode, cluster in _POINTS:
        real = measure(data, mode, cluster)
        model = estimate(costs, replace(cluster, cores=cores()), mode).seconds
        times = f"{1e3 * real:.1f}", f"{1e3 * model:.1f}", f"{model / real - 1:+.0%}"
        row(f"`{mode.name}`", cluster.workers, cluster.servers, cluster.megabits, *times)


def project(costs: Costs, megabits: float) -> None:
    """Each cell is examples a second over one process's, with the best number of servers."""
    heads("Modelled speed-up (servers, limit)", *(f"{count:,} workers" for count in _WORKERS))
    for name, mode_of in _MODES.items():
        cells = []
        for workers in _WORKERS:
            mode, counts = mode_of(workers), [0, *(2**i for i in range(workers.bit_length()))]
            options = {n: estimate(costs, Cluster(workers, n, megabits), mode) for n in counts}
            servers = min(options, key=lambda n: options[n].seconds)
            seconds, limit = options[servers]
            alone = mode.grains * (costs.grain + costs.update / GRAINS)
            limit = "grains" if workers > mode.grains * mode.groups else limit
            cells.append(f"{alone / seconds:.1f} ({servers}, {limit})")
        row(name, *cells)


@click.command(context_settings={"show_default": True})
@data_folder
@click.option("--megabits", type=click.FloatRange(1), default=10_000, help="Of modelled links.")
@click.option("--check/--no-check", "checks", default=True, help="Compare with measured steps.")
def main(data: Path, megabits: float, checks: bool) -> None:
    """Calibrate on Fashion-MNIST in DATA, over ZeroMQ with a key. Leave the machine idle."""
    costs = calibrate(data)
    names = "A grain", "An update", "An exchange", "Scheduling", "A megabyte"
    heads("Measured, µs of a core", *names)
    each = costs.grain, costs.update, costs.exchange, costs.scheduling, 1e6 * costs.byte
    row("", *(f"{1e6 * seconds:,.0f}" for seconds in each))
    if checks:
        print()
        check(data, costs)
    print(f"\nA model of fashion-mlp.toml on links of {megabits:,.0f} Mbit/s:\n")
    project(costs, megabits)
    print("\nThe same, with 100 times the arithmetic for each parameter:\n")
    project(replace(costs, grain=100 * costs.grain), megabits)


if __name__ == "__main__":
    main()
