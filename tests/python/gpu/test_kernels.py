import os
import random
import shutil
import sys

import pytest
import torch
from helpers import assert_same, run, stored_file
from stored_format import digest, read_chunks

import stillframe

MIB = 2**20
LARGE = [edge + step for edge in (4096, 5120, 8192, 9216, MIB) for step in (-65, -1, 0, 1, 64)]


def save_and_compare_digests(location, tensors):
    """A save digests on the GPU, and moves the bytes with the copy kernel."""
    with stillframe.Checkpointer(location, {"tensors": tensors}) as ckpt:
        ckpt.save(1)
    assert ckpt.stats()["spare_peak_bytes"] > 0
    expected = [chunk.cpu().numpy().tobytes() for t in tensors for chunk in t.split(MIB)]
    stored = list(read_chunks(stored_file(location, 1, "data")))
    assert [found for _, found in stored] == [digest(chunk) for chunk in expected]
    assert all(data == chunk for (data, _), chunk in zip(stored, expected, strict=True))


def test_digests_equal_libxxhashs_at_every_length_and_alignment(location):
    rng = random.Random(0)
    lengths = [*range(1, 2200), *LARGE, *(rng.randrange(3 * MIB) + 1 for _ in range(4))]
    torch.manual_seed(0)
    memory = torch.randint(256, (17 * (sum(lengths) + 64 * len(lengths)),), dtype=torch.uint8)
    memory, tensors, start = memory.cuda(), [], 0
    for length in lengths:
        for alignment in range(17):
            tensors.append(memory[start + alignment :][:length])
            start += (length + 63) // 32 * 32
    save_and_compare_digests(location, tensors)


def test_tensors_that_end_with_their_allocation(location):
    """What compute-sanitizer watches: any byte read past a tensor is outside its allocation."""
    lengths = [1, 3, 4, 9, 17, 129, 240, 241, 1023, 1024, 1025, *LARGE]
    tensors = [
        torch.randint(256, (skip + length,), dtype=torch.uint8).cuda()[skip:]
        for length in lengths
        for skip in (0, 1, 4)
    ]
    save_and_compare_digests(location, tensors)
    assert_same(stillframe.load(location)["tensors"], tensors)


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool):
    tests = [f"{__file__}::test_tensors_that_end_with_their_allocation"]
    if tool == "memcheck":
        tests.append(f"{os.path.dirname(__file__)}/test_capture.py::test_a_run_resumes_bit_for_bit")
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable]
    result = run(
        [*command, "-m", "pytest", "-q", *tests],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    )
    assert "ERROR SUMMARY: 0 errors" in result.stdout
