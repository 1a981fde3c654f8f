"""What workers send, by their hosts' byte counters: `python -m benchmarks.cluster.traffic DATA`."""

from collections.abc import Sequence
from pathlib import Path

import click

from benchmarks.cluster.runs import MLP_BYTES, Job, data_folder, fashion, network, over_zeromq
from benchmarks.harness.markdown import heads, row

_UPDATES = 10


def sent_by_workers(job: Job, places: Sequence[int]) -> int:
    """The bytes sent in a whole run, with a server on host 0 and a worker on each of `places`."""
    with network(1 + max(places)) as hosts:
        with over_zeromq(job, hosts[:1], [hosts[place] for place in places]) as run:
            run.finish()
        return sum(host.sent_bytes() for host in hosts[1:])


@click.command()
@data_folder
def main(data: Path) -> None:
    """Train a little on Fashion-MNIST in DATA. Counters include TCP's and CURVE's own bytes."""
    sync = fashion("mlp", data, steps=_UPDATES)
    cases = {"`sync`, 2 workers on 2 hosts": (sync, [1, 2])}
    cases["`sync`, 2 workers on 1 host"] = sync, [1, 1]
    for mode, period in ("async", None), ("local", 1):
        for compression in None, "bfloat16":
            keys = {"mode": mode, "groups": 1, "period": period, "compression": compression}
            job = fashion("mlp", data, steps=_UPDATES, **keys)
            cases[f"`{mode}`, 1 group, {compression or 'float32'}"] = job, [1]
    heads("Case", "MB from workers for an update", "In model sizes")
    for name, (job, places) in cases.items():
        sent = sent_by_workers(job, places) / _UPDATES
        row(name, f"{sent / 1e6:.2f}", f"{sent / MLP_BYTES:.2f}")


if __name__ == "__main__":
    main()
