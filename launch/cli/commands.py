"""The `singa-py` command. It imports nothing heavy, so that --help answers at once."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from singa_py.launch.api import load
from singa_py.launch.exits import (
    Failure,
    describe,
    escape_unprintable_output,
    print_failure,
    run_command,
    start_no_blas_threads,
)
from singa_py.launch.mpi import find_mpirun
from singa_py.launch.specs import NetworkFlags, RunSpec, SweepSpec, default_out
from singa_py.launch.supervise.discovery import names_folder
from singa_py.launch.train import (
    branch_overrides,
    cluster_overrides,
    import_for_cli,
    run_from_cli,
    serve,
    work,
)

EXAMPLE_JOB = Path(__file__).parents[2] / "configs" / "digits.toml"
_TASKS = ("classification", "regression", "text", "classify", "regress", "embed", "generate")
_PATH = click.Path(path_type=Path, readable=False)

_output = functools.partial(click.option, "-o", "--out", type=_PATH)
_run_folder = click.argument("run", type=_PATH)
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_job = click.argument("job", type=_PATH, default=EXAMPLE_JOB)
_overrides = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a key of the job, as in data.header=true. May be repeated.",
)
_out = click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="The run folder.  [default: runs/<name of JOB, or of a job.conf's folder>]",
)
_from = click.option(
    "--from",
    "parent",
    metavar="RUN[@STEP]",
    help="Make a branch: go on from this run's newest checkpoint, or from that of STEP.",
)
_workers = click.option("--workers", type=int, metavar="N", help="Worker processes.  [default: 1]")
_threads = click.option(
    "--threads", type=int, metavar="N", help="Threads per process.  [default: share the cores]"
)
_device = click.option(
    "--device", metavar="DEVICE", help="Where workers compute: cpu or gpu(N).  [default: cpu]"
)
_servers = click.option(
    "--servers",
    type=int,
    metavar="N",
    help="Dedicated parameter servers; with 0, each worker hosts a shard.  [default: 0]",
)
_key = click.option(
    "--key", metavar="FILE", help="The job's key, from `singa-py keygen`. Needed between hosts."
)
_advertise = click.option(
    "--advertise", metavar="ADDRESS", help="The address that peers use, if not that of --bind."
)
_job_to_join = click.argument("job", type=_PATH, required=False)


def _run_spec(
    job: Path, out: Path | None, overrides: Sequence[str], parent: str | None = None, **cluster: Any
) -> RunSpec:
    changes = [*overrides, *branch_overrides(parent), *cluster_overrides(**cluster)]
    return RunSpec(str(job), changes, str(out or default_out(job)))


def _run_spec_to_join(
    job: Path | None, join: str, overrides: Sequence[str], **keys: Any
) -> RunSpec:
    job = job or (Path(join, "job.toml") if names_folder(join) else EXAMPLE_JOB)
    return _run_spec(job, None, overrides, **keys)._replace(out="")


class _Printing(click.Command):
    """A command whose function returns the text to print. An exception becomes one message."""

    def invoke(self, ctx: click.Context) -> int:
        try:
            print(super().invoke(ctx), flush=True)
        except click.ClickException:
            raise
        except Exception as error:
            print_failure(failure := describe(error))
            return failure.status
        return 0


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="singa-py", message="%(prog)s %(version)s")
def _commands() -> None:
    """Data-parallel training on CPUs that gives the same bits on any layout."""


@_commands.command("train")
@_job
@_out
@_from
@_workers
@_threads
@_device
@_servers
@click.option(
    "--bind", metavar="ADDRESS", help="Listen here, so that other hosts' workers can join."
)
@_key
@click.option(
    "--profile", is_flag=True, help="Print the time by phase and op, and write a Chrome trace."
)
@click.option("--after-fault", hidden=True)
@_overrides
def _train(bind: str | None, key: str | None, after_fault: str | None, **flags: Any) -> int:
    """Train JOB, a TOML job or a job.conf of SINGA. Without JOB, train an example on digits.

    Run the same command again to resume, or with more epochs or steps to train on. --workers,
    --threads, --device and --servers never change the result. Under mpirun, the ranks are the
    workers and servers.

    Exit status: 0 done, 2 bad job or data, 1 failed, 75 stopped by a signal and resumable.
    """
    if flags.pop("profile"):
        flags["overrides"] += ("cluster.profile=true",)
    run_spec, mpirun = _run_spec(**flags)._replace(after_fault=after_fault), find_mpirun()
    network = None if bind is None and key is None else NetworkFlags(bind, key_file=key)
    return run_command(
        lambda: run_from_cli(run_spec, mpirun, network), mpirun, after_fault is not None
    )


@_commands.command("sweep")
@_job
@click.option(
    "--out",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="The folder for the trials and the results.  [default: runs/<name of JOB>-sweep]",
)
@click.option(
    "--try",
    "tries",
    multiple=True,
    metavar="KEY=A,B",
    help="Values to try for a key of the job. Repeat it to try every combination.",
)
@click.option(
    "--seeds",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Train each setting with N seeds, from the job's own on.  [default: 1]",
)
@click.option("--folds", type=click.IntRange(2), metavar="K", help="Cross-validate on K folds.")
@click.option(
    "--halving", is_flag=True, help="Train in rounds, and drop the worse half after each."
)
@click.option(
    "--metric",
    metavar="NAME",
    help="The validation score that chooses.  [default: that of early stopping, or else loss]",
)
@click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="Threads per trial. With more, fewer trials run at once.  [default: share the cores]",
)
@_overrides
def _sweep(
    job: Path, out: Path | None, overrides: Sequence[str], tries: Sequence[str], **flags: Any
) -> int:
    """Train variations of JOB side by side, and compare them by validation.

    Each trial is an ordinary run folder under DIR. Run the same command again to resume.

    Exit status: as for train. Failed trials are listed, and give an error only if all fail.
    """
    if find_mpirun():
        raise click.UsageError("a sweep shares out one machine's cores. Run it without mpirun.")
    folder = str(out or f"{default_out(job)}-sweep")
    spec = SweepSpec(str(job), list(overrides), folder, list(tries), **flags)

    def run_sweep() -> int | Failure:
        import_for_cli("singa_py.launch.sweep.command")
        from singa_py.launch.sweep.command import sweep

        return sweep(spec)

    return run_command(run_sweep)


@_commands.command("mpirun")
@_job
@click.option(
    "-n", "-np", "ranks", type=click.IntRange(1), required=True, metavar="N", help="MPI ranks."
)
@click.option(
    "--hostfile",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    help="The hosts, in the format of your MPI.",
)
@_out
@_from
@click.option("--workers", type=int, hidden=True)
@_threads
@_device
@_servers
@_overrides
def _mpirun(ranks: int, hostfile: Path | None, **flags: Any) -> int:
    """Train JOB on MPI ranks, and start them again if one dies or freezes.

    It finds mpiexec, and gives it the flags that MPICH or Open MPI needs. MPIEXEC may name
    another launcher, and MPIEXEC_FLAGS more flags. Exit status: as for train.
    """
    from singa_py.launch.supervise.mpirun import mpirun

    return run_command(lambda: mpirun(_run_spec(**flags), ranks, hostfile))


@_commands.command("server")
@_job_to_join
@_out
@_from
@click.option(
    "--bind",
    metavar="ADDRESS",
    help="HOST:PORT to listen on; HOST may be an interface.  [default: a free port on loopback, or "
    "with --join on the interface that leads there]",
)
@click.option("--servers", type=click.IntRange(1), metavar="N", help="Total servers.  [default: 1]")
@click.option("--workers", type=int, metavar="N", help="Workers to wait for before step 1.")
@click.option("--join", metavar="ADDRESS", help="Join the first server, at this address.")
@_advertise
@_key
@_threads
@_overrides
def _server(
    job: Path | None, bind: str | None, advertise: str | None, join: str | None, key: str | None,
    **flags: Any,
) -> int:  # fmt: skip
    """Hold the parameters of JOB, for workers that join from anywhere, in any order.

    The first server keeps the run folder. Exit status: as for train.
    """
    if join is None:
        run_spec = _run_spec(job or EXAMPLE_JOB, **flags)
    elif any(flags.pop(name) is not None for name in ("out", "servers", "workers")):
        raise click.UsageError("--out, --servers and --workers are for the first server alone.")
    else:
        run_spec = _run_spec_to_join(job, join, **flags)
    return run_command(lambda: serve(run_spec, NetworkFlags(bind, advertise, join, key)))


@_commands.command("worker")
@_job_to_join
@click.option(
    "--join",
    required=True,
    metavar="ADDRESS",
    help="The first server's HOST:PORT, or the run folder of a job that is running.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 4096),
    default=1,
    metavar="N",
    help="Worker processes.  [default: 1]",
)
@_threads
@_device
@click.option("--preemptible", is_flag=True, help="On a signal, leave the job and do not stop it.")
@click.option(
    "--bind",
    metavar="ADDRESS",
    help="Where to listen.  [default: a free port on the interface that leads to the server]",
)
@_advertise
@_key
@_overrides
def _worker(
    bind: str | None, advertise: str | None, key: str | None, workers: int, preemptible: bool,
    **flags: Any,
) -> int:  # fmt: skip
    """Add workers to a running `server` or `train`, which must have the same JOB and data.

    When --join names a run folder, JOB defaults to the one in it. A signal saves and stops the
    whole job, unless --preemptible is given. Exit status: as for train.
    """
    network = NetworkFlags(bind, advertise, flags["join"], key)
    return run_command(lambda: work(_run_spec_to_join(**flags), network, workers, preemptible))


@_commands.command("keygen", cls=_Printing)
@click.argument("file", type=_PATH)
def _keygen(file: Path) -> str:
    """Write a new key to FILE. Anyone who has the key can join the job and read its traffic."""
    from singa_py.comm.keys import make_key

    make_key(file)
    return f"wrote {file}. Copy it to every host, and give it to every command with --key."


@_commands.command("init", cls=_Printing)
@click.argument("data")
@click.option(
    "--target",
    metavar="COLUMN",
    multiple=True,
    help="The column to predict, by name or position. Repeat it for several.",
)
@click.option(
    "--text",
    "texts",
    metavar="COLUMN",
    multiple=True,
    help="Fine-tune a pretrained model on this column's texts or chats. Repeat it for pairs.",
)
@click.option(
    "--pretrained",
    metavar="NAME",
    help="The model to fine-tune, on the hub or in a folder.  [default with --text: a small one]",
)
@click.option(
    "--task",
    type=click.Choice(_TASKS, case_sensitive=False),
    metavar="TASK",
    help="classify (or classification), regress (or regression), text, or with a pretrained model "
    "embed or generate.  [default: what the data looks like]",
)
@click.option(
    "--validation-share", type=float, metavar="SHARE", help="Of the rows, to validate on."
)
@click.option("--group", metavar="COLUMN", help="Keep rows with one value of it in one split.")
@click.option("--time", metavar="COLUMN", help="Hold out the rows that are latest in it.")
@click.option("--weight", metavar="COLUMN", help="How much each row counts.")
@click.option("--sheet", metavar="NAME", help="A workbook's sheet, by name or position.")
@click.option("--pictures", metavar="COLUMN", help="The column that names picture files.")
@_output(default="job.toml", show_default=True, metavar="JOB", help="The job file to write.")
@_overrides
def _init(
    data: str, target: Sequence[str], texts: Sequence[str], pretrained: str | None, task: Any,
    out: Path, overrides: Sequence[str], **keys: Any,
) -> str:  # fmt: skip
    """Write a job that trains on DATA: a table, a folder of pictures, a LIBSVM file or a text."""
    from singa_py.job.tools import starter, tuning_starter
    from singa_py.job.tools.toml_text import inline

    stated = [f"data.{key}={inline(x).as_string()}" for key, x in keys.items() if x is not None]
    stated += overrides
    task = {"classify": "classification", "regress": "regression"}.get(task, task)
    is_tuning = texts or pretrained or task in ("embed", "generate")
    if is_tuning or (not target and not task and tuning_starter.has_chats(data)):
        return tuning_starter.write_job(data, texts, target, pretrained, task, out, stated)
    return starter.write_job(data, target, task, out, stated)


@_commands.command("check", cls=_Printing)
@_job
@_overrides
def _check(job: Path, overrides: Sequence[str]) -> str:
    """Check JOB and its data, and print each layer's shape, parameters and operations."""
    from singa_py.launch.cli.inspection import check

    return check(job, overrides)


@_commands.command("graph", cls=_Printing)
@_job
@_overrides
def _graph(job: Path, overrides: Sequence[str]) -> str:
    """Write the computation graph of JOB's first examples to standard output, as Graphviz DOT."""
    from singa_py.launch.cli.inspection import dot

    return dot(job, overrides)


@_commands.command("convert", cls=_Printing)
@click.argument("sources", metavar="JOB.conf | DATA...", nargs=-1, required=True)
@_output(required=True, metavar="FILE", help="JOB.toml, or FILE.bin.")
@_overrides
@click.option("--mean", type=_PATH, metavar="FILE", help="Also write the mean image's record here.")
@click.option(
    "--split",
    type=click.Choice(["train", "validation", "test"]),
    help="Which split to read, if the .npz file has several.",
)
@click.option(
    "--classes",
    type=_PATH,
    metavar="FILE",
    help="A picture folder's classes, one per line. It is written if it does not exist.  "
    "[default: classes.txt beside FILE.bin]",
)
@click.option(
    "--resize", type=click.IntRange(1, 2**14), metavar="N", help="Stretch pictures to N by N."
)
@click.option(
    "--shuffle/--no-shuffle", default=None, help="[default: shuffle what is sorted by class]"
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", help="The shuffle's seed.")
def _convert(sources: Sequence[str], out: Path, overrides: Sequence[str], **flags: Any) -> str:
    """Write SINGA's JOB.conf as a TOML job, or labelled images as a KVFile for such a job.

    DATA is a picture folder, CIFAR batches, an .npz file, or IMAGES LABELS as IDX or .npy files.
    --set is for a job, and the other options are for DATA.
    """
    given = {name: value for name, value in flags.items() if value is not None}
    if out.suffix == ".toml" or sources[0].endswith(".conf"):
        if given or sources[1:] or out.suffix == ".bin":
            raise click.UsageError(
                "convert one job at a time, with no flags for data, as in: JOB.conf -o JOB.toml"
            )
        from singa_py.launch.cli.convert import convert_job

        return convert_job(Path(sources[0]), out, overrides)
    if overrides:
        raise click.UsageError("--set is for a job, as in: JOB.conf -o JOB.toml --set seed=1")
    from singa_py.job.tools.conversion import convert_data

    return convert_data(sources, out, **given)


@_commands.command("eval", cls=_Printing)
@_run_folder
@click.argument("data", nargs=-1)
@click.option("--top-k", default=5, show_default=True, metavar="K", help="The K of top-k accuracy.")
@_json
@_overrides
def _eval(
    run: Path, data: Sequence[str], top_k: int, as_json: bool, overrides: Sequence[str]
) -> str:
    """Measure the model in the folder RUN on DATA, or on the set that its job held out.

    Here and in predict, sample and export, a run that has not finished gives its newest checkpoint,
    and RUN@STEP that of one step.
    """
    from singa_py.use.output import format_metrics

    metrics = load(run, overrides=overrides).evaluate([*map(Path, data)] or None, top_k=top_k)
    return format_metrics(metrics, as_json)


@_commands.command("predict", cls=_Printing)
@_run_folder
@click.argument("data", nargs=-1, required=True)
@_output(required=True, metavar="FILE", help="The CSV to write.")
@click.option(
    "--keep",
    multiple=True,
    metavar="COLUMN",
    help="Copy this column of DATA, such as an id, into the output. May be repeated.",
)
@click.option(
    "--layer",
    metavar="NAME",
    help="Write the values of the layer with this name or position instead. FILE may then be .npy.",
)
@_overrides
def _predict(
    run: Path,
    data: Sequence[str],
    out: Path,
    keep: Sequence[str],
    layer: str | None,
    overrides: Sequence[str],
) -> str:
    """Write a row for each example of DATA, with what the model in the folder RUN predicts."""
    from singa_py.use.output import write_predictions

    return write_predictions(load(run, overrides=overrides), list(data), out, keep, layer)


@_commands.command("sample", cls=_Printing)
@_run_folder
@click.option("--prompt", default="", help="The text to continue, or to answer.")
@click.option(
    "--length", default=500, show_default=True, help="Characters to add, or the most tokens."
)
@click.option("--temperature", default=1.0, show_default=True, help="0 takes the likeliest.")
@click.option("--top-k", type=int, metavar="K", help="Draw from the K likeliest.")
@click.option("--seed", default=0, show_default=True, help="The same seed gives the same text.")
@_overrides
def _sample(run: Path, overrides: Sequence[str], **settings: Any) -> str:
    """Print text from the text model in the folder RUN, or a pretrained model's answer."""
    for piece in load(run, overrides=overrides).stream(**settings):
        print(piece, end="", flush=True)
    return ""


@_commands.command("export", cls=_Printing)
@_run_folder
@click.argument("file", type=_PATH)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["onnx", "transformers", "peft", "sentence-transformers"]),
    default="onnx",
    show_default=True,
    help="The others are for a pretrained model, and write a folder that this library loads.",
)
@_overrides
def _export(run: Path, file: Path, kind: str, overrides: Sequence[str]) -> str:
    """Write the model in the folder RUN to FILE, by default as ONNX with a free batch axis."""
    from singa_py.export.command import export

    return export(run, file, kind, overrides)


@_commands.command("report", cls=_Printing)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@_output(
    type=click.Path(path_type=Path, dir_okay=False),
    default="report.html",
    show_default=True,
    help="The page to write.",
)
@click.option(
    "--tensorboard",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="Also write each run's metrics here, as TensorBoard events.",
)
def _report(runs: tuple[Path, ...], out: Path, tensorboard: Path | None) -> str:
    """Write one HTML page with the results, curves, model and timings of each run folder RUN."""
    from singa_py.launch.cli.inspection import report

    return report(runs, out, tensorboard)


@_commands.command("status", cls=_Printing)
@_run_folder
@_json
def _status(run: Path, as_json: bool) -> str:
    """Print the step of the run in the folder RUN, its processes' health and speed, and faults."""
    from singa_py.launch.cli.status import status

    return status(run, as_json)


@_commands.command("diff")
@click.argument("runs", metavar="RUN RUN", nargs=2, type=_PATH)
def _diff(runs: tuple[Path, Path]) -> int:
    """Name the first step and tensor in which two runs differ, and what differs in their jobs.

    Exit status: 0 the same, 1 different, 2 an error.
    """
    from singa_py.launch.cli.diff import ERROR, diff

    try:
        return diff(runs, lambda line: print(line, flush=True))
    except Exception as error:
        print_failure(describe(error))
        return ERROR


@_commands.command("replay")
@_run_folder
@click.option(
    "--from",
    "start",
    type=click.IntRange(0),
    default=0,
    metavar="STEP",
    help="The checkpoint to start from.  [default: the beginning]",
)
@click.option(
    "--to",
    "end",
    type=click.IntRange(1),
    metavar="STEP",
    help="The checkpoint to reach.  [default: the result, or else the last checkpoint]",
)
@_workers
@_threads
@_servers
@_overrides
def _replay(
    run: Path, start: int, end: int | None, overrides: Sequence[str], **cluster: int | None
) -> int:
    """Train the run in the folder RUN again, in a temporary folder, and compare the results.

    Exit status: 0 the same, 1 different or failed, 2 cannot be replayed, 75 stopped by a signal.
    """
    changes, mpirun = [*overrides, *cluster_overrides(**cluster)], find_mpirun()

    def check() -> int | Failure:
        from singa_py.launch.cli.replay import replay

        return replay(run, start, end, changes, mpirun)

    return run_command(check, mpirun)


@_commands.command("schema", cls=_Printing)
def _schema() -> str:
    """Print the JSON Schema of job files, for editors."""
    from singa_py.job.tools.json_schema import schema_text

    return schema_text()


def main() -> None:
    if sys.getfilesystemencoding() == "ascii" and os.environ.get("PYTHONUTF8") != "1":
        # An ASCII locale garbles the accents in arguments. Only a new interpreter can use UTF-8.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONUTF8": "1"})
    escape_unprintable_output()
    start_no_blas_threads()
    try:
        sys.exit(_commands(prog_name="singa-py", standalone_mode=False))
    except click.ClickException as error:
        mpirun = find_mpirun()
        if mpirun:
            mpirun.defer_to_rank_zero()
        error.show()
        if mpirun:
            mpirun.abort(error.exit_code)
        sys.exit(error.exit_code)
