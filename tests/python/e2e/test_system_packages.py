"""The script that installs the build's Debian packages, against an apt that installs nothing."""

import subprocess

from helpers import write_program
from settings import ROOT

# Like the real one, this apt-get fails rather than wait for another.
PROGRAMS = {
    "apt-get": """
        mkdir busy || exit 100
        sleep 0.5
        case "$*" in *" install "*) echo "$*" >>installs;; esac
        rmdir busy""",
    "dpkg-query": "[ -e installs ] && echo installed",
    "sudo": 'exec "$@"',
}


def start_jobs(count, directory, programs):
    for name, body in programs.items():
        write_program(directory / name, f"#!/bin/sh\n{body}\n")
    command = [ROOT / "scripts/system-packages", "some-package"]
    env = {"PATH": f"{directory}:/usr/bin:/bin"}
    return [subprocess.Popen(command, cwd=directory, env=env) for _ in range(count)]


def test_parallel_make_jobs_take_turns_and_install_once(tmp_path):
    assert [job.wait() for job in start_jobs(2, tmp_path, PROGRAMS)] == [0, 0]
    (install,) = (tmp_path / "installs").read_text().splitlines()
    assert install.endswith(" some-package")


def test_a_checkout_that_cannot_be_locked_still_installs(tmp_path, capfd):
    (job,) = start_jobs(1, tmp_path, {**PROGRAMS, "flock": "exit 65"})
    assert job.wait() == 0
    assert (tmp_path / "installs").exists()
    assert "Cannot lock" in capfd.readouterr().err
