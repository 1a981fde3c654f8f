import os
import signal
import subprocess
import time

from tests.training.harness import EXAMPLE, LOCAL, Layout, Run, fail, train

ENDLESS = ["--set=train.steps=100000000", "--set=train.checkpoint_every=50"]


def test_a_second_ctrl_c_ends_a_job_with_a_frozen_worker(tmp_path):
    with Run(EXAMPLE, tmp_path, Layout(workers=2), *ENDLESS) as run:
        run.until_checkpoint()
        os.kill(run.pids["worker 1"], signal.SIGSTOP)
        run.process.send_signal(signal.SIGINT)
        time.sleep(1.5)
        run.process.send_signal(signal.SIGINT)
        status, (message,) = run.finish()
    assert (status, message[:26]) == (75, "singa-py: stopped at once.")


def test_a_signal_still_gives_75_when_the_reader_of_the_output_is_gone(tmp_path):
    reader, writer = os.pipe()
    with Run(EXAMPLE, tmp_path, LOCAL, *ENDLESS, stdout=writer) as run:
        os.close(writer)
        run.until_checkpoint()
        run.process.send_signal(signal.SIGINT)
        os.close(reader)
        assert run.finish() == (75, [])


def test_a_closed_terminal_saves_the_run(tmp_path):
    terminal, screen = os.openpty()
    with Run(EXAMPLE, tmp_path, LOCAL, ENDLESS[0], stdout=screen, env={"TERM": "xterm"}) as run:
        os.close(screen)
        while b"loss" not in os.read(terminal, 1 << 16):
            pass
        os.close(terminal)
        time.sleep(0.6)  # The bar may well be drawn again before the shell passes the hang-up on.
        run.process.send_signal(signal.SIGHUP)
        assert run.finish() == (75, [])
    assert run.checkpoints


def test_training_needs_no_standard_output(tmp_path):
    command = [*LOCAL.command(), "--out", tmp_path, "--set=train.steps=2"]
    subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], check=True)
    assert (tmp_path / "result.json").exists()


def test_a_model_that_overflows_on_the_test_set_is_a_failure(tmp_path):
    flags = ["--set=train.steps=1", '--set=updater={type="sgd", lr=1e30}']
    status, message = fail(EXAMPLE, tmp_path, LOCAL, *flags)
    assert status == 1 and "step 1: the loss on the test set is" in message
    assert not (tmp_path / "result.json").exists()


def test_a_runs_own_job_file_runs_on_another_layout_and_says_when_epochs_lose(tmp_path):
    first = train(EXAMPLE, tmp_path / "a", Layout(workers=2), "--set=train.epochs=1")
    layout = Layout(workers=3, mpi=True)
    again = train(tmp_path / "a/job.toml", tmp_path / "b", layout, "--set=train.epochs=5")
    assert again.result == first.result
    assert "train.epochs has no effect" in again.stdout
