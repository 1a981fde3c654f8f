"""What each fault costs in simulated time, and how the run speaks of it."""

import dataclasses
import re
import socket
from functools import partial

import pytest

from singa_py.errors import JobError, PeerLost, RunError, StoppedUnsaved
from singa_py.server import links
from singa_py.step.layout import Layout, Slot
from singa_py.step.protocol import Departed, Introduction, Push, Welcome
from tests.simulation.folder import Folder
from tests.simulation.jobs import outcome, tiny_job
from tests.simulation.world import World, run_alone

HOST = socket.gethostname()


def long_job(steps=60, **cluster):
    return tiny_job("dense", "sync", 16, steps, cluster)


def process(world, name):
    return next(x for x in world.live if f"{x.slot.role} {x.slot.number}" == name)


def make_wrong(world, name):
    process(world, name).flips_bits = True


def after_step(world, step, action):
    def poll():
        if world.folder.trail and world.folder.trail[-1][0] >= step:
            action()
        else:
            world.at(world.now + 0.002, poll)

    world.at(0, poll)


@pytest.fixture(scope="module")
def calm():
    return outcome(run_alone(long_job()))


@pytest.mark.parametrize(
    "fault", [("is_alive", False), ("frozen_until", 1e9)], ids=["dies", "freezes"]
)
def test_a_lost_worker_costs_no_rollback_and_a_moment(fault, calm):
    world = World(long_job(max_restarts=0), Layout(3, 1)).start_all()
    after_step(world, 31, lambda: setattr(process(world, "worker 1"), *fault))
    world.run()
    assert outcome(world.folder) == calm
    assert max(line["seconds"]["wall"] for line in world.folder.metrics) < 0.3
    assert world.folder.metrics[-2]["grains"] == [4, 0, 4]


def test_servers_wait_for_a_worker_to_join(calm):
    world = World(long_job(max_restarts=0, timeout=50), Layout(1, 2)).start_all()
    after_step(world, 20, lambda: setattr(process(world, "worker 0"), "is_alive", False))
    forgotten = []
    world.at(99, lambda: forgotten.extend(len(x.forgotten) > 0 for x in world.live))
    world.at(100, world.start, Slot("worker", None, "late"), 9)
    world.run()
    assert outcome(world.folder) == calm
    assert forgotten == [True, True]
    assert world.folder.faults == [
        f"worker 0 on {HOST} is silent",
        f"worker 0 on {HOST} is dropped after 20 s of silence",
    ]


def lose_first(world, is_lost):
    """Drops the first message for which `is_lost(sender, body)` holds. Returns a list of it."""
    post, lost = world._post, []

    def lossy(sender, to, message):
        if not lost and is_lost(sender, message.header[2]):
            lost.append(message)
        else:
            post(sender, to, message)

    world._post = lossy
    return lost


@pytest.mark.parametrize("kind", [Welcome, Introduction])
def test_a_lost_message_of_joining_is_made_good(kind, calm, monkeypatch):
    monkeypatch.setattr(links, "FAN_OUT", 2)
    world = World(long_job(max_restarts=0), Layout(4, 4))
    lost = lose_first(world, lambda sender, body: isinstance(body, kind) and not sender.leads)
    world.start_all().run()
    assert lost and outcome(world.folder) == calm
    assert world.folder.metrics[-2]["grains"] == [2, 2, 2, 2]


def test_workers_that_die_together_are_announced_together_and_shared_out(calm, monkeypatch):
    monkeypatch.setattr(links, "FAN_OUT", 2)
    world, dead = World(long_job(max_restarts=0), Layout(8, 4)).start_all(), []

    def kill():
        dead.extend(process(world, f"worker {number}") for number in range(4, 8))
        for victim in dead:
            victim.is_alive = False
            process(world, "server 0").node.coordinator.report_death(victim.slot.id, "killed")

    world.is_watched = True
    after_step(world, 21, kill)
    world.run()
    assert outcome(world.folder) == calm
    assert max(max(line["grains"]) for line in world.folder.metrics[21:24]) == 2
    told = [to for _, to, message in world.sent if isinstance(message.header[2], Departed)]
    assert len(told) == len(set(told)) == 7
    assert all(each.forgotten == [victim.name for victim in dead] for each in told)


def test_a_slow_worker_gets_less_until_it_recovers():
    world = World(long_job(250), Layout(2, 1)).start_all()
    after_step(world, 1, lambda: setattr(process(world, "worker 1").stopwatch, "seconds", 0.2))
    after_step(world, 40, lambda: setattr(process(world, "worker 1").stopwatch, "seconds", 0.01))
    world.run()
    assert world.folder.metrics[29]["grains"] == [8, 0]
    assert world.folder.metrics[-2]["grains"] == [4, 4]


@pytest.mark.parametrize(("running", "period"), [(0.003, 0.03), (0.012, 0.12)])
def test_a_worker_that_runs_in_bursts_does_not_hold_up_the_other(running, period):
    """As under a CPU quota. By its own stopwatch it is as fast as ever."""

    def seconds(workers):
        world = World(dataclasses.replace(long_job(), steps=700), Layout(workers, 1)).start_all()
        world.delay = 0.0002

        def throttle():
            for worker in world.live:
                worker.stopwatch.seconds = 0.001
                if worker.slot.number == 1:
                    worker.frozen_until = world.now + period - running
            world.at(world.now + period, throttle)

        after_step(world, 10, throttle)
        world.run()
        return sum(line["seconds"]["wall"] for line in world.folder.metrics[100:])

    assert seconds(2) < 1.2 * seconds(1)


@pytest.mark.parametrize(("transfer", "most"), [(6, 1.01), (25, 1.3)])
def test_a_slow_link_is_no_fault_once_it_is_known(transfer, most):
    world = World(tiny_job("dense", "diloco", steps=24, eval_every=99), Layout(2, 1), machines=3)
    world.transfer = transfer
    world.start_all().run()
    # Six rounds out and back, and the parameters for the last evaluation.
    assert world.now < most * 13 * transfer + 1
    assert len(world.folder.faults) <= (0 if transfer < 20 else 4)


def test_on_a_slow_link_runs_stay_even():
    world = World(long_job(20), Layout(2, 1)).start_all()
    world.transfer = 0.3
    after_step(world, 1, lambda: setattr(process(world, "worker 1").stopwatch, "seconds", 0.03))
    world.run()
    assert world.folder.metrics[-2]["grains"] == [4, 4]


def test_a_new_server_takes_a_dead_one_s_place_but_not_a_live_one_s(calm):
    def run(is_alive):
        world = World(long_job(), Layout(1, 2)).start_all()

        def start_another():
            process(world, "server 1").is_alive = is_alive
            process(world, "worker 0").stopwatch.seconds = 0.1
            world.start(Slot("server", None, "another"), 1)

        after_step(world, 20, start_another)
        world.run()
        return outcome(world.folder)

    assert run(is_alive=False) == calm
    with pytest.raises(JobError, match="has all its servers"):
        run(is_alive=True)


def test_the_status_says_what_the_run_waits_for(monkeypatch):
    awaited = []
    monkeypatch.setattr(Folder, "write_status", lambda _, x: awaited.append(x["waiting_for"]))
    world = World(long_job(), Layout(1, 2))
    world.start(Slot("server", 0, "first"), 0, leads=True)
    world.at(3, world.start, Slot("worker", 0, "worker"), 2)
    world.at(6, world.start, Slot("server", 1, "second"), 1)
    after_step(world, 2, lambda: setattr(process(world, "worker 0"), "frozen_until", world.now + 3))
    world.run()
    assert list(dict.fromkeys(awaited))[:3] == [
        "server 1, 1 of 1 workers to join",
        "server 1 to join",
        "gradients from the workers",
    ]


def test_servers_give_up_if_no_worker_ever_joins():
    with pytest.raises(RunError, match="no worker joined within 30 s"):
        World(long_job(timeout=30), Layout(0, 1)).start_all().run()


def test_restarts_are_limited():
    world = World(long_job(max_restarts=1), Layout(1, 2)).start_all()

    def replace_server():
        server = process(world, "server 1")
        server.is_alive = False
        world.start(server.slot, server.rank)

    after_step(world, 10, replace_server)
    after_step(world, 20, replace_server)
    with pytest.raises(
        RunError, match=r"step 2\d: server 1 .*max_restarts \(1\).* first fault: step 1\d"
    ):
        world.run()


def test_a_server_that_stays_silent_ends_the_run():
    world = World(long_job(timeout=30), Layout(1, 2)).start_all()
    after_step(world, 10, lambda: setattr(process(world, "server 1"), "is_alive", False))
    with pytest.raises(RunError, match=r"step 1\d: server 1 .* silent for 30 s"):
        world.run()


def test_another_job_is_refused_by_its_difference():
    world = World(long_job(), Layout(1, 1)).start_all()

    def join_with_another_seed():
        world.training = dataclasses.replace(
            world.training, record=world.training.record | {"seed": 4}
        )
        world.start(Slot("worker", None, "other"), 9)

    after_step(world, 2, join_with_another_seed)
    with pytest.raises(JobError, match=r"\n  seed: 4 here, 3 in the run\n"):
        world.run()


@pytest.mark.parametrize("mode", ["sync", "stale", "local"])
@pytest.mark.parametrize(("share", "from_step"), [(1, 0), (1, 7), (0.25, 2)])
def test_a_worker_that_flips_a_bit_is_named_and_undone(mode, share, from_step):
    world = World(
        tiny_job("sparse", mode, cluster={"audit": share}, period=1 if mode == "local" else None),
        Layout(3, 2),
    ).start_all()

    def go_wrong():
        process(world, "worker 1").flips_bits = True

    after_step(world, from_step, go_wrong) if from_step else world.at(1e-9, go_wrong)
    world.run()
    assert outcome(world.folder) == outcome(run_alone(world.training))
    (fault,) = world.folder.faults
    assert fault.startswith(f"worker 1 on {HOST} computes wrongly")
    # Only the first piece of work is sure to be audited, unless all are.
    clean = int(re.search(r"nothing after step (\d+) counts", fault)[1])
    first_work = 3 if mode == "local" else 1
    assert clean >= from_step if share == 1 else clean <= first_work


@pytest.mark.parametrize("shard", [0, 2])
def test_a_bit_that_flips_on_the_way_to_one_shard_is_found(shard):
    world = World(long_job(12, audit=1), Layout(8, 3)).start_all()
    post = world._post

    def faulty(sender, to, message):
        body = message.header[2]
        is_hit = isinstance(body, Push) and (body.shard, body.work.step) == (shard, 6)
        sender.flips_bits = is_hit and sender.slot.number == 5
        post(sender, to, message)

    world._post = faulty
    world.run()
    (fault,) = world.folder.faults
    assert re.match(rf"worker 5 on {HOST} computes wrongly.*after step 6 counts", fault)
    assert outcome(world.folder) == outcome(run_alone(world.training))


def test_an_audit_ends_though_a_span_is_never_repeated(calm):
    """Shards wait for both repeats before they report either, and one worker cannot do both."""
    world = World(long_job(audit=1, max_restarts=0), Layout(2, 1)).start_all()

    def dies(sender, body):
        if isinstance(body, Push) and (body.work.audit, body.work.step) == ("compared", 2):
            sender.is_alive = False
        return not sender.is_alive

    lost = lose_first(world, dies)
    world.run()
    assert lost and outcome(world.folder) == calm
    assert max(line["seconds"]["wall"] for line in world.folder.metrics) < 2


def test_two_workers_that_differ_stop_the_run():
    world = World(long_job(audit=0.1), Layout(2, 1)).start_all()
    after_step(world, 3, lambda: setattr(process(world, "worker 1"), "flips_bits", True))
    with pytest.raises(RunError, match=r"step 1\d: .*no third worker.*from step 2 on"):
        world.run()
    assert not world.folder.checkpoints


def test_doubts_outlast_a_resume(calm):
    folder = Folder()
    for stop_at in (10, None):
        world = World(long_job(audit=0.05), Layout(3, 1), folder=folder, stop_at=stop_at)
        after_step(world.start_all(), 3, partial(make_wrong, world, "worker 1"))
        world.run()
    assert "nothing after step 1 counts" in world.folder.faults[-1]
    assert outcome(world.folder) == calm


def test_a_newcomer_is_audited_at_once(calm):
    world = World(long_job(audit=0.001), Layout(2, 1)).start_all()

    def join():
        world.start(Slot("worker", None, "late"), 9).flips_bits = True

    after_step(world, 30, join)
    world.run()
    assert "worker 2" in world.folder.faults[0] and "nothing after step 3" in world.folder.faults[0]
    assert outcome(world.folder) == calm


@pytest.mark.parametrize("step", [1, 5], ids=["before any step is usual", "in an evaluation"])
def test_a_stuck_worker_with_a_heartbeat_is_passed_by(step, calm):
    world = World(long_job(), Layout(2, 1)).start_all()

    def stick():
        stuck = process(world, "worker 1")
        stuck.busy_until, stuck.node._is_computing = 1e9, True

    after_step(world, step, stick)
    world.run()
    assert outcome(world.folder) == calm and world.now < 8


def test_a_stop_does_not_wait_for_a_dead_server():
    world = World(long_job(), Layout(1, 2)).start_all()
    after_step(world, 10, lambda: setattr(process(world, "server 1"), "is_alive", False))
    after_step(world, 10, lambda: setattr(process(world, "worker 0").node, "asks_to_stop", True))
    with pytest.raises(StoppedUnsaved, match="without saving, as server 1"):
        world.run()
    assert world.now < 32


@pytest.mark.parametrize(("victim", "named"), [("worker 1", "worker 1"), ("worker 0", "rank 0")])
def test_a_lost_host_ends_a_run_whose_processes_are_fixed(victim, named):
    world = World(tiny_job("dense", "local", steps=900), Layout(2, 0))
    world.is_fixed = True
    after_step(world.start_all(), 300, lambda: setattr(process(world, victim), "is_alive", False))
    with pytest.raises(PeerLost, match=rf"{named} .*silent for 30 s after step \d\d\d"):
        world.run()


def test_a_wrong_worker_that_holds_a_shard_fails_the_run():
    world = World(long_job(audit=1), Layout(3, 0)).start_all()
    after_step(world, 7, lambda: setattr(process(world, "worker 2"), "flips_bits", True))
    with pytest.raises(RunError, match=r"worker 2 .* computes wrongly.*from step 1 on"):
        world.run()
    assert not world.folder.checkpoints


def test_every_worker_shares_the_step_after_an_audit():
    world = World(long_job(3, audit=1), Layout(4, 1)).start_all()
    world.is_watched = True
    world.run()
    pushes = (message.header[2] for *_, message in world.sent)
    sizes = {x.span.size for x in pushes if isinstance(x, Push) and not x.work.evaluate}
    assert sizes == {2}


def test_the_share_that_is_audited_is_computed_twice():
    world = World(long_job(audit=0.25), Layout(2, 1)).start_all()
    world.run()
    plain = run_alone(long_job()).metrics
    done, needed = (sum(sum(x["grains"]) for x in each) for each in (world.folder.metrics, plain))
    assert done / needed == pytest.approx(1.25, abs=0.08)
