"""A restarted job knows its own attempts, whichever machines remain and whatever ranks they get."""

import itertools
import os
import signal


def crash(ring):
    """Returns the step that the job resumes from."""
    records = ring.await_all("step")
    ring.mark()
    os.kill(records[0]["pid"], signal.SIGKILL)
    step, _ = ring.resumption()
    ring.mark()
    return step


def halt_until(ring, condition):
    """Replaces rank 0's machine again and again, each time one round later in the restart."""
    for rounds in itertools.count(1):
        (ring.directory / "halt").write_text(str(rounds))
        ring.lose(0)
        ring.replace(0)
        ring.await_all("halted")
        if condition():
            return


def markers(ring):
    return {path.name for path in ring.location.glob("attempt-*")}


def test_rank_0s_machine_may_go_after_any_round_of_a_first_step(start_ring):
    ring = start_ring()
    promised = ring.await_protection()[0]["protected"]
    before = markers(ring)
    halt_until(ring, lambda: ring.records("step"))
    assert len(markers(ring) - before) > 0
    (ring.directory / "halt").unlink()
    ring.lose(0)
    assert ring.replace(0)[0] >= promised
    ring.finish()


def test_the_survivors_store_their_images_past_a_marker_that_a_lost_machine_wrote(start_ring):
    ring = start_ring()
    promised = ring.await_protection()[0]["protected"]
    before = markers(ring)
    halt_until(ring, lambda: markers(ring) != before)
    ring.lose(0)
    for machine in ring.machines[1:]:
        machine.process.terminate()
    for machine in ring.machines[1:]:
        assert "taken over" not in machine.ends_with(128 + signal.SIGTERM).text()
    assert ring.stored_steps()[-1] >= promised


def test_machines_may_swap_their_ranks_and_swap_back(start_ring):
    ring, step = start_ring([[0], [1]]), 10
    for layout in ([[1], [0]], [[0], [1]], [[1], [0]]):
        promised = ring.await_protection(step + 10)[0]["protected"]
        ring.lay_out(layout)
        step = crash(ring)
        assert step >= promised
    ring.finish()


def test_a_fresh_job_starts_over_only_once_though_its_ranks_are_renumbered(start_ring):
    ring = start_ring([[0], [1]], fresh=1)
    promised = ring.await_protection()[0]["protected"]
    ring.lay_out([[1], [0]])
    assert crash(ring) >= promised
    ring.finish()


def test_a_fresh_job_starts_over_only_once_though_each_machine_is_replaced_in_turn(start_ring):
    ring, step = start_ring([[0], [1]], fresh=1), 10
    for victim in (0, 1, 0):
        promised = ring.await_protection(step)[0]["protected"]
        ring.lose(victim)
        step, _ = ring.replace(victim)
        assert step >= promised
    ring.finish()


def test_a_new_machine_knows_that_a_fresh_job_has_started_over_before_it_restores(start_ring):
    ring = start_ring([[0], [1]], fresh=1)
    ring.await_protection()
    (halt := ring.directory / "halt").write_text("0")
    ring.lose(1)
    ring.machines[1].start()
    ring.await_all("halted")
    halt.unlink()
    ring.lose(0)
    assert ring.replace(0) == (1, "store")
    ring.finish()


def test_a_new_machine_is_as_patient_as_the_others_and_guesses_at_no_loss(start_ring):
    ring = start_ring([[0], [1]])
    ring.await_protection()
    (halt := ring.directory / "halt").write_text("0")
    ring.lose(1)
    (newcomer := ring.machines[1]).start()
    for last in (False, True):
        records = ring.await_all("halted")
        ring.mark()
        if last:
            halt.unlink()
        os.kill(records[0]["pid"], signal.SIGKILL)
    assert ring.resumption()[0] > 10
    assert newcomer.await_event("resumed")["lost_steps"] is None
    ring.finish()
