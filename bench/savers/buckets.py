"""Ways to put a host state into a bucket, and to get it back into the same tensors."""

import io
import os
from typing import Any

import torch

import stillframe
from bench.harness.object_store import BUCKET


class Way:
    """`flat` is the memory of all the tensors, so a peer that moves bytes has nothing to pack."""

    def __init__(self, prefix: str, state: dict[str, torch.Tensor], flat: torch.Tensor) -> None:
        self.prefix, self.state, self.flat = prefix, state, flat
        self.url, self.endpoint = f"s3://{BUCKET}/{prefix}", os.environ["AWS_ENDPOINT_URL"]

    def save(self, number: int) -> None:
        raise NotImplementedError

    def restore(self, number: int) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        """Comes before each save, and is not timed."""

    def settle(self) -> None:
        """Waits for what goes on after a save has returned."""


class Stillframe(Way):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.checkpointer = stillframe.Checkpointer(self.url, self.state, keep=1)

    def save(self, number: int) -> None:
        self.checkpointer.save(number).wait()

    def restore(self, number: int) -> None:
        assert self.checkpointer.restore() == number

    def settle(self) -> None:
        self.checkpointer.wait()


class _Memory(io.RawIOBase):
    """A file over a tensor's own memory."""

    def __init__(self, flat: torch.Tensor) -> None:
        self.view, self.at = memoryview(flat.numpy()).cast("B"), 0

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self.at = offset + (0, self.at, len(self.view))[whence]
        return self.at

    def read(self, size: int = -1) -> bytes:
        piece = self.view[self.at :][: size if size >= 0 else None]
        self.at += len(piece)
        return bytes(piece)

    def readinto(self, into: Any) -> int:
        piece = self.view[self.at : self.at + len(into)]
        into[: len(piece)] = piece
        self.at += len(piece)
        return len(piece)

    def write(self, piece: Any) -> int:
        self.view[self.at : self.at + len(piece)] = piece
        self.at += len(piece)
        return len(piece)


class Boto3(Way):
    threads = 10

    def __init__(self, *arguments: Any) -> None:
        import boto3
        from boto3.s3.transfer import TransferConfig
        from botocore.config import Config

        super().__init__(*arguments)
        self.client = boto3.client("s3", config=Config(max_pool_connections=self.threads))
        self.config = TransferConfig(
            max_concurrency=self.threads, preferred_transfer_client="classic"
        )
        # Otherwise no more than ten parts of a stream are under way, whatever the threads.
        self.config.max_in_memory_upload_chunks = self.threads
        self.config.max_in_memory_download_chunks = self.threads

    def save(self, number: int) -> None:
        self.client.upload_fileobj(_Memory(self.flat), BUCKET, self.prefix, Config=self.config)

    def restore(self, number: int) -> None:
        self.client.download_fileobj(BUCKET, self.prefix, _Memory(self.flat), Config=self.config)


class Boto3Tuned(Boto3):
    threads = 32


class Crt(Way):
    """AWS's Common Runtime, as its command and boto3 drive it."""

    def __init__(self, *arguments: Any) -> None:
        import botocore.session
        from s3transfer import crt

        super().__init__(*arguments)
        session = botocore.session.Session()
        keys = crt.BotocoreCRTCredentialsWrapper(session.get_credentials())
        client = crt.create_s3_crt_client(
            "us-east-1", keys.to_crt_credentials_provider(), use_ssl=False
        )
        where = {"service_name": "s3", "region_name": "us-east-1", "endpoint_url": self.endpoint}
        self.manager = crt.CRTTransferManager(
            client, crt.BotocoreCRTRequestSerializer(session, where)
        )

    def save(self, number: int) -> None:
        self.manager.upload(f"/proc/self/fd/{self.file.fileno()}", BUCKET, self.prefix).result()

    def prepare(self) -> None:
        """It reads a file with no Python in the way, so it is given one in memory, for free."""
        self.file = open(os.memfd_create("state"), "wb")  # noqa: SIM115
        self.flat.numpy().tofile(self.file)

    def restore(self, number: int) -> None:
        self.manager.download(BUCKET, self.prefix, _Memory(self.flat)).result()


class DcpFsspec(Way):
    threads = 8

    def _writer(self) -> Any:
        import s3fs  # noqa: F401
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

        return FsspecWriter(
            self.url, thread_count=self.threads, sync_files=False, endpoint_url=self.endpoint
        )

    def _reader(self) -> Any:
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

        return FsspecReader(self.url, endpoint_url=self.endpoint)

    def save(self, number: int) -> None:
        import torch.distributed.checkpoint as dcp

        dcp.save(self.state, storage_writer=self._writer(), no_dist=True)

    def restore(self, number: int) -> None:
        import torch.distributed.checkpoint as dcp

        dcp.load(self.state, storage_reader=self._reader(), no_dist=True)


class DcpConnector(DcpFsspec):
    def _where(self) -> dict[str, Any]:
        from s3torchconnector import S3ClientConfig

        config = S3ClientConfig(force_path_style=True)
        return {"region": "us-east-1", "path": self.url, "s3client_config": config}

    def _writer(self) -> Any:
        from s3torchconnector.dcp import S3StorageWriter

        return S3StorageWriter(**self._where(), thread_count=self.threads, overwrite=True)

    def _reader(self) -> Any:
        from s3torchconnector.dcp import S3StorageReader

        return S3StorageReader(**self._where())


WAYS = {
    "stillframe": Stillframe,
    "boto3": Boto3,
    "boto3, 32 threads": Boto3Tuned,
    "CRT": Crt,
    "DCP, s3torchconnector": DcpConnector,
    "DCP, fsspec": DcpFsspec,
}
