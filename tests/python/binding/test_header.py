"""What Python reads from stillframe.h, beside what the compiler makes of the same file."""

import ctypes
import re

from helpers import run
from settings import ROOT

from stillframe._binding import header, native

TEXT = (ROOT / "include/stillframe.h").read_text()


def test_sizes_offsets_and_constants_are_the_compilers(tmp_path):
    facts = {f"SF_{name}": value for name, value in header.CONSTANTS.items()}
    facts["SF_AUTO"] = native.AUTO
    for name in re.findall(r"^struct (\w+) {", TEXT, re.MULTILINE):
        kind = header.TYPES[name]
        facts[f"sizeof(struct {name})"] = ctypes.sizeof(kind)
        for field, _ in kind._fields_:
            facts[f"offsetof(struct {name}, {field})"] = getattr(kind, field).offset
            facts[f"sizeof((struct {name} *)0)->{field}"] = getattr(kind, field).size
    assert "offsetof(struct sf_snapshot_info, extra)" in facts
    checks = [f'_Static_assert({fact} == {value}ULL, "{fact}");' for fact, value in facts.items()]
    (tmp_path / "facts.c").write_text("\n".join(["#include <stillframe.h>", *checks]))
    run(["cc", "-fsyntax-only", "-I", ROOT / "include", tmp_path / "facts.c"])


def test_every_function_has_its_types():
    names = re.findall(r"^SF_API .*?(\w+)\(", TEXT, re.MULTILINE)
    assert [name for name in names if getattr(header.lib, name).argtypes is None] == []
    due, pointer = header.lib.sf_due, ctypes.POINTER
    assert list(due.argtypes) == [
        *(ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int, pointer(ctypes.c_bool))
    ]
    assert header.lib.sf_unstored_step.restype is ctypes.c_int64
    assert header.lib.sf_reader_contents.restype is pointer(native.Contents)
    assert header.lib.sf_reader_rank_contents.argtypes[2] is pointer(pointer(native.Contents))
