import collections
import json
import random
import subprocess

import numpy as np
import pytest
import torch
from helpers import flip_bit, run_python, stored_file
from helpers import stillframe_command as command
from settings import COMMAND, LONG
from zero import config_of, job_of, needs_deepspeed, on_zero_ranks, train_in

import stillframe
from ranks import RankJob, on_ranks


def report(*arguments):
    result = subprocess.run(
        [COMMAND, "diff", "--json", *map(str, arguments)], capture_output=True, timeout=600
    )
    assert result.returncode in (0, 1), result.stderr
    found = json.loads(result.stdout)
    assert result.returncode == bool(found["differences"])
    return found


def differences(*arguments):
    return {row["path"]: row["difference"] for row in report(*arguments)["differences"]}


@pytest.fixture
def compare(location):
    steps = iter(range(1, 10**6, 2))

    def save_and_compare(first, second, look=differences):
        step = next(steps)
        stillframe.save(first, location, step=step)
        stillframe.save(second, location, step=step + 1)
        return look(location, "--step", step, "--step", step + 1)

    return save_and_compare


def test_it_names_each_kind_of_difference(compare, location):
    ones = torch.ones(2, 3)
    same = {"w": ones, "nan": torch.tensor(float("nan")), "none": None, "n": float("nan")}
    first = {"data": ones, "dtype": ones, "shape": ones, "type": ones, "removed": [1, 2]}
    second = {"data": ones * 2, "dtype": ones.int(), "shape": ones.T, "type": 1, "added": ones}
    first |= {
        "groups": [{"lr": 0.1, "eps": 0.0}],
        "keys": {0: 1, "0": 2},
        "sparse": ones.to_sparse(),
    }
    second |= {"groups": [{"lr": 0.2, "eps": -0.0}], "keys": {0: 1, "0": 3}}
    second["sparse"] = (ones * 2).to_sparse()
    found = compare(first | same, second | same)
    (sparse,) = (path for path in found if path.startswith("sparse/"))
    assert found == {
        name: name for name in ("data", "dtype", "shape", "type", "removed", "added")
    } | {
        "groups/0/lr": "value",
        "groups/0/eps": "value",
        "keys/0#2": "value",
        sparse: "data",
    }
    lines = command("diff", location, "--step", 1, status=1).stdout.splitlines()
    assert lines[:2] == [f"--- step 1 of {location}", f"+++ step 2 of {location}"]
    assert lines[-1].startswith("10 of ")
    assert {
        "~ data: float32[2, 3] differs",
        "~ shape: float32[2, 3] -> float32[3, 2]",
        "~ groups/0/lr: 0.1 -> 0.2",
        "- removed: [1, 2]",
        "+ added: float32[2, 3]",
    } <= set(lines)
    assert report(location, "--step", 1, "--key", "groups/0/lr")["differences"] == [
        {
            "path": "groups/0/lr",
            "difference": "value",
            "from": {"value": 0.1, "rank": 0},
            "to": {"value": 0.2, "rank": 0},
        }
    ]
    assert differences(location, "--step", 1, "--key", "w/") == {}


def test_layout_is_no_difference(compare):
    flat = torch.arange(24.0)
    weights = {"a": flat[:12].view(3, 4), "b": flat[12:], "tied": flat[12:]}
    apart = {"tied": flat[12:].clone(), "b": flat[12:].numpy().copy()}
    apart["a"] = weights["a"].T.contiguous().T
    wrapped = collections.OrderedDict((f"module._orig_mod.{k}", v) for k, v in apart.items())
    first = {"model": weights, "wide": torch.ones(1).expand(5, 5), "set": {0, 8}}
    assert list({0, 8}) != list({8, 0})
    assert compare(first, {"set": {8, 0}, "wide": torch.ones(5, 5), "model": wrapped}) == {}


def test_seeded_views_differ_exactly_when_their_items_do(compare):
    generator = random.Random(3)

    def laid_out(tensor):
        order = generator.sample(range(tensor.dim()), tensor.dim())
        step = generator.choice([1, 1, 2])
        base = torch.randn([tensor.shape[i] * step for i in order])
        view = base[(slice(None, None, step),) * tensor.dim()]
        return view.permute([order.index(i) for i in range(tensor.dim())]).copy_(tensor), base

    first, second, expected = {}, {}, {}
    for name in map(str, range(300)):
        tensor = torch.randn([generator.randint(1, 4) for _ in range(generator.randint(0, 4))])
        first[name], first[f"{name}-base"] = laid_out(tensor)
        if generator.random() < 0.5:
            tensor.view(-1)[generator.randrange(tensor.numel())] += 1
            expected[name] = "data"
        second[name], second[f"{name}-base"] = laid_out(tensor)
    assert {k: v for k, v in compare(first, second).items() if "base" not in k} == expected


def test_digests_decide_without_any_read_compressed_or_not(location, tmp_path):
    state = {"same": torch.randn(700_000), "other": torch.randn(700_000)}
    stillframe.save(state, location, compress=False)
    state["other"][-1] += 1
    stillframe.save(state, tmp_path / "packed", compress=True)
    assert stillframe.snapshots(tmp_path / "packed")[0]["stored_bytes"] < 5_500_000
    found = report(location, tmp_path / "packed")
    assert ([row["path"] for row in found["differences"]], found["read_bytes"]) == (["other"], 0)


def test_a_tensor_larger_than_the_window_is_compared_to_its_end_in_bounded_memory(compare):
    def peak_and_status(*arguments):
        code = """
            import resource, subprocess, sys
            status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10, status)
        """
        peak, status = map(int, run_python(code, COMMAND, "diff", *arguments).stdout.split())
        assert peak < first.nbytes
        return status

    first = np.arange(24 << 20, dtype=np.int64).reshape(-1, 3, 1024)
    second = first.transpose(0, 2, 1).copy().transpose(0, 2, 1)
    pair = [{"w": torch.from_numpy(array)} for array in (first, second)]
    assert compare(*pair, look=peak_and_status) == 0
    second[-1, -1, -1] = 0
    assert compare(*pair, look=peak_and_status) == 1


def test_shards_are_compared_as_whole_tensors_and_own_values_by_rank(tmp_path):
    def save(kind, name):
        def main(rank):
            job = RankJob(kind, width=6)
            with stillframe.Checkpointer(tmp_path / name, job.state | {"own": (own := {})}) as ckpt:
                own["place"] = rank
                ckpt.save(1).wait()
                if rank == 1:
                    own["place"] = 7
                    weight = job.model[0].weight.data
                    (weight if kind == "ddp" else weight.to_local())[-1, -1] += kind != "ddp"
                ckpt.save(2).wait()

        return main

    on_ranks(2, lambda rank: [save(kind, kind)(rank) for kind in ("fsdp", "tp", "ddp")])
    on_ranks(3, save("fsdp", "three"))
    stillframe.save(RankJob("alone", width=6).state, tmp_path / "alone", step=1)
    for other in ("tp", "ddp", "three", "alone"):
        pair = (tmp_path / "fsdp", tmp_path / other, "--key", "model")
        found = report(*pair, "--step", 1)
        assert (found["differences"], found["same"]) == ([], 11)
        assert differences(*pair, "--step", 2, "--step", 1) == {"model/0.weight": "data"}
    found = report(tmp_path / "fsdp", "--step", 1)
    assert [(row["path"], row["to"]["rank"]) for row in found["differences"]] == [
        ("model/0.weight", 1),
        ("own/place", 1),
    ]
    assert found["read_bytes"] == 0


@needs_deepspeed
@pytest.mark.skipif(not LONG, reason="DeepSpeed is slow to start")
def test_zeros_ranges_are_compared_as_whole_tensors(tmp_path):
    def resume(rank):
        job = job_of(config_of(3, gradient_accumulation_steps=4), 7)
        with stillframe.Checkpointer(tmp_path / "three", job.state) as ckpt:
            ckpt.start_from(tmp_path / "two", keys=["model", "model.optimizer"])
            ckpt.save(1).wait()
            job.train()
            ckpt.save(2).wait()

    on_zero_ranks(2, lambda rank: bool(train_in(tmp_path / "two", job_of(config_of(2)), 3)))
    on_zero_ranks(3, resume)
    for key in ("model", "model.optimizer/masters", "model.optimizer/moments"):
        pair = (tmp_path / "two", tmp_path / "three", "--key", key, "--step", 3)
        found = report(*pair, "--step", 1)
        assert (found["differences"], found["read_bytes"] > 0) == ([], True)
        assert set(differences(*pair, "--step", 2).values()) == {"data"}


def test_two_kinds_of_location_and_tags(serve, bucket):
    served, tensor = serve().url(), torch.randn(30, 40)
    stillframe.save({"w": tensor}, served, step=1, tag="best")
    stillframe.save({"w": tensor + 1}, served, step=2)
    stillframe.save({"w": tensor.T.contiguous().T}, bucket.url(), step=5, tag="best")
    assert differences(served, bucket.url()) == {"w": "data"}
    found = report(served, bucket.url(), "--tag", "best")
    assert (found["from"]["step"], found["to"]["step"], found["differences"]) == (1, 5, [])
    assert found["read_bytes"] == 2 * tensor.nbytes
    found = report(served, "--step", 2, "--tag", "best")
    assert (found["from"]["step"], found["to"]["step"]) == (2, 1)


def test_what_cannot_be_compared_exits_with_2(compare, location):
    tensor = torch.randn(30, 40)
    assert compare({"w": tensor}, {"w": tensor.T.contiguous().T}) == {}
    stillframe.save({"w": tensor}, location, step=3)
    flip_bit(stored_file(location, 2, "data"))
    flip_bit(stored_file(location, 3, "manifest"))
    for arguments, words in [
        ((), "choose snapshots"),
        (("--step", 1) * 3, "two snapshots in all"),
        (("--step", 9), "no snapshot of step 9"),
        (("--step", 1, "--step", 1, "--key", "modle"), 'the key "modle"'),
        (("--step", 1, "--step", 2), "cannot load step 2"),
        (("--step", 1), "step 3 is damaged"),
    ]:
        assert words in command("diff", location, *arguments, status=2).stderr
