"""Keys, regions, endpoints and certificates, found as AWS's own tools find them."""

import contextlib
import hashlib
import hmac
import itertools
import json
import os
import re
import ssl
import sys
import time
from datetime import datetime, timedelta, timezone
from urllib.parse import quote, urlencode

import botocore.session
import numpy as np
import pytest
from helpers import run, steps_in, stillframe_command, write_program
from object_store import IS_MINIO, KEY, SECRET
from serving import eventually
from settings import ROOT
from store_proxy import Proxy, error

import stillframe
from stillframe import Checkpointer

checks_keys = pytest.mark.skipif(not IS_MINIO, reason="moto's server checks no signature")
KEYS = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"


@pytest.fixture
def no_keys(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def round_trip(url):
    with Checkpointer(url, {"x": np.ones(3)}) as ckpt:
        ckpt.save(ckpt.restore() + 1)
    assert stillframe.load(url)["x"].sum() == 3
    return ckpt.stats()


def test_a_profile_gives_keys_region_and_endpoint(bucket, no_keys, tmp_path, monkeypatch):
    # If the profile's endpoint were missed, this proxy would get the requests, and not AWS.
    monkeypatch.setenv("https_proxy", bucket.store.endpoint)
    monkeypatch.delenv("AWS_ENDPOINT_URL"), monkeypatch.setenv("AWS_PROFILE", "lab")
    (tmp_path / "credentials").write_text(f"[lab]\n{KEYS}")
    (tmp_path / "config").write_text(
        f"[profile lab]\nregion = eu-north-1\nendpoint_url = {bucket.store.endpoint}\n"
    )
    (tmp_path / "json.py").write_text("raise SystemExit")
    monkeypatch.chdir(tmp_path)
    assert "in eu-north-1" in round_trip(bucket.url())["route"]
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    assert "in ap-south-1" in round_trip(bucket.url())["route"]
    monkeypatch.chdir("/")
    bare = {k: v for k, v in os.environ.items() if k != "STILLFRAME_PYTHON"} | {"PATH": "/none"}
    stillframe_command("verify", bucket.url(), env=bare)
    monkeypatch.setenv("AWS_PROFILE", "lba")
    with pytest.raises(stillframe.DeniedError, match=r"profile \(lba\) could not be found"):
        stillframe.load(bucket.url())


@checks_keys
def test_a_role_is_assumed_and_its_session_token_is_signed(bucket, no_keys, tmp_path):
    (tmp_path / "credentials").write_text(f"[base]\n{KEYS}")
    role = "role_arn = arn:minio:iam:::role/anything-long-enough\nsource_profile = base\n"
    (tmp_path / "config").write_text(f"[default]\nregion = us-east-1\n{role}")
    assert round_trip(bucket.url())["retried_requests"] == 0


GUIDES_POLICY = re.search(r"```json(.*?)```", (ROOT / "docs/guides/s3.md").read_text(), re.DOTALL)[
    1
]


@checks_keys
@pytest.mark.parametrize("lacking", ["nothing", *re.findall(r'"(s3:\w+)"', GUIDES_POLICY)])
def test_the_guides_policy_is_enough_and_no_less_is(bucket, monkeypatch, lacking):
    policy = json.loads(GUIDES_POLICY.replace("my-bucket", bucket.name))
    for statement in policy["Statement"]:
        statement["Action"] = [action for action in statement["Action"] if action != lacking]
    sts = botocore.session.Session().create_client("sts", region_name="us-east-1")
    role = {"RoleArn": "arn:minio:iam:::role/anything-long-enough", "RoleSessionName": "test"}
    keys = sts.assume_role(**role, Policy=json.dumps(policy))["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
    url, state = bucket.url("runs/one"), {"x": np.ones(9 << 20, np.uint8)}
    if lacking != "nothing":
        with pytest.raises(stillframe.DeniedError, match=lacking), Checkpointer(url, state) as ckpt:
            ckpt.step(ckpt.restore() + 1)
        return
    for step in (1, 2):
        with Checkpointer(url, state, keep=1) as ckpt:
            ckpt.save(ckpt.restore() + 1)
        assert steps_in(url) == [step]


def test_keys_as_a_file_from_windows_leaves_them_work(bucket, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, f" {os.environ[name]}\r")
    monkeypatch.setenv("AWS_SESSION_TOKEN", ""), monkeypatch.setenv("AWS_PROFILE", "")
    assert round_trip(bucket.url())["committed"] == 1


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        pytest.param({"AWS_SECRET_ACCESS_KEY": "hidden"}, "Check the keys", marks=checks_keys),
        pytest.param({"AWS_ACCESS_KEY_ID": "other"}, "InvalidAccessKeyId", marks=checks_keys),
        ({"AWS_SECRET_ACCESS_KEY": '"hidden"'}, "quotes have become part of AWS_SECRET"),
        ({"AWS_SESSION_TOKEN": "hidden\nx: y"}, "AWS_SESSION_TOKEN holds a control character"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "only one of"),
        ({"AWS_SECRET_ACCESS_KEY": "", "AWS_ACCESS_KEY_ID": ""}, "it finds none.*AWS_PROFILE"),
        ({"STILLFRAME_CREDENTIAL_PROCESS": "echo hidden; echo hidden >&2"}, "no JSON object"),
        ({"STILLFRAME_CREDENTIAL_PROCESS": "yes hidden"}, "no JSON object"),
        ({"STILLFRAME_CREDENTIAL_PROCESS": "sleep 100 # hidden"}, "no keys within 4 s"),
    ],
)
def test_bad_keys_are_refused_with_the_cause_and_never_shown(bucket, monkeypatch, variables, words):
    for name, value in (variables | {"STILLFRAME_TIMEOUT": "4"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(stillframe.Error, match=words) as refusal:
        Checkpointer(bucket.url(), {})
    assert "hidden" not in str(refusal.value) and SECRET not in str(refusal.value)


def test_without_botocore_the_variables_do_and_anything_else_is_refused(bucket, tmp_path):
    write_program(tmp_path / "python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    bare = os.environ | {"STILLFRAME_PYTHON": str(tmp_path / "python"), "PYTHONPATH": ""}
    round_trip(bucket.url())
    assert stillframe_command("ls", bucket.url(), env=bare).stderr == ""
    (tmp_path / "config").touch()
    assert "config file is not followed" in stillframe_command("ls", bucket.url(), env=bare).stderr
    for unset in (["AWS_ENDPOINT_URL"], ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]):
        fewer = bare | dict.fromkeys(unset, "") | {"https_proxy": bucket.store.endpoint}
        refusal = stillframe_command("ls", bucket.url(), env=fewer, status=1).stderr
        assert "pip install 'stillframe[s3]'" in refusal


class Issuer:
    """A profile's credential_process, and a store that takes only the keys that it gave last."""

    def __init__(self, directory, proxy):
        self.file, self.valid, self.refusals = directory / "keys.json", set(), 0
        self.numbers = itertools.count()
        write_program(
            directory / "issue", f"#!/bin/sh\ncat {self.file} && exit\necho hidden >&2; false\n"
        )
        (directory / "config").write_text(f"[default]\ncredential_process = {directory}/issue\n")
        proxy.fault = self.check

    def issue(self, seconds):
        token = f"hidden-token-{next(self.numbers)}-" + "t" * 6000
        expiry = datetime.now(timezone(timedelta(hours=-5))) + timedelta(seconds=seconds)
        keys = {"AccessKeyId": "temporary", "SecretAccessKey": "hidden-secret"}
        keys |= {"Version": 1, "SessionToken": token, "Expiration": expiry.isoformat()}
        self.file.with_suffix(".new").write_text(json.dumps(keys))
        self.file.with_suffix(".new").rename(self.file)
        self.valid.add(token)
        return token

    def check(self, request):
        self.latest = token = request.headers["x-amz-security-token"]
        if token not in self.valid:
            self.refusals += 1
            return error(
                400, "ExpiredToken", f"{token[:99]} is over.", f"<Token-0>{token}</Token-0>"
            )


def test_temporary_keys_are_renewed_before_they_expire(bucket, proxy, no_keys, tmp_path):
    issuer = Issuer(tmp_path, proxy)
    issuer.issue(12)
    with Checkpointer(bucket.url(), {}) as ckpt:
        second, steps = issuer.issue(3600), itertools.count(1)
        eventually(
            lambda: ckpt.save(next(steps)).wait() or time.sleep(0.2) or issuer.latest == second
        )
    assert issuer.refusals == 0


def test_keys_that_are_refused_are_renewed_and_until_then_it_is_an_outage(
    bucket, proxy, no_keys, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("STILLFRAME_TIMEOUT", "8")
    issuer, state = Issuer(tmp_path, proxy), {"x": np.zeros(9 << 20, np.uint8)}
    issuer.issue(3600)
    with Checkpointer(bucket.url(), state) as ckpt:
        ckpt.save(1), ckpt.wait()
        issuer.valid.clear(), issuer.issue(3600)
        ckpt.save(2), ckpt.wait()
        assert issuer.refusals > 0
        issuer.valid.clear(), issuer.file.unlink()
        with pytest.raises(stillframe.UnreachableError, match=r"ExpiredToken.*by hand") as outage:
            ckpt.save(3).wait()
        issuer.issue(3600)
        ckpt.save(4).wait()
    assert "could not be renewed" in caplog.text and "hidden" not in caplog.text + str(outage.value)
    assert steps_in(bucket.url())[-2:] == [2, 4]


def test_no_secret_is_on_a_command_line(bucket, tmp_path, monkeypatch):
    write_program(
        tmp_path / "python",
        f'#!/bin/sh\necho "$@" > {tmp_path}/words\nexec {sys.executable} "$@"\n',
    )
    (tmp_path / "config").touch()
    monkeypatch.setenv("STILLFRAME_PYTHON", str(tmp_path / "python"))
    report = stillframe_command("doctor", bucket.url())
    words = (tmp_path / "words").read_text()
    assert "botocore" in words and SECRET not in words + report.stdout + report.stderr


def test_a_certificate_is_verified_by_its_authority_and_its_name(bucket, tmp_path, monkeypatch):
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", tmp_path / "key", "-out", tmp_path / "certificate"]
    run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
        monkeypatch.delenv(name, raising=False)
    with contextlib.closing(Proxy(bucket.store, tls)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        with pytest.raises(stillframe.DeniedError, match=r"cannot be verified.*AWS_CA_BUNDLE"):
            Checkpointer(bucket.url(), {})
        assert proxy.seen == []
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "certificate"))
        assert "HTTPS" in round_trip(bucket.url())["route"]
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://localhost:{proxy.own_port}")
        with pytest.raises(stillframe.DeniedError, match="cannot be verified"):
            Checkpointer(bucket.url(), {})


def test_a_profile_may_put_the_bucket_in_the_hosts_name(bucket, proxy, tmp_path, monkeypatch):
    def move_to_path(request):
        name, _, _ = request.headers["host"].partition(".localhost")
        request.path = f"/{name}{request.path}".removesuffix("/")

    proxy.fault = move_to_path
    (tmp_path / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://localhost:{proxy.own_port}")
    round_trip(bucket.url())
    assert len(bucket.keys("run/step-")) == 3


def signature_for_google(request):
    """As Cloud Storage's documentation of V4 signatures has it."""
    _, day, region, _ = request.scope
    names = request.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0]
    lines = "".join(f"{name}:{request.headers[name]}\n" for name in sorted(names.split(";")))
    query = urlencode(sorted(request.query.items()), quote_via=quote)
    canonical = "\n".join([request.method, request.path, query, lines, names, "UNSIGNED-PAYLOAD"])
    scope = [day, region, "storage", "goog4_request"]
    statement = ["GOOG4-HMAC-SHA256", request.headers["x-goog-date"], "/".join(scope)]
    key = f"GOOG4{SECRET}".encode()
    for text in [*scope, "\n".join([*statement, hashlib.sha256(canonical.encode()).hexdigest()])]:
        key = hmac.digest(key, text.encode(), "sha256")
    return key.hex()


def test_googles_store_gets_its_own_headers_and_none_of_amazons(bucket, proxy, monkeypatch):
    def translate(request):
        headers = request.headers
        if not headers["authorization"].endswith(signature_for_google(request)):
            return error(403, "SignatureDoesNotMatch")
        fences = headers.pop("x-goog-if-generation-match", None) == "0"
        if any(name.startswith("x-amz-") for name in headers) or (fences and request.kind != "put"):
            return error(400, "InvalidArgument")
        headers.pop("if-none-match", None)
        request.headers = {k.replace("x-goog-", "x-amz-"): v for k, v in headers.items()}
        request.headers |= {"if-none-match": "*"} if fences else {}
        reply = request.forward()
        reply.headers = {k.replace("x-amz-", "x-goog-"): v for k, v in reply.headers.items()}
        return reply

    proxy.fault = translate
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://storage.googleapis.localhost:{proxy.own_port}")
    stillframe.save({"x": np.ones(9 << 20, np.uint8)}, bucket.url("a b"), 1)
    assert stillframe.load(bucket.url("a b"))["x"].min() == 1 and proxy.count("complete") == 1
