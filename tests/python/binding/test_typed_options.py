"""Options as they come from argparse, a variable or a configuration file."""

import logging

import numpy as np
import pytest
from helpers import run_python, steps_in

import stillframe
from stillframe import Checkpointer, UsageError


def state():
    return {"x": np.zeros(3)}


@pytest.mark.parametrize(
    ("fresh", "done"),
    [(text, 7) for text in ("false", "False\r\n", "0", "no", "OFF", "", "None", 0, None)]
    + [(text, 0) for text in ("true", " True", "1", "yes", 1, np.True_)],
)
def test_fresh_means_what_it_says(location, fresh, done):
    stillframe.save(state(), location, 7)
    with Checkpointer(location, state(), fresh=fresh) as ckpt:
        assert ckpt.restore() == done


@pytest.mark.parametrize("name", ["fresh", "distributed", "preemption", "check_finite", "compress"])
@pytest.mark.parametrize("given", ["flase", 2, [False]])
def test_a_flag_that_is_neither_is_refused(location, name, given):
    with pytest.raises(UsageError, match=f"^{name} is .* Give True or False"):
        Checkpointer(location, state(), **{name: given})


@pytest.mark.parametrize(
    "every", [1e3, "1e3", "1E+3", "1000", "1_000", "1000.0", " 1000\r", np.float64(1e3)]
)
def test_a_number_of_steps_in_any_form(location, every):
    with Checkpointer(location, state(), every=every, keep="2") as ckpt:
        assert [step for step in (999, 1000, 1999, 2000, 3000) if ckpt.step(step)] == [
            1000,
            2000,
            3000,
        ]
    assert steps_in(location) == [2000, 3000]


@pytest.mark.parametrize(
    ("every", "seconds"), [("00:10:00", 600), ("1:00:30\r", 3630), ("1-00:00:00", 86400)]
)
def test_a_time_as_slurm_writes_it(location, every, seconds):
    options = {"timeout_seconds": "600", "outage_seconds": 0.5, "overhead": "0.02", "keep": "None"}
    with Checkpointer(location, state(), every=every, **options) as ckpt:
        assert ckpt.stats()["interval_seconds"] == seconds


@pytest.mark.parametrize("every", ["10:00", "1.000", "1,000", "00:61:00", 2.5, "1e99", "nan", -1e3])
def test_what_is_ambiguous_is_refused(location, every):
    with pytest.raises(UsageError, match=r"^every is .* Give a whole number"):
        Checkpointer(location, state(), every=every)


@pytest.mark.parametrize("restores", [True, False])
def test_a_first_start_says_where_with_no_logging_set_up(tmp_path, restores):
    code = f"""
        import numpy as np, stillframe
        with stillframe.Checkpointer("rum", {{"x": np.zeros(3)}}) as ckpt:
            ckpt.step(1 + (ckpt.restore() if {restores} else 0))
    """
    (line,) = run_python(code, cwd=tmp_path).stderr.splitlines()
    assert f"starting a new run in {tmp_path}/rum, from step 0" in line


def test_a_program_that_sets_the_level_hears_nothing_of_it(location, capfd, caplog):
    caplog.set_level(logging.WARNING, "stillframe")
    with Checkpointer(location, state()) as ckpt:
        ckpt.restore()
    assert not capfd.readouterr().err and not caplog.records
