"""The parsers in Python, under atheris. The first byte picks one of PARSERS.

It takes libFuzzer's arguments, and puts its seeds into the last if that is a folder.
"""

import argparse
import dataclasses
import enum
import json
import marshal
import os
import random
import resource
import sys
import uuid
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from zoneinfo import ZoneInfo

import atheris
import numpy as np
import psutil
import torch

with atheris.instrument_imports(include=["stillframe"]):
    from stillframe import Error
    from stillframe._standby import orders
    from stillframe._tree import classes
    from stillframe._tree.decode import Composite, Scalar, Stored, decode, rebuild
    from stillframe._tree.encode import Encoder
    from stillframe._tree.json_text import to_json

ROWS = 8
SPARE_BYTES = 256 << 20


def forbidden(*arguments):
    """Not an Exception, which the decoder would report as damage."""
    raise SystemExit("loading has called a method of a stored class")


Color = enum.Enum("Color", "RED GREEN")
Mode = enum.Flag("Mode", "READ WRITE")
Bits = enum.IntFlag("Bits", "LOW HIGH")
Point = namedtuple("Point", "x y", defaults=[0])


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    size: int = 1


@dataclasses.dataclass
class Guarded:
    rate: float
    __post_init__ = __setattr__ = __setstate__ = forbidden


# ---- Values ----


def new_rows():
    return [Stored("t", "float32", 4, (1,), (1,), -1, row, 0, 4) for row in range(ROWS)]


def placeholders_in(value):
    """Goes through a value as a load does."""
    if isinstance(value, (Stored, Scalar)):
        return [value]
    if isinstance(value, Composite):
        return [value, *placeholders_in(value.parts)]
    found = []
    rebuild(value, lambda _, item: found.extend(placeholders_in(item)) or item)
    return found


def encoded(value):
    return to_json(Encoder().encode_all(value)).encode()


def is_document(text, lenient=False):
    rows, modules, were_read = new_rows(), len(sys.modules), []

    def read(stored, kind):
        were_read.append(stored.buffer)
        return kind(stored.span_bytes)

    try:
        value = decode(text, rows, "it", read=read, lenient=lenient)
        found = placeholders_in(value)
    except (Error, RecursionError):
        return False
    assert len(set(were_read)) == len(were_read), "a row was read twice"
    assert len(sys.modules) == modules, "loading has imported a module"
    for stored in (each for each in found if isinstance(each, Stored)):
        assert any(stored is row for row in rows), "a tensor is forged"
    assert sum(len(row.boxes or ()) for row in rows) <= ROWS, "boxes outnumber the tensors"
    if found or lenient:
        return True
    try:
        again = encoded(value)
    except Error:
        return False
    # What can be saved can be loaded. Only the order within a set may change.
    assert sorted(encoded(decode(again, [], "it"))) == sorted(again)
    return True


def document_seeds():
    ordered = OrderedDict(w=1)
    ordered._metadata = {"": {"version": 1}, "a": {"version": 2}}
    zone = timezone(timedelta(hours=1), "CET")
    groups = [
        [2**70, float("nan"), 1j, "\0\ud800", b"a", bytearray(b"b"), range(1, 9, 2)],
        [(1,), {2}, frozenset([3]), deque([4], 5), {6: 7, "$": 8}],
        [ordered, Counter(a=1), defaultdict(list, a=[])],
        [Path("/a"), PureWindowsPath("c:/a"), Decimal("1.5"), Fraction(1, 3), uuid.UUID(int=1)],
        [date(2000, 1, 2), time(3, tzinfo=zone), datetime(2000, 1, 2, tzinfo=ZoneInfo("UTC"))],
        [Color.RED, Mode.READ | Mode.WRITE, Bits(7), {Color.GREEN: Point(1)}],
        [{Frozen()}, classes.make(Guarded, {"rate": 1}), argparse.Namespace(a=1)],
        [np.float16(1), torch.Size([2]), torch.int8, torch.device("cuda:1"), torch.__version__],
    ]
    tensors = [
        {"$tensor": 0, "parameter": True, "requires_grad": False},
        {"$tensors": 1, "keys": ["a", 0], "inner": ["m"]},
        {"$boxes": 3, "count": 2, "scalar": False},
        {"$composite": "sparse_coo", "parts": {"values": {"$array": 5}}, "details": {}},
        {"$item": 1.5, "dtype": "float32", "device": -1},
    ]
    in_rows = [{"$bytes_row": 0}, {"$bytearray_row": 1}, {"$number": 2}]
    return [*map(encoded, groups), *(json.dumps(nodes).encode() for nodes in (tensors, in_rows))]


# ---- The standby ----

RECORDS = os.memfd_create("records")
ORDERS = f"{os.getpid()} 1 {RECORDS} -1 0 2 1 -1 3 why it stopped"


def take_orders(environment):
    os.environ.update({name: environment[name] for name in (orders.VARIABLE, "PYTHONPATH")})
    return orders.Orders()


def are_orders(text):
    """A worker is told what its launcher was. A ValueError leaves the process with no standby."""
    try:
        first = take_orders({orders.VARIABLE: os.fsdecode(text), "PYTHONPATH": "own"})
    except ValueError:
        return False
    second = take_orders(first.passed_on({"PYTHONPATH": "own"}, first.worker, first.wake))
    told = {"parent": first.pid, "limit": -1, "why_limited": ""}
    assert vars(second) == vars(first) | told
    return True


def are_records(data):
    """A kill leaves part of a record, and other processes then append.

    Each line is one: u8 its key, u8 how much of its end is lost, and its value.
    """
    os.ftruncate(RECORDS, 0)
    written, owed, is_cut = set(), set(), False
    for line in data.split(b"\n"):
        key, lost, value = *line[:2].ljust(2, b"\0"), line[2:]
        start = os.fstat(RECORDS).st_size
        OWN_ORDERS.write_record(key, value)
        os.ftruncate(RECORDS, max(start, os.fstat(RECORDS).st_size - lost))
        written.add((key, value))
        is_cut |= lost > 0
        owed |= set() if is_cut else {key}
    found = {key: marshal.loads(record) for key, record in OWN_ORDERS.read_records().items()}
    assert found.items() <= written, "a record was read that nobody wrote"
    assert found.keys() >= owed, "a whole record was lost"
    return bool(found)


os.environ.clear()
OWN_ORDERS = take_orders({orders.VARIABLE: ORDERS, "PYTHONPATH": ""})

# ---- The target ----

PARSERS = {
    b"v": is_document,
    b"l": lambda text: is_document(text, lenient=True),
    b"o": are_orders,
    b"r": are_records,
}
DOCUMENTS = document_seeds()
SEEDS = [
    *(kind + text for kind in (b"v", b"l") for text in DOCUMENTS),
    b"o" + ORDERS.encode(),
    b"ra\0whole\nb\3cut short\nc\0later",
]


def fuzz(data):
    return PARSERS.get(data[:1], is_document)(data[1:])


def places_in(node):
    keys = list(node) if type(node) is dict else range(len(node)) if type(node) is list else ()
    return [place for key in keys for place in [(node, key), *places_in(node[key])]]


def mutate(data, most_bytes, seed):
    """A changed byte seldom leaves JSON, so half of the changes graft a node of a seed."""
    choose = random.Random(seed).choice
    try:
        tree = [json.loads(data[1:])]
        node, key = choose(places_in(tree))
    except (ValueError, RecursionError):
        return atheris.Mutate(data, most_bytes)
    if choose([True, False]):
        return atheris.Mutate(data, most_bytes)
    donor, own = choose(places_in([json.loads(choose(DOCUMENTS))]))
    node[key] = choose([donor[own], [node[key], donor[own]]])
    return (data[:1] + json.dumps(tree[0], separators=(",", ":")).encode())[:most_bytes]


if __name__ == "__main__":
    for number, seed in enumerate(SEEDS):
        assert fuzz(seed), seed
        if os.path.isdir(sys.argv[-1]):
            Path(sys.argv[-1], f"seed-{number}").write_bytes(seed)
    most = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    atheris.Setup(sys.argv, fuzz, custom_mutator=mutate)
    atheris.Fuzz()
