"""The commands, run folders and tables that all benchmarks share."""

import signal
import sys

import psutil
import pytest

from benchmarks.harness.command import BenchmarkError, Command, wait_for
from benchmarks.harness.markdown import heads, row
from benchmarks.harness.run_folder import Folder
from benchmarks.harness.running import Run


def test_a_pause_reaches_children_and_the_end_reaches_orphans():
    with Command("sh", "-c", "sleep 60 & echo $!; wait") as command:
        child = psutil.Process(int(wait_for("the child", lambda: command.output)))
        command.send(signal.SIGSTOP)
        wait_for("the pause", lambda: child.status() == psutil.STATUS_STOPPED)
        command.send(signal.SIGCONT)
        wait_for("its end", lambda: child.status() != psutil.STATUS_STOPPED)
        command.process.kill()
        command.process.wait()
        wait_for("the orphan", lambda: command.pids() == [child.pid])
    wait_for("the orphan to end", lambda: not command.pids(), timeout=30)


def test_one_failed_command_ends_the_wait_for_a_run(tmp_path):
    commands = [["sleep", "60"], [sys.executable, "-c", "raise SystemExit('no room')"]]
    with (
        pytest.raises(BenchmarkError, match=r"(?s)before line 1.*still runs.*status 1:\nno room"),
        Run(lambda _: commands, within=tmp_path) as run,
    ):
        run.until_lines(1)
    assert [command.process.returncode for command in run.commands] == [-signal.SIGKILL, 1]
    assert not any(tmp_path.iterdir())


def test_a_line_counts_once_it_is_whole(tmp_path):
    folder = Folder(tmp_path)
    assert (folder.metrics, folder.line_count, folder.step, folder.pids) == ([], 0, 0, {})
    (tmp_path / "metrics.jsonl").write_text('{"step": 5}\n{"step": 10')
    assert (folder.metrics, folder.line_count, folder.step) == ([{"step": 5}], 1, 5)


def test_a_table_is_printed_row_by_row(capsys):
    heads("Fault", "Count", right=[1])
    row("", 3)
    assert capsys.readouterr().out == "| Fault | Count |\n|---|---:|\n|  | 3 |\n"
