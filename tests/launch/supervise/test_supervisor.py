import json
import os
import socket

import pytest

from singa_py.launch.exits import FAULT, STOPPED_EARLY
from singa_py.launch.specs import ProcessSpec, RunSpec
from singa_py.launch.supervise import supervisor
from singa_py.launch.supervise.supervisor import RESUMES, Restarts
from tests.launch.supervise.scripted import run_script

WAITS = ""


@pytest.fixture
def watch(tmp_path, monkeypatch, capfd):
    """Gives the outcome and the notices. The server coordinates, and workers hold no state."""
    monkeypatch.setattr(supervisor, "stop_gracefully", lambda _: None)  # They are pytest's here.
    monkeypatch.setattr(supervisor, "_LINGER_SECONDS", 0.3)

    def run(restarts=3, may_leave=False, **scripts):
        policy = None if restarts is None else Restarts(restarts)
        with supervisor.Supervisor(run_script, policy) as running:
            for name, script in scripts.items():
                spec = ProcessSpec(
                    RunSpec("", [], str(tmp_path)), script, slot_id=name, may_leave=may_leave
                )
                spec = spec._replace(layout=(1, 1) if name == "server" else None)
                running.start(spec._replace(name=name, holds_state=name == "server"))
            outcome = running.watch()
        return outcome, capfd.readouterr().err.replace("singa-py: ", "").splitlines()

    return run


def test_workers_are_replaced_for_free_while_they_make_progress(watch):
    causes = [f"worker was killed by SIGKILL after step {life + 1}" for life in range(1, 7)]
    deaths = [("worker", cause) for cause in causes]
    outcome, notices = watch(
        restarts=0,
        server=f"reach(1); until(lambda: host.deaths == {deaths}); end('done', 0)",
        worker="reach(life); reach(life + 1); life < 7 and die()",
    )
    assert outcome == 0  # though the last worker never hears of the end
    assert notices == [f"{cause}. Starting another." for cause in causes]


def test_a_worker_that_gets_no_further_is_given_up(watch):
    (status, message), notices = watch(server=WAITS, worker="reach(4); os._exit(life)")
    assert (status, len(notices)) == (1, 4)
    assert message == (
        "worker died with exit status 5 after step 4, and 5 in a row have got no further. "
        f"The first fault: worker died with exit status 1 after step 4. {RESUMES}"
    )


def test_a_server_counts_against_the_restarts_and_the_first_cause_is_kept(watch):
    frozen = "server froze after step 7 (silent for 0.5 s; see cluster.freeze_timeout)"
    script = f"""
if life == 1:
    reach(7, frozen_after=0.5); die(signal.SIGSTOP)
reach(9); until(lambda: host.deaths == [("", {frozen!r})]); die()
"""
    (status, message), notices = watch(restarts=1, server=script, worker=WAITS)
    assert notices == [f"{frozen}. Going back to the last checkpoint (restart 1 of 1)."]
    assert (status, message) == (
        1,
        "server was killed by SIGKILL after step 9, and cluster.max_restarts (1) allows no more. "
        f"The first fault: {frozen}. {RESUMES}",
    )


def test_a_slow_start_and_a_long_computation_are_no_freeze(watch):
    # As a call into a library may, this holds the interpreter and so the heartbeat.
    start = "import ctypes; ctypes.PyDLL(None).sleep(2); reach(1, frozen_after=1)"
    outcome = watch(
        server="reach(1, frozen_after=1); time.sleep(2.5); end('done', 0)", worker=start
    )
    assert outcome == (0, [])


def test_a_process_that_is_stopped_as_it_starts_is_replaced(watch):
    server = "reach(1, frozen_after=1); until(lambda: host.deaths); end('done', 0)"
    outcome, [notice] = watch(server=server, worker="life == 1 and die(signal.SIGSTOP)")
    assert outcome == 0 and notice.startswith("worker froze before its first step")


def test_an_error_is_not_retried_and_outranks_what_others_were_told(watch, tmp_path):
    told = tmp_path / "told"
    report = "control.report('peer_failed', 1, 'disk full')"
    outcome = watch(
        server=f"reach(3); until(Path({str(told)!r}).exists); fail('failed', 1, 'disk full')",
        worker=f"{report}; Path({str(told)!r}).touch(); os._exit(1)",
    )
    assert outcome == ((1, "server after step 3: disk full"), [])
    assert watch(worker="end('peer_failed', 1, 'disk full')") == (
        (1, "the job failed: disk full"),
        [],
    )


def test_a_dropped_worker_is_not_replaced(watch, tmp_path):
    dropped = "fail('dropped', 1, 'computes wrongly')"
    assert watch(worker=dropped) == ((1, "worker: computes wrongly"), [])
    assert (tmp_path / "worker").read_text() == "x"


def test_without_restarts_a_death_is_a_fault(watch):
    assert watch(None, rank="die()") == (
        (FAULT, "rank was killed by SIGKILL before its first step"),
        [],
    )


def test_a_signal_before_training_ends_all_unless_the_child_may_leave(watch):
    signalled = "control.signalled = True"
    assert watch(server="", worker=signalled) == (STOPPED_EARLY, [])
    left = (75, "left the job on a signal. The job goes on.")
    assert watch(may_leave=True, one=signalled, two=signalled) == (left, [])


def test_the_process_list_of_another_run_stays(watch, tmp_path):
    theirs = json.dumps([{"host": socket.gethostname(), "pid": os.getpid()}])
    (tmp_path / "processes.json").write_text(theirs)
    assert watch(server="end('done', 75)") == (75, [])
    assert (tmp_path / "processes.json").read_text() == theirs
