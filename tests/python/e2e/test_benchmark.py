"""What the benchmark relies on when it is given a GPU for only minutes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

FAILING_PARTS = """
import os, time
from bench.harness.isolation import Isolation

def hangs():
    time.sleep(60)

def crashes():
    os.kill(os.getpid(), 9)

def lacks_its_library():
    import no_such_peer

def works():
    return 7

if __name__ == "__main__":
    isolation = Isolation()
    for part, seconds in ((crashes, 60), (lacks_its_library, 60), (works, 60), (hangs, 0.3)):
        print(*isolation.run(part, seconds))
"""

KILLED_PART = """
import functools, os, sys
from bench.harness.isolation import Isolation
from bench.harness.cleanup import undone_by

def dies(path):
    with undone_by("mv", path, f"{path}, undone"):
        os.killpg(0, 9)

if __name__ == "__main__":
    Isolation().run(functools.partial(dies, sys.argv[1]), 60)
"""


def python(*arguments, stderr=None):
    environment = {"PYTHONPATH": str(ROOT), "PATH": "/usr/bin:/bin"}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, stderr=stderr, text=True)


def test_a_part_that_fails_is_named_and_the_rest_go_on(tmp_path):
    (tmp_path / "parts.py").write_text(FAILING_PARTS)
    lines = python(tmp_path / "parts.py").splitlines()
    assert lines == [
        "None its process ended with status -9",
        "None no_such_peer is not installed",
        "7 None",
        "None it had not ended after 0.3 s",
    ]


def test_what_a_killed_part_has_set_up_is_undone(tmp_path):
    (tmp_path / "part.py").write_text(KILLED_PART)
    made = tmp_path / "a $device"
    made.touch()
    # What undoes it holds stderr open until it has.
    python(tmp_path / "part.py", made, stderr=subprocess.STDOUT)
    assert [path.name for path in tmp_path.glob("a *")] == ["a $device, undone"]


def test_a_failure_to_undo_fails_the_part():
    part = "from bench.harness.cleanup import undone_by\nwith undone_by('false'): pass"
    with pytest.raises(subprocess.CalledProcessError) as caught:
        python("-c", part, stderr=subprocess.STDOUT)
    assert "('false',)' returned non-zero exit status 1" in caught.value.output


def test_merging_keeps_the_newest_success(tmp_path):
    def results(name, started, found, failure):
        where = {"part": "resume", "workload": "small", "setting": "here", "boot": "", "seconds": 1}
        result = where | {"started": started, "found": found, "failure": failure}
        (tmp_path / name).write_text(json.dumps([result]))
        return tmp_path / name

    files = (
        results("b", 2, "new", None),
        results("c", 3, "half", "hung"),
        results("a", 1, "old", None),
    )
    printed = python("-m", "bench", "--parts", "--merge", *files, "--json", tmp_path / "all")
    assert printed.split() == ["##", "here", "new"]
    assert [result["found"] for result in json.loads((tmp_path / "all").read_text())] == ["new"]
