"""Segments, read and written from docs/reference/format.md alone, with libxxhash's digests."""

import json
import struct
from pathlib import Path

import xxhash

PAGE, CHUNK = 4096, 2**20


def digest(data):
    return xxhash.xxh3_128_intdigest(data).to_bytes(16, "little")


def seal(trailer, path):
    return digest(trailer + Path(path).stem.encode())


def read_chunks(path):
    """Yields each chunk's bytes and the digest that the index has for it."""
    whole = Path(path).read_bytes()
    magic, version, count, start, of_index, of_trailer = struct.unpack("<8s3Q16s16s", whole[-64:])
    assert (magic, version) == (b"stillfrm", 1)
    assert (of_index, of_trailer) == (digest(whole[start:-64]), seal(whole[-64:-16], path))
    for offset, size, codec, stored in struct.iter_unpack("<QII16s", whole[start:][: 32 * count]):
        assert codec == 0
        yield whole[offset : offset + size], stored


def read_record(path):
    return b"".join(data for data, _ in read_chunks(path))


def write_record(path, payload, version=1):
    chunks = [(at, payload[at : at + CHUNK]) for at in range(0, len(payload), CHUNK)]
    data = payload + bytes(-len(payload) % PAGE)
    index = b"".join(struct.pack("<QII16s", at, len(c), 0, digest(c)) for at, c in chunks)
    index += bytes(-(len(index) + 64) % PAGE)
    trailer = struct.pack("<8s3Q16s", b"stillfrm", version, len(chunks), len(data), digest(index))
    Path(path).write_bytes(data + index + trailer + seal(trailer, path))


def replace_manifest(commit_path, manifest_path, payload):
    """Stores any bytes as a manifest, with every digest right."""
    write_record(manifest_path, payload)
    commit = json.loads(read_record(commit_path))
    commit["manifests"][0]["digest"] = xxhash.xxh3_128_hexdigest(payload)
    write_record(commit_path, json.dumps(commit).encode())
