"""A real S3 server on loopback: MinIO where `make test` could install it, and otherwise moto's."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys

from serving import eventually
from settings import ROOT

KEY, SECRET = "test-key", "test-secret-0123456789"
MINIO = ROOT / ".venv/minio/bin/minio"
IS_MINIO = MINIO.exists()
NAME = "MinIO" if IS_MINIO else "moto's server, since MinIO is not installed"
PROXIES = ("http_proxy", "https_proxy", "no_proxy")


def isolate(monkeypatch, home):
    """Nothing of this machine's own account is read, and no other host is ever asked."""
    for name in [*os.environ]:
        if name.startswith("AWS_") or name.lower() in PROXIES:
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(home / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(home / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(home / "boto"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    # Without this, botocore misreads the reply after the one to an empty upload to MinIO.
    monkeypatch.setenv("BOTO_EXPERIMENTAL__NO_EMPTY_CONTINUE", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


class ObjectStore:
    def __init__(self, directory):
        # Only here, so that the other tests run where it is not installed.
        import botocore.session
        from botocore.config import Config

        with socket.create_server(("127.0.0.1", 0)) as holder:
            self.port = holder.getsockname()[1]
        self.directory, self.endpoint = directory, f"http://127.0.0.1:{self.port}"
        self.numbers = itertools.count()
        self.client = botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(proxies={}, retries={"max_attempts": 0}),
        )
        self.start()

    def start(self):
        if IS_MINIO:
            words = [
                MINIO,
                "server",
                "--address",
                f"127.0.0.1:{self.port}",
                self.directory / "data",
            ]
            off = ("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER")
            own = dict.fromkeys(off, "off") | {
                "MINIO_ROOT_USER": KEY,
                "MINIO_ROOT_PASSWORD": SECRET,
            }
        else:
            words = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
            own = {"PYTHONPATH": str(ROOT / ".venv/moto")}
        own |= {"HOME": str(self.directory), "PATH": os.environ["PATH"]}
        with open(self.directory / "log", "a") as log:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *words], env=own, stdout=log, stderr=log
            )
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with contextlib.suppress(Exception):
            return self.client.list_buckets()

    def stop(self):
        self.process.kill()
        self.process.wait()


class Bucket:
    def __init__(self, store):
        self.store, self.client, self.name = store, store.client, f"bucket-{next(store.numbers)}"
        self.client.create_bucket(Bucket=self.name)

    def url(self, prefix="run"):
        return f"s3://{self.name}/{prefix}"

    def keys(self, words=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [key for key in pages.search("Contents[].Key") if key and words in key]

    def uploads(self, key=""):
        """The keys of the unfinished uploads. MinIO lists one key's, or those of all buckets."""
        found = self.client.list_multipart_uploads(Bucket=self.name, Prefix=key)
        return sorted(it["Key"] for it in found.get("Uploads", []) if self._is_own(it))

    def _is_own(self, upload):
        with contextlib.suppress(self.client.exceptions.NoSuchUpload):
            where = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
            return self.client.list_parts(Bucket=self.name, **where)

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def flip_bit(self, key, bit):
        data = bytearray(self.read(key))
        data[bit // 8] ^= 1 << bit % 8
        self.write(key, data)

    def remove(self, words=""):
        for key in self.keys(words):
            self.client.delete_object(Bucket=self.name, Key=key)
