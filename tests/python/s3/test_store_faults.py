"""Behind a proxy that injects faults, nothing acknowledged is lost and nothing hangs."""

import json
import os
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from email.utils import formatdate
from functools import partial

import numpy as np
import pytest
from helpers import python_command, run_python, steps_in, stillframe_command
from object_store import IS_MINIO
from safetensors.numpy import save_file
from serving import eventually
from settings import COMMAND, LONG
from store_proxy import (
    FAULTS,
    Reply,
    Reset,
    error,
    fail_after_doing_it,
    flip_a_bit,
    lose_reply,
    reset,
)

import stillframe
import stillframe.dcp
from ranks import on_ranks
from stillframe import Checkpointer

MIB = 2**20
SAVER = "import stillframe, sys; n = int(sys.argv[2]); stillframe.save({'x': n}, sys.argv[1], n)"


def make_state():
    """It takes an upload of three parts."""
    return {"x": np.zeros(17 * MIB, np.uint8)}


def save_steps(url, first, last, **options):
    """Each is loaded as soon as it is acknowledged."""
    state = make_state()
    with Checkpointer(url, state, keep=1, **options) as ckpt:
        assert ckpt.restore() == first - 1
        for step in range(first, last + 1):
            state["x"][:] = step
            ckpt.save(step).wait()
            found = stillframe.load(url)["x"]
            assert found.min() == found.max() == step
    return ckpt.stats()


def check_nothing_is_left(bucket, step):
    assert bucket.uploads() == [] and steps_in(bucket.url()) == [step]
    assert len(bucket.keys("step-")) == 3


@pytest.mark.parametrize("name", FAULTS)
def test_each_request_meets_the_fault_once_and_is_seen_through(bucket, proxy, caplog, name):
    if name == "a flipped bit" and not IS_MINIO:
        pytest.skip("moto's server checks no checksum of a part")
    tries, lock = Counter(), threading.Lock()

    def fault(request):
        same = request.kind, request.key, request.query.get("partNumber")
        same += (request.headers.get("range"),)
        with lock:
            tries[same] += 1
            due = tries[same] == 1 or (request.kind == "list" and tries[same] % 5 == 1)
        return FAULTS[name](request) if due else None

    proxy.fault = fault
    stats = save_steps(bucket.url(), 1, 2)
    assert stats["dropped"] == stats["failed"] == 0 and "damaged" not in caplog.text
    assert stats["retried_requests"] > 0 and proxy.count("complete") >= 2
    check_nothing_is_left(bucket, 2)
    assert stillframe.snapshots(bucket.url())[0].attempt == 1


@pytest.mark.parametrize("seed", range(20 if LONG else 2))
def test_so_is_a_seeded_mix_of_them_across_restarts(bucket, proxy, seed):
    rng = random.Random(seed)
    faults = [fault for fault in FAULTS.values() if IS_MINIO or fault is not flip_a_bit]
    proxy.fault = lambda request: rng.choice(faults)(request) if rng.random() < 0.15 else None
    for first in (1, 3):
        save_steps(bucket.url(), first, first + 1, compress=bool(seed % 2))
    proxy.fault = lambda request: None
    save_steps(bucket.url(), 5, 5)
    check_nothing_is_left(bucket, 5)


def test_listings_are_read_to_their_last_page(bucket, proxy):
    def shorten(request):
        request.query |= {"max-keys": "2"} if request.kind == "list" else {}

    proxy.fault = shorten
    for step in range(1, 4):
        with Checkpointer(bucket.url("a b+c"), {"at": [step]}, keep=None) as ckpt:
            ckpt.restore()
            ckpt.save(step)
    assert steps_in(bucket.url("a b+c")) == [1, 2, 3]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("<IsTruncated>true</IsTruncated>", "does not end"),
        (
            "<IsTruncated>true</IsTruncated><NextContinuationToken>a</NextContinuationToken>",
            "not end",
        ),
        ("<a>" * 200 + "</a>" * 200, "no reply of an S3 store"),
        (f"<Contents><Key>{'k' * 5000}</Key></Contents>", "no reply of an S3 store"),
        (" " * 17 * MIB, "longer than was asked for"),
    ],
    ids=["no token", "one token", "deep", "a long key", "large"],
)
def test_a_listing_past_the_limits_is_never_an_empty_run(bucket, proxy, monkeypatch, body, words):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    proxy.fault = lambda _: Reply(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())
    with pytest.raises(stillframe.Error, match=words):
        Checkpointer(bucket.url(), {}).restore()


def test_a_reply_with_headers_past_the_limit_is_broken_off(bucket, proxy):
    headers = {f"x-{number}": "x" * 1024 for number in range(64)}
    replies = [Reply(200, b"<ListBucketResult/>", headers)]
    proxy.fault = lambda _: replies.pop() if replies else None
    with Checkpointer(bucket.url(), {}) as ckpt:
        assert ckpt.stats()["retried_requests"] == 1


@pytest.mark.parametrize("how", ["301", "400"])
def test_a_bucket_in_another_region_is_followed_there(bucket, proxy, monkeypatch, how):
    def redirect(request):
        if request.scope[2] == "eu-west-3" and request.headers["host"].startswith("s3.eu-west-3."):
            return None
        if how == "301":
            return error(301, "PermanentRedirect", x_amz_bucket_region="eu-west-3")
        return error(400, "AuthorizationHeaderMalformed", more="<Region>eu-west-3</Region>")

    proxy.fault = redirect
    # libcurl itself gives all names under localhost the loopback address.
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://s3.us-east-1.localhost:{proxy.own_port}")
    stats = save_steps(bucket.url(), 1, 1)
    assert stats["retried_requests"] == 1 and "s3.eu-west-3.localhost" in stats["route"]


@pytest.mark.parametrize("hours", [-3, 30])
def test_requests_go_by_the_stores_clock_if_this_one_is_off(bucket, proxy, hours):
    def check_time(request):
        now = time.time() + 3600 * hours
        window = [time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now + s)) for s in (-900, 900)]
        fits = window[0] < request.headers["x-amz-date"] < window[1]
        reply = request.forward() if fits else error(403, "RequestTimeTooSkewed")
        reply.headers["date"] = formatdate(now, usegmt=True)
        return reply

    proxy.fault = check_time
    assert "this machine's clock is" in run_python(SAVER, bucket.url(), 1).stderr
    assert save_steps(bucket.url("other"), 1, 1)["retried_requests"] == 1


# ---- Outages ----


def hang(proxy):
    def fault(request):
        proxy.closed.wait(30)
        raise Reset

    return fault


@pytest.mark.parametrize("name", ["throttling", "a reset", "silence"])
def test_training_goes_on_through_an_outage_in_mid_upload(bucket, proxy, monkeypatch, caplog, name):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    down, state = threading.Event(), make_state()

    def fault(request):
        if request.query.get("partNumber") == "2":
            down.set()
        return FAULTS.get(name, hang(proxy))(request) if down.is_set() else None

    proxy.fault = fault
    with Checkpointer(bucket.url(), state, keep=1) as ckpt:
        ckpt.step(1)
        ckpt.wait()
        assert ckpt.stats()["dropped"] == 1 and "once the server answers" in caplog.text
        assert not ckpt.step(2) and len(bucket.uploads()) == 1
        proxy.fault = lambda request: None
        state["x"][:] = 3
        steps = iter(range(3, 10**6))
        eventually(lambda: ckpt.step(step := next(steps)) and step)
        ckpt.wait()
        step = ckpt.stats()["durable_step"]
    assert stillframe.load(bucket.url())["x"].min() == 3
    check_nothing_is_left(bucket, step)


def test_a_store_that_stays_away_is_an_error_and_never_a_fresh_start(bucket, proxy, monkeypatch):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "4")
    with Checkpointer(bucket.url(), make_state()) as ckpt:
        ckpt.save(1)
        ckpt.wait()
        proxy.fault = FAULTS["throttling"]
        with pytest.raises(stillframe.UnreachableError, match=r"SlowDown.*Step 1 is intact"):
            ckpt.save(2).wait()
        proxy.fault = reset
        with pytest.raises(stillframe.UnreachableError, match="AWS_ENDPOINT_URL"):
            stillframe.load(bucket.url())
        proxy.fault = lambda request: None
        ckpt.save(2).wait()
    proxy.fault = lambda r: error(500, "InternalError") if "0000002." in r.key else None
    with pytest.raises(stillframe.UnreachableError, match="InternalError"):
        stillframe.load(bucket.url())


@pytest.mark.parametrize("how", ["aborted", "in conflict"])
def test_a_snapshot_whose_upload_cannot_be_completed_is_retaken(bucket, proxy, how):
    def abort(request):
        if request.kind == "complete" and proxy.count("complete") == 1:
            if how == "in conflict":
                return error(409, "ConditionalRequestConflict")
            where = {"Key": request.key, "UploadId": request.query["uploadId"]}
            bucket.client.abort_multipart_upload(Bucket=bucket.name, **where)
            return error(404, "NoSuchUpload")

    proxy.fault = abort
    with Checkpointer(bucket.url(), make_state()) as ckpt:
        ckpt.step(1), ckpt.wait()
        assert ckpt.stats()["dropped"] == 1 and ckpt.step(2)
    check_nothing_is_left(bucket, 2)


def test_a_reader_whose_snapshot_is_pruned_takes_the_newest(bucket, proxy, caplog):
    save_steps(bucket.url(), 1, 1)

    def prune_once(request):
        if request.key.endswith("data.sf") and request.headers["range"].startswith("bytes=0-"):
            proxy.fault = lambda request: None
            run_python(SAVER, bucket.url(), 4)
            stillframe_command("prune", bucket.url(), "--keep=1")

    proxy.fault = prune_once
    assert stillframe.load(bucket.url()) == {"x": 4} and "damaged" not in caplog.text


# ---- Refusals ----


def ignore_conditions(request):
    request.headers.pop("if-none-match", None)


def deny(*kinds):
    return lambda request: error(403, "AccessDenied") if request.kind in kinds else None


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (ignore_conditions, stillframe.Error, "does not enforce conditional writes.*Upgrade it"),
        (
            lambda r: error(501, "NotImplemented") if "if-none-match" in r.headers else None,
            stillframe.Error,
            "does not enforce conditional writes",
        ),
        (deny("put", "part"), stillframe.DeniedError, "AccessDenied.*s3:PutObject"),
        (deny("delete"), stillframe.DeniedError, "s3:DeleteObject"),
        (deny("list uploads"), stillframe.DeniedError, "s3:ListBucketMultipartUploads"),
        (deny("abort"), stillframe.DeniedError, "s3:AbortMultipartUpload"),
    ],
    ids=["ignored", "not implemented", "read-only", "no deleting", "no uploads", "no aborts"],
)
def test_a_store_that_is_unfit_to_write_can_be_read_and_is_refused_by_the_first_step(
    bucket, proxy, fault, kind, words
):
    stillframe.save({"x": np.ones(3)}, bucket.url(), 1)
    before, proxy.fault = bucket.keys(), fault
    with Checkpointer(bucket.url(), {"x": np.zeros(3)}, every=1000) as ckpt:
        assert ckpt.restore() == 1
        with pytest.raises(kind, match=words):
            ckpt.step(2)
    assert sorted(set(bucket.keys()) - set(bucket.keys(".part"))) == before
    assert "fail    location" in stillframe_command("doctor", bucket.url(), status=1).stdout


def test_a_missing_bucket_is_refused_and_never_taken_for_a_new_run(bucket, monkeypatch):
    for opening in (partial(Checkpointer, state={}), stillframe.dcp.Reader):
        with pytest.raises(stillframe.Error, match=r"NoSuchBucket.*aws s3 mb"):
            opening("s3://missing/run")
    with pytest.raises(stillframe.NotFoundError, match="Check the path"):
        stillframe.load(bucket.url())
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{bucket.store.endpoint}/{bucket.name}")
    with pytest.raises(stillframe.Error, match="Leave the bucket out"):
        stillframe.dcp.Reader(bucket.url())


def test_no_step_is_called_intact_once_the_bucket_is_gone(bucket, proxy):
    with Checkpointer(bucket.url(), {}) as ckpt:
        ckpt.save(1), ckpt.wait()
        proxy.fault = lambda request: error(404, "NoSuchBucket")
        with pytest.raises(stillframe.Error, match="NoSuchBucket") as failure:
            ckpt.save(2).wait()
        proxy.fault = lambda request: None
    assert "intact" not in str(failure.value)


@pytest.mark.parametrize(
    ("command", "number"),
    [("cp", signal.SIGTERM), ("cp", signal.SIGHUP), ("import", signal.SIGINT)],
)
def test_an_interrupted_command_aborts_its_upload(
    bucket, proxy, tmp_path, monkeypatch, command, number
):
    def interrupt(request):
        if request.kind == "part" and proxy.count("part") == 1:
            process.send_signal(number)
            time.sleep(0.5)

    file, first = tmp_path / "x.safetensors", bucket.url("first")
    # An import that has nothing left to read ends its upload by completing it.
    save_file({"x": np.ones((40 if command == "cp" else 400) * MIB, np.uint8)}, file)
    if command == "cp":
        stillframe_command("import", file, first, "--step=1")
    # With one connection, it is still reading when the signal comes.
    monkeypatch.setenv("STILLFRAME_STREAMS", "1")
    proxy.seen.clear()
    proxy.fault = interrupt
    source = [first] if command == "cp" else [file, "--step=1"]
    words = ["env", "--default-signal", COMMAND, command, *source, bucket.url()]
    with subprocess.Popen(words) as process:
        assert process.wait(120) == -number
    file.unlink()
    assert bucket.uploads() == []
    assert bucket.keys("run/") == ([] if command == "cp" else ["run/attempt-1.sf"])


def test_a_store_that_differs_as_r2_does_is_written_to_without_a_warning(bucket, proxy):
    def differ(request):
        if request.kind == "begin" and "x-amz-checksum-algorithm" in request.headers:
            return error(501, "NotImplemented")
        sums.append(request.kind != "part" or "content-md5" in request.headers)
        reply = request.forward()
        reply.headers |= {"x-amz-version-id": "7e6d"} if request.method in versioned else {}
        return reply

    sums, versioned, proxy.fault = [], ["PUT"], differ
    saver = "import numpy, stillframe, sys; stillframe.save(numpy.ones(9 << 17), sys.argv[1])"
    assert run_python(saver, bucket.url()).stderr == ""
    assert all(sums) and proxy.count("complete") == 1 and bucket.uploads() == []
    versioned.append("GET")
    assert "keeps versions" in run_python(SAVER, bucket.url("versioned"), 1).stderr


def test_an_object_whose_tail_is_refused_is_not_taken_for_empty(bucket, proxy):
    stillframe.save({"x": 7}, bucket.url(), 1)
    proxy.fault = lambda r: error(416, "InvalidRange") if "range" in r.headers else None
    assert stillframe.load(bucket.url()) == {"x": 7}


def test_throttling_by_kms_is_waited_out(bucket, proxy):
    codes = ["ThrottlingException", "KMS.ThrottlingException"]
    proxy.fault = lambda r: error(400, codes.pop()) if codes and r.kind == "part" else None
    assert save_steps(bucket.url(), 1, 1)["retried_requests"] == 2


def test_a_401_is_blamed_on_the_keys_and_not_on_their_rights(bucket, proxy):
    proxy.fault = lambda request: error(401, "Unauthorized")
    with pytest.raises(stillframe.Error, match=r"401 Unauthorized.*Check the keys"):
        stillframe.snapshots(bucket.url())


@pytest.mark.skipif(not LONG, reason="it waits for seconds")
def test_one_write_a_second_to_a_key_is_enough_as_google_and_r2_allow(bucket, proxy):
    def limit(request):
        if request.kind in ("put", "delete", "complete"):
            if time.monotonic() - written.get(request.key, 0) < 1:
                return error(429, "SlowDown")
            written[request.key] = time.monotonic()

    written, proxy.fault = {}, limit
    assert save_steps(bucket.url(), 1, 2)["failed"] == 0
    check_nothing_is_left(bucket, 2)
    assert bucket.keys(".part") == []


def test_a_store_that_knows_only_the_oldest_requests_gets_those(bucket, proxy):
    def be_old(request):
        if request.kind == "delete many" or (
            request.kind == "complete" and "if-none-match" in request.headers
        ):
            return error(501, "NotImplemented")
        request.headers.pop("x-amz-checksum-crc32", None)
        sums.append(request.kind != "part" or "content-md5" in request.headers)

    sums, proxy.fault = [], be_old
    assert "with MD5" in save_steps(bucket.url(), 1, 1)["route"] and all(sums)
    stillframe.save({}, bucket.url(), 2)
    stillframe_command("prune", bucket.url(), "--all")
    assert bucket.keys() == [] and proxy.count("delete many") == 1


# ---- Two jobs ----

RACERS = """
import json, multiprocessing, sys
import numpy as np, stillframe

def race(me, barrier, results):
    for number in range(int(sys.argv[2])):
        with stillframe.Checkpointer(f"{sys.argv[1]}{number}", {"x": np.full(3, me)}) as ckpt:
            ckpt.restore()
            barrier.wait()
            try:
                ckpt.save(1).wait()
                results.put((number, me))
            except stillframe.SupersededError:
                pass
            barrier.wait()

fork = multiprocessing.get_context("fork")
shared = fork.Barrier(2, timeout=120), fork.SimpleQueue()
racers = [fork.Process(target=race, args=(me, *shared)) for me in (1, 2)]
[racer.start() for racer in racers], [racer.join() for racer in racers]
assert [racer.exitcode for racer in racers] == [0, 0]
while not shared[1].empty():
    print(json.dumps(shared[1].get()))
"""


def test_of_two_jobs_that_race_for_a_run_exactly_one_wins_each_time(bucket, proxy):
    rng, meetings, met, races = random.Random(0), {}, set(), 100 if LONG else 20
    # moto's server does not check a condition and write in one step.
    one_at_a_time = threading.Semaphore(2 if IS_MINIO else 1)

    def bring_together(request):
        if not (request.key.endswith("attempt-1.sf") and "if-none-match" in request.headers):
            return None
        if request.key not in met:
            meetings.setdefault(request.key, threading.Barrier(2)).wait(60)
            met.add(request.key)
        with one_at_a_time:
            return rng.choice([lose_reply, fail_after_doing_it, *[type(request).forward] * 3])(
                request
            )

    proxy.fault = bring_together
    wins = list(map(json.loads, run_python(RACERS, bucket.url(), races).stdout.splitlines()))
    assert sorted(number for number, _ in wins) == list(range(races)) and len(met) == races
    for number, winner in wins:
        assert stillframe.load(bucket.url(f"run{number}"))["x"][0] == winner
    assert len(bucket.keys("attempt-")) == len(bucket.keys(".commit")) == races


UPLOADER = """
import sys, numpy as np, stillframe
with stillframe.Checkpointer(sys.argv[1], {"x": np.ones(17 << 20, "u1")}) as ckpt:
    ckpt.restore(), ckpt.save(1).wait()
"""


def test_only_the_next_holder_aborts_uploads_and_only_its_runs_own(bucket, proxy):
    held = threading.Event()
    proxy.fault = lambda request: (
        (held.set(), hang(proxy)(request)) if request.kind == "complete" else None
    )
    with subprocess.Popen(python_command(UPLOADER, bucket.url())) as job:
        assert held.wait(120)
        proxy.fault = lambda request: None
        (own,) = bucket.uploads()
        others = sorted([f"{own}.backup", own.replace("run/", "run/inner/"), "run/video.mp4"])
        for key in others:
            bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
        with Checkpointer(bucket.url(), {}) as ckpt, pytest.raises(stillframe.SupersededError):
            ckpt.save(1)
        job.kill()
    stillframe_command("ls", bucket.url())
    assert own in bucket.uploads(own) and ("abort", own) not in proxy.seen

    def list_as_aws_does(request):
        """MinIO takes the prefix for a whole key."""
        request.query |= {"prefix": ""} if request.kind == "list uploads" else {}

    proxy.fault = list_as_aws_does
    save_steps(bucket.url(), 1, 1)
    assert proxy.seen.count(("abort", own)) == 1
    assert bucket.uploads() == others and bucket.keys(".part") == []


def test_a_flush_goes_on_if_the_store_completes_the_killed_jobs_upload(bucket, proxy, tmp_path):
    held = []

    def complete_late(request):
        if request.kind == "complete" and not held:
            held.append(request)
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
            raise Reset
        if request.kind == "list uploads" and held and request.query["prefix"] == held[0].key:
            held.append(held[0].forward())

    proxy.fault = complete_late
    code = f"import os; open('pid', 'w').write(str(os.getpid()))\n{UPLOADER}"
    job = python_command(code, bucket.url())
    log = stillframe_command("run", "--max-restarts=0", *job, cwd=tmp_path, status=137).stderr
    assert held[1].status == 200 and "wrote step 1 from" in log and "cannot write" not in log
    assert stillframe.load(bucket.url())["x"].min() == 1 and bucket.uploads() == []


def test_a_job_that_wakes_beside_its_successor_reports_nothing_and_deletes_nothing(bucket):
    state = {"x": np.zeros(3)}
    with Checkpointer(bucket.url(), state, keep=1) as old:
        old.save(1), old.wait()
        bucket.remove("holder-")
        run_python(SAVER, bucket.url(), 5)
        before = bucket.keys("step-")
        with pytest.raises(stillframe.SupersededError):
            old.save(2).wait()
    assert bucket.keys("step-") == before and stillframe.load(bucket.url()) == {"x": 5}


# ---- Requests cost money ----


def test_stats_count_every_request_and_a_snapshot_takes_few(bucket, proxy):
    state = make_state()
    with Checkpointer(bucket.url(), state, keep=1) as ckpt:
        for step in (1, 2):
            before = len(proxy.seen)
            state["x"][:] = step
            ckpt.save(step), ckpt.wait()
        assert len([key for _, key in proxy.seen[before:] if "attempt-" not in key]) <= 25
        eventually(lambda: ckpt.stats()["requests"] == len(proxy.seen))
        assert ckpt.stats()["interval_seconds"] >= 30


def test_a_restore_lists_the_run_only_until_two_listings_agree(bucket, proxy):
    stillframe.save(make_state(), bucket.url(), 1)
    with Checkpointer(bucket.url(), make_state()) as ckpt:
        proxy.seen.clear()
        assert ckpt.restore() == 1 and proxy.count("list") == 2


def test_ranks_that_wait_ask_less_and_less_often_and_are_pruned_in_batches(bucket, proxy):
    def delay(request):
        if request.kind == "put" and "-0000000002." in request.key and ".3.manifest" in request.key:
            time.sleep(4)

    def main(rank):
        state = {"x": np.zeros(9)}
        with Checkpointer(bucket.url(), state, keep=1) as ckpt:
            for step in (1, 2):
                state["x"][:] = 10 * step + rank
                ckpt.save(step).wait()

    proxy.fault = delay
    on_ranks(4, main)
    verdicts = [key for kind, key in proxy.seen if "-0000000002." in key and ".0.receipt" in key]
    assert len(verdicts) < 3 * 30 and steps_in(bucket.url()) == [2]
    alone = [key for kind, key in proxy.seen if kind == "delete" and "-0000000001." in key]
    assert [key.rsplit(".", 2)[1] for key in alone] == ["commit"] and proxy.count(
        "delete many"
    ) >= 3
