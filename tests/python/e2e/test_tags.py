import json
import shutil
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_same, flip_bit, steps_in, stored_file
from helpers import stillframe_command as command
from serving import ALICE
from settings import ROOT

import stillframe
from ranks import RankJob, on_ranks


def tags_in(location):
    return {
        tag: row["step"]
        for row in json.loads(command("ls", location, "--json").stdout)
        for tag in (row["tag"], *row.get("other_tags", ()))
        if tag
    }


def step_of(location, tag):
    return int(stillframe.load(location, tag=tag)["model"]["w"][0])


class Counter:
    def __init__(self, location, **options):
        self.weights = np.zeros(1000, np.float32)
        state = {"model": {"w": self.weights, "frozen": np.arange(600_000, dtype=np.float32)}}
        self.ckpt = stillframe.Checkpointer(location, state, **options)

    def save(self, *steps, tag=None):
        for step in steps:
            self.weights[:] = step
            self.ckpt.save(step, tag=tag).wait()
        self.ckpt.wait()


@pytest.fixture
def run(location):
    job = Counter(location, keep=None)
    job.save(1, tag="best")
    job.save(2, 3, 4)
    job.ckpt.close()
    return location


@pytest.fixture(params=["directory", "server", "bucket", "mirror"])
def anywhere(request, location):
    if request.param == "server":
        return request.getfixturevalue("serve")(keys=[ALICE], key=ALICE).url()
    if request.param == "bucket":
        return request.getfixturevalue("bucket").url()
    return f"mirror:{location}-a,{location}-b" if request.param == "mirror" else location


def test_a_running_job_keeps_a_tag_and_every_reader_sees_it(anywhere, tmp_path):
    job = Counter(anywhere, keep=2)
    job.save(1, 2, 3, 4)
    name = 'the "best" é/..'
    assert command("tag", anywhere, name, "--step", 3).stdout == f"step 3 has the tag {name}\n"
    job.save(5, 6, 7)
    assert {row["tag"]: row["step"] for row in stillframe.snapshots(anywhere)}[name] == 3
    assert step_of(anywhere, name) == 3
    assert command("verify", anywhere, "--tag", name).stdout.startswith("step 3: ok")
    assert json.loads(command("show", anywhere, "--tag", name, "--json").stdout)["tag"] == name
    exported = command("export", anywhere, tmp_path / "m.safetensors", "--tag", name, "--json")
    assert json.loads(exported.stdout)["step"] == 3
    command("cp", anywhere, tmp_path / "copy", "--tag", name)
    assert (steps_in(tmp_path / "copy"), step_of(tmp_path / "copy", name)) == ([3], 3)
    command("prune", anywhere, "--keep", 1)
    assert steps_in(anywhere) == [3, 7]

    job.save(8, tag=name)
    assert tags_in(anywhere) == {name: 8}
    released = json.loads(command("tag", anywhere, name, "--delete", "--json").stdout)
    assert released == {"tag": name, "step": None, "previous_step": 8, "moved": False}
    job.save(9, 10)
    job.ckpt.close()
    assert steps_in(anywhere) == [9, 10]
    assert {row["attempt"] for row in stillframe.snapshots(anywhere)} == {1}


def test_beside_a_job_that_prunes_all_the_time_each_tag_holds_or_fails(anywhere):
    job = Counter(anywhere, keep=2)
    job.save(1)
    outcomes = []

    def tag_often():
        for number in range(8):
            try:
                done = command("tag", anywhere, f"t{number}", "--json")
                outcomes.append((f"t{number}", json.loads(done.stdout)["step"]))
            except AssertionError as error:
                outcomes.append((None, str(error)))

    tagger = threading.Thread(target=tag_often)
    tagger.start()
    step = 1
    while tagger.is_alive():
        job.save(step := step + 1)
    job.save(step + 1, step + 2)
    job.ckpt.close()
    assert len(outcomes) == 8
    assert all("pruned just now" in words for tag, words in outcomes if not tag), outcomes
    held = {tag: step for tag, step in outcomes if tag}
    assert tags_in(anywhere) == held == {tag: step_of(anywhere, tag) for tag in held}
    assert steps_in(anywhere) == sorted({*held.values(), step + 1, step + 2})
    command("verify", anywhere)


def test_a_snapshot_may_have_several_tags_and_keeps_its_own_first(run):
    command("tag", run, "a", "--step", 1)
    assert "which step 1 had" in command("tag", run, "a", "--step", 2).stdout
    for name in ("a", "b", "best"):
        command("tag", run, name, "--step", 1)
    assert command("ls", run).stdout.splitlines()[1].endswith("ok, tag best, tag a, tag b")
    assert stillframe.snapshots(run)[0]["tag"] == "best"
    command("tag", run, "newest")
    assert tags_in(run) == {"best": 1, "a": 1, "b": 1, "newest": 4}
    assert len(list(run.glob("*tag.sf"))) == 3
    command("prune", run, "--all")
    assert not list(run.iterdir())


def test_a_diverged_snapshot_is_tagged_only_by_its_step(location):
    model = torch.nn.Linear(4, 4)
    with stillframe.Checkpointer(location, {"model": model}) as ckpt:
        ckpt.save(1, tag="good").wait()
        model.weight.data.fill_(torch.nan)
        ckpt.save(2)
    assert "passing over step 2" in command("tag", location, "good").stderr
    assert "has diverged" in command("tag", location, "bad", "--step", 2).stderr
    assert tags_in(location) == {"good": 1, "bad": 2}


def test_a_move_to_another_snapshot_of_the_same_step_is_reported(location):
    said = []
    for fresh in (False, True):
        with stillframe.Checkpointer(location, {"w": np.ones(4)}, fresh=fresh) as ckpt:
            ckpt.restore()
            ckpt.save(10)
        said += [command("tag", location, "a", "--step", 10).stdout for _ in range(2)]
        assert json.loads(command("tag", location, "b", "--json").stdout)["moved"] is fresh
    plain = "step 10 has the tag a\n"
    moved = "step 10 has the tag a, which another snapshot of step 10 had\n"
    assert said == [plain, plain, moved, plain]


def test_what_cannot_be_tagged_is_refused_and_changes_nothing(run, tmp_path):
    command("tag", run, "mine", "--step", 3)
    stored_file(run, 2, "manifest").unlink()
    before = sorted(run.iterdir())
    for arguments, status, words in [
        ((run, "best", "--step", 9), 1, "did you mean 4?"),
        ((run, "best", "--step", 2), 1, "damaged"),
        ((run, "", "--step", 1), 1, "the tag is not valid"),
        ((run, "mien", "--delete"), 1, "did you mean mine?"),
        ((run, "best", "--delete", "--step", 1), 2, "no --step"),
        ((run,), 2, "expected LOCATION NAME"),
        ((tmp_path / "absent", "best"), 1, "absent"),
    ]:
        assert words in command("tag", *arguments, status=status).stderr
    assert sorted(run.iterdir()) == before and not (tmp_path / "absent").exists()


def test_a_key_that_may_only_read_cannot_tag(run, serve, monkeypatch):
    reader = "alice:" + "c3" * 32
    url = serve(keys=[ALICE, f"{reader} read-only"], key=ALICE).url()
    command("cp", run, url)
    monkeypatch.setenv("STILLFRAME_KEY", reader)
    for arguments in (("--step", 2), ("--delete",)):
        assert "may only read" in command("tag", url, "best", *arguments, status=1).stderr
    assert tags_in(url) == {"best": 1}


def test_a_raw_drive_takes_tags(run, tmp_path):
    with open(image := tmp_path / "image", "wb") as file:
        file.truncate(64 << 20)
    command("format", image)
    command("cp", run, image / "run")
    command("tag", image / "run", "best", "--step", 2)
    command("prune", image / "run", "--keep", 1)
    assert (steps_in(image / "run"), step_of(image / "run", "best")) == ([2, 4], 2)


def test_cp_brings_moves_and_releases_and_leaves_the_copys_own_tags(run, tmp_path):
    copy = tmp_path / "copy"
    command("cp", run, copy)
    command("tag", copy, "theirs", "--step", 4)
    command("tag", run, "best", "--step", 3)
    command("tag", run, "brief", "--step", 2)
    command("cp", run, copy)
    assert tags_in(copy) == {"best": 3, "brief": 2, "theirs": 4}
    command("tag", run, "brief", "--delete")
    command("tag", run, "best", "--step", 2)
    command("cp", run, copy, "--tag", "best")
    command("cp", run, copy)
    assert tags_in(copy) == {"best": 2, "theirs": 4}

    job = Counter(copy, keep=None)
    job.ckpt.restore()
    job.save(5, tag="best")
    job.ckpt.close()
    command("cp", run, copy)
    assert "has that tag" in command("cp", run, copy, "--tag", "best", status=1).stderr
    assert tags_in(copy)["best"] == 5


def test_a_store_that_a_release_wrote_takes_tags(location):
    shutil.copytree(ROOT / "tests/golden/1", location)
    assert "left step 3 behind" in command("tag", location, "best", "--step", 3).stderr
    command("prune", location, "--keep", 1, "--abandoned")
    assert (steps_in(location), tags_in(location)) == ([3, 2], {"best": 3})
    command("verify", location)


def test_a_damaged_record_is_reported_and_can_be_released(run):
    command("tag", run, "best", "--step", 2)
    flip_bit(stored_file(run, 2, "tag"), 70)
    for name in ("ls", "verify"):
        assert "a tag on step 2" in command(name, run, status=1).stderr
    with pytest.raises(stillframe.Error, match="a tag on step 2"):
        stillframe.load(run, tag="best")
    command("tag", run, "best", "--delete")
    assert tags_in(run) == {}


def test_every_rank_restores_a_tag_even_if_a_prune_took_the_commit(location):
    def main(rank):
        job, held = RankJob("fsdp", width=5), {}
        with stillframe.Checkpointer(location, job.state, keep=None) as ckpt:
            for step in (1, 2, 3):
                job.train()
                ckpt.save(step, tag="best" if step == 3 else None).wait()
                held[step] = job.own()
        if rank == 0:
            command("tag", location, "best", "--step", 1)
            stored_file(location, 1, "commit").unlink()
        dist.barrier()
        with stillframe.Checkpointer(location, job.state) as ckpt:
            assert ckpt.restore(tag="best") == 1
        assert_same(job.own(), held[1])

    on_ranks(2, main)
    command("verify", location)
