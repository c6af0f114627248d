"""Runs in a real S3 server: in C, in Python, in every stack and in every command."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Job, assert_same, copy_of, python_command, run, steps_in, stillframe_command
from object_store import IS_MINIO
from safetensors.torch import load_file
from settings import COMMAND, LONG, ROOT
from stacks import STACKS, STEPS, Script, start

import stillframe
from ranks import RankJob, on_ranks
from stillframe import Checkpointer

MIB = 2**20
AWS = Path(sys.executable).with_name("aws")


@pytest.mark.parametrize("build", ["asan", "tsan"])
def test_the_volume_suite_and_the_kills_pass_in_c(bucket, tmp_path, build):
    program = ROOT / "build" / build / "tests/test_bucket"
    if not program.exists():
        pytest.skip(f"make build/{build}/built has not been run")
    module = program.parents[1] / "libstillframe-s3.so"
    own = {"TEST_BUCKET": bucket.name, "STILLFRAME_S3_MODULE": str(module)}
    print(run([program], cwd=tmp_path, env=os.environ | own).stdout)
    assert bucket.uploads() == bucket.keys(".part") == []


def test_a_c_program_saves_and_resumes(bucket):
    for last in (100, 200):
        run([ROOT / "build/plain/example", bucket.url(), str(last)])
    assert [(row.step, row.abandoned) for row in stillframe.snapshots(bucket.url())][-1] == (
        200,
        False,
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("stack", STACKS)
def test_every_stack_resumes_on_the_same_bits(bucket, tmp_path, monkeypatch, small_heap, stack):
    monkeypatch.chdir(tmp_path)
    expected = start(stack, tmp_path / "alone", Script()).outcome()
    start(stack, bucket.url(), Script(), crash_after=3)
    assert steps_in(bucket.url())[-1] == 3
    assert_same(start(stack, bucket.url(), Script()).outcome(), expected)
    assert [row.attempt for row in stillframe.snapshots(bucket.url())][-1] > 1
    assert steps_in(bucket.url())[-1] == STEPS and not list(tmp_path.rglob("s3:/**/*.sf"))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_four_ranks_resume_on_the_same_bits(bucket, kind):
    def train(last, where=None):
        def main(rank):
            job = RankJob(kind, seed=0)
            if not where:
                return job.train(last).own()
            with Checkpointer(where, job.state, every=2) as ckpt:
                for step in range(ckpt.restore() + 1, last + 1):
                    job.train()
                    ckpt.step(step)
            return job.own()

        return on_ranks(4, main)

    train(3, bucket.url())
    assert_same(train(6, bucket.url()), train(6))
    assert stillframe.snapshots(bucket.url())[-1].attempt == 2
    stillframe_command("verify", bucket.url())


@pytest.mark.parametrize("compress", [False, True])
def test_unchanged_data_is_shared_and_the_rest_may_be_compressed(bucket, compress):
    state = {"frozen": torch.randn(5 * MIB).bfloat16(), "head": torch.randn(5 * MIB).bfloat16()}
    with Checkpointer(bucket.url(), state, keep=2, compress=compress) as ckpt:
        for step in range(1, 6):
            state["head"] *= -1.25
            ckpt.save(step).wait()
    newest = stillframe.snapshots(bucket.url())[-1]
    assert newest.unchanged_bytes == 10 * MIB and (newest.stored_bytes < 9 * MIB) == compress
    assert_same(stillframe.load(bucket.url()), state)
    stillframe_command("verify", bucket.url())
    assert steps_in(bucket.url()) == [4, 5] and bucket.uploads() == bucket.keys(".part") == []


def test_a_flipped_bit_in_any_object_is_found_and_no_wrong_byte_is_loaded(bucket, caplog):
    rng, state = random.Random(0), {"x": np.zeros(9 * MIB, np.uint8)}
    with Checkpointer(bucket.url(), state) as ckpt:
        for step in (1, 2):
            state["x"][:] = step
            ckpt.save(step).wait()
    keys = bucket.keys("step-0000000002")
    assert len(keys) == 3
    for key in keys * (30 if LONG else 4):
        whole = bucket.read(key)
        bucket.flip_bit(key, rng.randrange(8 * len(whole)))
        caplog.clear()
        found = stillframe.load(bucket.url())["x"]
        assert found.min() == found.max() and "damaged" in caplog.text
        assert found[0] == (2 if "loaded intact" in caplog.text else 1)
        stillframe_command("verify", bucket.url(), status=1)
        bucket.write(key, whole)
    bucket.write(keys[0], b"")
    assert stillframe.load(bucket.url())["x"][0] == 1


@pytest.mark.parametrize("prefix", ["my runs/a+b", "exp\u00e9rience/n\u00b0 1", "a&b=c%20/d?e#f"])
def test_a_run_is_the_same_in_a_directory_and_under_a_prefix(bucket, tmp_path, prefix):
    job, url = Job(width=1200).train(), bucket.url(prefix)
    stillframe.save(job.state, url, 1)
    run([AWS, "s3", "sync", "--no-progress", url, tmp_path / "down"])
    assert_same(stillframe.load(tmp_path / "down"), copy_of(job.state))
    with Checkpointer(tmp_path / "down", job.state, keep=1) as ckpt:
        ckpt.restore()
        job.train()
        ckpt.save(2)
    run([AWS, "s3", "sync", "--no-progress", tmp_path / "down", f"{url} up"])
    other = Job(seed=1, width=1200)
    with Checkpointer(f"{url} up", other.state, keep=1) as ckpt:
        assert ckpt.restore() == 2
        assert_same(copy_of(other.state), copy_of(job.state))
        ckpt.save(3)
    assert steps_in(f"{url} up") == [3] and steps_in(url) == [1]


def test_a_released_store_opens_once_it_is_copied_up(bucket):
    golden = [folder for folder in (ROOT / "tests/golden").rglob("*") if any(folder.glob("*.sf"))]
    plain = [folder for folder in golden if not any(folder.glob("label-*"))]
    assert plain
    for number, folder in enumerate(plain):
        for file in folder.glob("*.sf"):
            bucket.write(f"{number}/{file.name}", file.read_bytes())
        there, here = (
            stillframe_command("verify", at).stdout for at in (bucket.url(number), folder)
        )
        assert there == here


def test_runs_under_one_another_and_other_objects_are_left_alone(bucket):
    bucket.write("run/notes \x01.txt", b"mine")
    for step in (1, 2):
        for prefix in ("", "run", "run/inner", "run2"):
            with Checkpointer(bucket.url(prefix), {"at": [prefix]}, keep=1) as ckpt:
                ckpt.restore()
                ckpt.save(step)
    stillframe_command("prune", bucket.url("run"), "--all")
    for prefix in ("", "run/inner", "run2"):
        assert stillframe.load(bucket.url(prefix)) == {"at": [prefix]}
    assert [key for key in bucket.keys("run/") if "inner" not in key] == ["run/notes \x01.txt"]


def test_cp_archives_a_run_and_catches_up_and_the_other_commands_read_it(bucket, tmp_path):
    state, here, url = {"model": {"w": torch.randn(5 * MIB)}}, tmp_path / "run", bucket.url()
    for step in (1, 2, 3):
        state["model"]["w"] += 1
        stillframe.save(state, here, step)
        report = json.loads(stillframe_command("cp", here, url, "--json").stdout)
        assert [row["outcome"] for row in report][-2:] == ["present", "copied"][-step:]
    assert steps_in(url) == [1, 2, 3] and bucket.uploads() == []
    assert "model" in stillframe_command("show", url).stdout
    assert len(json.loads(stillframe_command("ls", url, "--json").stdout)) == 3
    stillframe_command("export", url, tmp_path / "w.safetensors")
    assert_same(*load_file(tmp_path / "w.safetensors").values(), state["model"]["w"])
    stillframe_command("import", tmp_path / "w.safetensors", bucket.url("imported"), "--step=0")
    stillframe_command("cp", url, bucket.url("copy"), "--step", 2)
    stillframe_command("repair", url)
    stillframe_command("prune", url, "--keep", 1)
    stillframe_command("cp", url, tmp_path / "back")
    assert_same(stillframe.load(tmp_path / "back"), state)
    assert (steps_in(url), steps_in(bucket.url("copy"))) == ([3], [2])
    refusal = stillframe_command("serve", "--drive", url, "--listen", "127.0.0.1:0", status=1)
    assert "a bucket" in refusal.stderr


def test_doctor_and_bench_leave_nothing_behind(bucket):
    rows = json.loads(stillframe_command("doctor", bucket.url(), "--json").stdout)
    found = {row["check"]: row for row in rows}
    assert found["location"]["verdict"] == "ok" and "plain HTTP" in found["route"]["detail"]
    (row,) = json.loads(stillframe_command("bench", bucket.url(), "--size=20M", "--json").stdout)
    assert row["transport"] == "s3" and row["restore_bytes_per_second"] > 0
    assert bucket.keys() == bucket.uploads() == []
    assert "aws s3 mb" in stillframe_command("doctor", "s3://missing/run", status=1).stdout


def test_a_mirror_of_a_directory_and_a_bucket_outlives_the_directory(bucket, tmp_path):
    both, state = [tmp_path / "near", bucket.url()], {"x": torch.randn(5 * MIB)}
    with Checkpointer(both, state, copies=2, keep=1) as ckpt:
        for step in (1, 2):
            state["x"] += 1
            ckpt.save(step).wait()
    shutil.rmtree(tmp_path / "near")
    assert_same(stillframe.load(both), state)


SUPERVISED = """
import os, signal, sys
import numpy as np, stillframe
os.environ.update(item.split("=", 1) for item in sys.stdin.read().split())
state = {"x": np.zeros(1_500_000)}
ckpt = stillframe.Checkpointer(sys.argv[1], state, every=10)
for step in range(ckpt.restore() + 1, 14):
    state["x"][:] = step
    ckpt.step(step)
ckpt.wait()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("kind", ["bucket", "server"])
def test_a_supervisor_flushes_with_the_keys_that_only_the_script_set(bucket, serve, kind):
    key = "alice:" + "a1" * 32
    url = bucket.url() if kind == "bucket" else serve(keys=[key], key=key).url()
    own = {k: v for k, v in os.environ.items() if k.startswith(("AWS_", "STILLFRAME_KEY"))}
    outside = {k: v for k, v in os.environ.items() if k not in own}
    # The supervisor's own variables have no keys, and lead nowhere else.
    outside |= {"AWS_ENDPOINT_URL": bucket.store.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    options = ["--memory-every=1", "--max-restarts=0", "--no-standby"]
    result = subprocess.run(
        [COMMAND, "run", *options, "--", *python_command(SUPERVISED, url)],
        input=" ".join(f"{k}={v}" for k, v in own.items()),
        env=outside,
        capture_output=True,
        text=True,
    )
    assert "wrote step 13 from memory" in result.stderr, result.stderr
    assert steps_in(url) == [10, 13] and stillframe.load(url)["x"].min() == 13


@pytest.mark.skipif(not IS_MINIO, reason="moto's server keeps nothing across a kill")
def test_kills_of_the_server_at_seeded_moments_lose_nothing_that_was_acknowledged(bucket):
    rng, weights = random.Random(0), torch.zeros(6 * MIB)
    with Checkpointer(bucket.url(), {"weights": weights}, every=1, keep=1) as ckpt:
        ckpt.save(0).wait()
        for step in range(1, 31 if LONG else 4):
            weights.fill_(step)
            ckpt.step(step)
            time.sleep(rng.random() * 0.15)
            bucket.store.stop()
            bucket.store.start()
            ckpt.wait()
            # MinIO may forget an upload, whose snapshot is then dropped and retaken.
            assert ckpt.stats()["committed"] + ckpt.stats()["dropped"] == step + 1
            found = stillframe.load(bucket.url())["weights"]
            assert found.min() == found.max() == ckpt.stats()["durable_step"]
        ckpt.save(step)
