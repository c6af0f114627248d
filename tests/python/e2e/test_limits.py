"""Input past a limit of docs/reference/limits.md is refused with its cause, in little memory."""

import json
import os
import resource
import socket
import struct
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import stillframe_command, stored_file
from stored_format import CHUNK, PAGE, digest, read_record, replace_manifest, seal, write_record

import stillframe
from stillframe._core import reader

MEMORY = 256 * 10**6
ENDLESS = {"$range": [0, 2**40, 1]}


@contextmanager
def refused(message):
    """What passes the bound fails to allocate, and so gives another message."""
    held = 1024 * int(Path("/proc/self/status").read_text().partition("VmData:")[2].split()[0])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + MEMORY, before[1]))
    try:
        with pytest.raises(stillframe.Error, match=message):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def command_refuses(message, *arguments):
    bounds = ["prlimit", f"--data={MEMORY}", "--nofile=256"]
    result = stillframe_command(*arguments, status=1, prefix=bounds)
    assert message in result.stdout + result.stderr


# ---- What a caller passes ----


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


CALLS = {
    "nesting": (lambda at: stillframe.save(nested(101), at, step=1), "100 levels"),
    "dimensions": (lambda at: stillframe.save(torch.ones([1] * 65), at, step=1), "64 dimensions"),
    "step": (lambda at: stillframe.save({}, at, step=2**63), "step"),
    "tag": (lambda at: stillframe.save({}, at, step=1, tag="t" * 256), "255 bytes"),
    "members": (lambda at: stillframe.load([at / str(n) for n in range(65)]), "over 64 members"),
    "path": (lambda at: stillframe.load(at / ("a/" * 2048)), "long"),
    "meta": (lambda at: stillframe.Checkpointer(at, {}, meta={"a": "x" * 2**22}), "4 MiB"),
}


@pytest.mark.parametrize("limit", CALLS)
def test_a_call_past_a_limit_is_refused_and_commits_nothing(location, limit):
    call, message = CALLS[limit]
    with refused(message):
        call(location)
    assert not list(location.glob("*.commit.sf"))


# ---- Crafted snapshots, with every digest right ----


def text(value):
    return value.encode() + b"\0"


def tensor(name="t", shape=(1,), item_bytes=1, offset=0):
    fields = struct.pack("<IiIIQQ", item_bytes, -1, 0, len(shape), 0, offset)
    lists = struct.pack(f"<{2 * len(shape)}q", *shape, *[1] * len(shape))
    return len(shape), text(name) + text(f"uint{8 * item_bytes}") + fields + lists


class Crafted:
    """A real snapshot of one chunk, whose manifest and commit can be replaced."""

    def __init__(self, location):
        data = np.full(CHUNK, 7, np.uint8)
        stillframe.save(data, location, step=1)
        self.location, self.digest = location, digest(data.tobytes())
        self.data, self.manifest, self.commit = (
            stored_file(location, 1, kind) for kind in ("data", "manifest", "commit")
        )

    def chunk(self, segment=0, stored_bytes=CHUNK, codec=0):
        return struct.pack("<IQII16s", segment, 0, stored_bytes, codec, self.digest)

    def write(self, segments=None, chunks=None, tensors=None, document=None):
        segments, chunks = segments or [self.data.stem], chunks or [self.chunk()]
        tensors = tensors or [tensor()]
        values = json.dumps({"stillframe": 1} | document, separators=(",", ":")) if document else ""
        payload = [
            struct.pack("<Q", len(segments)),
            *map(text, segments),
            struct.pack("<QQ", 1, len(chunks) * CHUNK),
            *chunks,
            struct.pack("<QQ", len(tensors), sum(dimensions for dimensions, _ in tensors)),
            *(entry for _, entry in tensors),
            text(values),
        ]
        replace_manifest(self.commit, self.manifest, b"".join(payload))

    def change_commit(self, change):
        commit = json.loads(read_record(self.commit))
        write_record(self.commit, json.dumps(commit | change(commit)).encode())

    def assert_refused(self, message):
        command_refuses(message, "verify", self.location)
        with refused(message):
            stillframe.load(self.location)


@pytest.fixture
def crafted(location):
    return Crafted(location)


def test_a_crafted_snapshot_at_the_limits_loads(crafted):
    name = "n" * 4096
    crafted.write(tensors=[tensor(name, shape=(1,) * 64)])
    assert stillframe.load(crafted.location)[name].item() == 7


MANIFESTS = {
    "name": lambda c: c.write(tensors=[tensor("n" * 4097)]),
    "dimensions": lambda c: c.write(tensors=[tensor(shape=(1,) * 65)]),
    "span": lambda c: c.write(tensors=[tensor(shape=(2**48 + 1,))]),
    "chunk": lambda c: c.write(chunks=[c.chunk(stored_bytes=CHUNK + 1, codec=1)]),
    "segments": lambda c: c.write(segments=[c.data.stem] * (2**16 + 1)),
    "links": lambda c: c.write(segments=[c.data.stem] + [c.manifest.stem] * 65),
    "tensors": lambda c: replace_manifest(
        c.commit, c.manifest, struct.pack("<4Q", 0, 0, 2**24 + 1, 0) + bytes(64)
    ),
    "chunks": lambda c: replace_manifest(
        c.commit, c.manifest, struct.pack("<3Q", 0, 1, (2**25 + 1) * CHUNK) + bytes(64)
    ),
}


@pytest.mark.parametrize("limit", MANIFESTS)
def test_a_manifest_past_a_limit_is_damage(crafted, limit):
    MANIFESTS[limit](crafted)
    crafted.assert_refused("is not a manifest")


@pytest.mark.parametrize(("kind", "size"), [("manifest", 5 * 2**30), ("commit", 33 * 2**20)])
def test_a_record_that_is_too_long_is_not_read(crafted, kind, size):
    os.truncate(getattr(crafted, kind), size)
    crafted.assert_refused("larger than the limit")


def test_an_index_of_too_many_chunks_is_not_read(crafted):
    count = 2**25 + 1
    trailer = struct.pack("<8s3Q16s", b"stillfrm", 1, count, CHUNK, bytes(16))
    with open(crafted.data, "r+b") as file:
        file.seek(CHUNK + 32 * (count - 1) + PAGE - 64)
        file.write(trailer + seal(trailer, crafted.data))
    command_refuses("has the wrong length", "verify", crafted.location)


def test_one_chunk_cannot_stand_for_many(crafted):
    crafted.write(chunks=[crafted.chunk()] * 1000)
    crafted.assert_refused("is cut short")


def test_one_segment_cannot_stand_for_many(crafted):
    crafted.write([crafted.data.stem] * 1000, [crafted.chunk(n) for n in range(1000)])
    crafted.assert_refused("twice")


def test_one_manifest_cannot_stand_for_many_ranks(crafted):
    crafted.change_commit(lambda commit: {"manifests": commit["manifests"] * 1000})
    crafted.assert_refused("is not a commit")


def test_a_manifest_cannot_link_to_itself(crafted):
    crafted.write([crafted.data.stem, crafted.manifest.stem], [crafted.chunk(1)])
    crafted.assert_refused("lacks a chunk")


def test_a_commit_that_nests_without_end_is_damage(crafted):
    write_record(crafted.commit, b"[" * 10**6)
    crafted.assert_refused("is not a commit")


def test_a_packed_chunk_cannot_unpack_to_more_than_a_chunk(crafted):
    body = struct.pack("<IHHIIB", 2**32 - 1, 1, 1, 1, 1, 0)
    packed = digest(body) + body
    index = crafted.chunk(stored_bytes=len(packed), codec=1)[4:].ljust(PAGE - 64, b"\0")
    trailer = struct.pack("<8s3Q16s", b"stillfrm", 1, 1, PAGE, digest(index))
    crafted.data.write_bytes(
        packed.ljust(PAGE, b"\0") + index + trailer + seal(trailer, crafted.data)
    )
    crafted.write(chunks=[crafted.chunk(stored_bytes=len(packed), codec=1)])
    crafted.assert_refused("does not unpack")


def test_packed_chunks_that_claim_more_than_the_machine_has_are_not_allocated(crafted, monkeypatch):
    monkeypatch.setattr(reader, "_memory_and_swap", lambda: 10**9)
    crafted.write(chunks=[crafted.chunk(stored_bytes=33, codec=1)] * 1000)
    with refused("more than this machine's 1.0 GB"):
        stillframe.load(crafted.location)


def test_views_that_are_each_loaded_alone_count_together(crafted, monkeypatch):
    monkeypatch.setattr(reader, "_memory_and_swap", lambda: 10**8)
    crafted.write(tensors=[tensor(str(n), (500_000,), 2, 2 * n + 1) for n in range(1000)])
    with refused("more than this machine's 0.1 GB"):
        stillframe.load(crafted.location)


def test_the_machines_memory_is_known():
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert 10**8 < reader._memory_and_swap() < 1000 * memory


@pytest.mark.parametrize(
    "document",
    [
        {"state": {"$ordered": {}, "metadata": {}, "version_1": ENDLESS}},
        {"state": {"$tuple": ENDLESS}},
        {"state": {}, "random": {"python": [3, ENDLESS, None]}},
        {"state": {}, "optimizers": [{"path": "", "parameters": ENDLESS}]},
    ],
)
def test_a_range_cannot_stand_for_a_list(crafted, document):
    crafted.write(document=document)
    with refused("a range stands where a list should"):
        stillframe.Checkpointer(crafted.location, {}).restore()


@pytest.mark.parametrize(
    "state",
    [
        {"$python": ["Fraction", {"$int": hex(3**50000)}, 7]},
        {"$python": ["Fraction", "1e999999999"]},
        {"$python": ["ZoneInfo", "os.path/x"]},
        {"$enum": "re.RegexFlag", "names": [], "rest": hex(2**2000)},
        {"$enum": "re.RegexFlag", "names": ENDLESS, "rest": "0"},
        {"$fields": ENDLESS, "class": "argparse.Namespace"},
    ],
    ids=range(6),
)
def test_a_value_that_would_take_long_to_build_is_damage(crafted, state):
    crafted.write(document={"state": state})
    with refused("malformed"):
        stillframe.load(crafted.location, step=1)


@pytest.mark.parametrize(
    "node",
    [{"$boxes": 0, "count": 4}, {"$tensors": 0, "keys": ["a", "b"], "inner": ["c", "d"]}],
    ids=["boxes", "tensors"],
)
def test_a_few_bytes_of_values_cannot_name_all_tensors_again_and_again(crafted, node):
    crafted.write(tensors=[tensor()] * 4, document={"state": [node]})
    assert len(stillframe.load(crafted.location)) == 1
    crafted.write(tensors=[tensor()] * 4, document={"state": [node] * 2})
    with refused("more tensors than there are"):
        stillframe.load(crafted.location, step=1)


@pytest.mark.parametrize(
    "name", ["subprocess.Popen", "stillframe._tree.decode.Stored", "builtins.dict"]
)
def test_a_snapshot_can_name_no_class_but_a_record(crafted, name):
    crafted.write(document={"state": {"$fields": {}, "class": name}})
    with refused("another kind of class"):
        stillframe.load(crafted.location)


# ---- Imports ----


def header_of(entries):
    body = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return struct.pack("<Q", len(body)) + body


def empty(shape=(0,)):
    return {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}


HEADERS = {
    "values": (lambda: header_of(b'{"a":[' + b"{}," * 2**21 + b"0]}"), "4194304 values"),
    "nesting": (lambda: header_of(b'{"a":' + b"[" * 10**6), "depth"),
    "name": (lambda: header_of({"n" * 3073: empty()}), "longer than 3072 bytes"),
    "dimensions": (lambda: header_of({"t": empty((0,) * 65)}), "64 dimensions"),
    "span": (lambda: header_of({"t": empty((2**48 + 1,))}), "256 TiB"),
}


@pytest.mark.parametrize("limit", HEADERS)
def test_a_header_past_a_limit_is_refused(tmp_path, location, limit):
    make, message = HEADERS[limit]
    (tmp_path / "in").write_bytes(make())
    command_refuses(message, "import", tmp_path / "in", location, "--step", 1)


def test_a_header_that_is_too_long_is_not_read(tmp_path, location):
    (tmp_path / "in").write_bytes(struct.pack("<Q", 10**8 + 1))
    os.truncate(tmp_path / "in", 2 * 10**8)
    command_refuses("the limit is 100 MB", "import", tmp_path / "in", location, "--step", 1)


@pytest.mark.parametrize(
    ("tensors", "files", "message"),
    [(16385, 16385, "over 16384 files"), (2**20, 1, "1048576 values")],
)
def test_an_index_past_a_limit_opens_no_shard(tmp_path, location, tensors, files, message):
    entries = ",".join(f'"{n}":"{n % files}"' for n in range(tensors))
    (tmp_path / "in.json").write_text('{"weight_map":{' + entries + "}}")
    command_refuses(message, "import", tmp_path / "in.json", location, "--step", 1)


# ---- Servers ----


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("#" * 2**22, "under 4 MiB"),
        ("t" * 65 + " " + "ab" * 16, "up to 64 letters"),
        ("t " + "ab" * 129, "32 to 256 hexadecimal digits"),
    ],
    ids=["file", "tenant", "key"],
)
def test_keys_past_a_limit_start_no_server(tmp_path, keys, message):
    (tmp_path / "keys").write_text(keys)
    options = ["--listen", "127.0.0.1:0", "--drive", tmp_path / "drive", "--pool", "16M"]
    command_refuses(message, "serve", *options, "--keys", tmp_path / "keys")


def test_a_server_refuses_a_long_message_and_a_long_run_and_goes_on(serve):
    server = serve()
    host, port = server.addresses["listen"].split(":")
    with socket.create_connection((host, port), timeout=120) as connection:
        connection.sendall(b"SF" + struct.pack("<HI", 32, 2**32 - 1))
        assert b"passes the limit of 8192" in connection.makefile("rb").read()
    command_refuses("longer than 255 bytes", "ls", server.url("r" * 256))
    stillframe.save({}, server.url("r" * 255), step=1)
    assert server.peak_memory() < MEMORY
