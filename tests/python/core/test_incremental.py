"""Snapshots that store only what changed, as users meet them. tests/save has the properties."""

import json

import numpy as np
import peft
import torch
from helpers import assert_same, copy_of, flip_bit, stillframe_command, stored_file
from settings import LONG
from transformers import GPT2Config, GPT2LMHeadModel

import stillframe
from ranks import RankJob, on_ranks
from stillframe import Checkpointer

MIB = 2**20


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.sf"))


def save_mostly_frozen(location, steps=5, **options):
    state = {"frozen": np.random.default_rng(0).random(MIB // 2), "head": np.zeros(1000)}
    with Checkpointer(location, state, every=1, **{"keep": 3} | options) as ckpt:
        for step in range(1, steps + 1):
            state["head"] += 1
            ckpt.step(step)
    return state, ckpt.stats()


def test_a_lora_fine_tune_stores_little_but_its_adapters(location):
    torch.manual_seed(0)
    base = (
        GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
        if LONG
        else GPT2LMHeadModel(GPT2Config(n_embd=256, n_layer=2, n_head=4, vocab_size=4096))
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, fan_in_fan_out=True)).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    changed = 3 * sum(parameter.nbytes for parameter in trained)
    state = {"model": model, "optim": torch.optim.AdamW(trained)}
    with Checkpointer(location, state, every=1, keep=10) as ckpt:
        for step in range(1, 14):
            tokens = torch.randint(4096, (1, 8))
            model(tokens, labels=tokens).loss.backward()
            state["optim"].step()
            state["optim"].zero_grad()
            ckpt.step(step)
            if step == 4:
                oldest = copy_of(state)
    rows = stillframe.snapshots(location)
    assert len(rows) == 10 and max(row.stored_bytes for row in rows) <= 1.2 * changed
    assert 2 * frozen < bytes_in(location) <= 2.3 * frozen + 10 * changed
    assert_same(stillframe.load(location, 4), oldest)
    assert_same(stillframe.load(location), copy_of(state))


def test_listings_say_what_each_snapshot_added_and_why(location):
    state, stats = save_mostly_frozen(location, 3)
    with Checkpointer(location, state, keep=None, keep_every=4) as ckpt:
        ckpt.step(ckpt.restore() + 1)
        ckpt.save(5)
    rows = stillframe.snapshots(location)
    assert rows == json.loads(stillframe_command("ls", "--json", location).stdout)
    assert [row.reason for row in rows] == 3 * ["schedule"] + ["keep_every", "save"]
    assert rows[0].changed_bytes == rows[0].bytes and rows[1].second_copy_bytes >= 4 * MIB
    assert rows[2].changed_bytes == 8000 and rows[2].unchanged_bytes == stats["unchanged_bytes"]
    assert rows[2].stored_bytes < MIB / 10 < 4 * MIB <= rows[2].unchanged_bytes
    table = stillframe_command("ls", location).stdout.splitlines()
    assert "ADDED" in table[0] and "second copy" in table[2] and " kB  changed" in table[3]
    shown = stillframe_command("show", "--step", 3, location).stdout
    assert "changed     8.0 kB" in shown and "unchanged     4.2 MB" in shown


def test_cp_copies_shared_data_once_and_mends_a_copy_without_harming_the_rest(location, tmp_path):
    state, _ = save_mostly_frozen(location)
    copy = tmp_path / "copy"
    stillframe_command("cp", location, copy)
    assert bytes_in(copy) == bytes_in(location) < 9 * MIB
    shared = stored_file(copy, 1, "data")
    before = shared.stat().st_ino, shared.stat().st_mtime_ns
    flip_bit(stored_file(copy, 5, "data"))
    assert "step 5: replaced" in stillframe_command("cp", location, copy).stdout
    assert (shared.stat().st_ino, shared.stat().st_mtime_ns) == before

    flip_bit(shared)
    found = json.loads(stillframe_command("verify", "--json", copy, status=1).stdout)
    assert [row["status"] for row in found] == ["damaged", "ok", "damaged"]
    stillframe_command("cp", location, copy)
    stillframe_command("verify", copy)
    stillframe_command("cp", "--step", 5, location, tmp_path / "one")
    assert_same(stillframe.load(tmp_path / "one"), state)


def test_only_changes_cross_the_network(serve):
    server = serve()
    state, _ = save_mostly_frozen(server.url(), 8)
    stillframe.save(state, server.url(), 9)
    assert 8 * MIB < server.metric("bytes_total") < 10 * MIB
    assert_same(stillframe.load(server.url()), state)


def test_shared_data_gets_back_the_copy_that_a_mirror_lost(tmp_path):
    members = [tmp_path / name for name in "abc"]
    state = {"frozen": np.random.default_rng(0).random(MIB // 4)}
    with Checkpointer(members, state, copies=2, keep=2) as ckpt:
        for step in range(1, 6):
            ckpt.save(step).wait()
            if step == 3:
                for first in (1, 2):
                    next(tmp_path.glob(f"?/step-{first:010d}.*.data.sf")).unlink()
    assert ckpt.stats()["unchanged_bytes"] >= 6 * MIB
    stillframe_command("verify", "mirror:" + ",".join(map(str, members)))


def test_ranks_share_frozen_layers_and_resume_on_another_number(location):
    def train(_):
        job = RankJob("alone", width=400)
        job.model[:3].requires_grad_(False)
        with Checkpointer(location, job.state, every=1, compress=True) as ckpt:
            for step in range(ckpt.restore() + 1, ckpt.resumed * 4 + 5):
                torch.manual_seed(step)
                job.train()
                ckpt.step(step)
        return copy_of(job.state)

    for ranks, step in ((3, 4), (2, 8)):
        expected = on_ranks(ranks, train)[0]
        assert_same(stillframe.load(location, step), expected)
        newest = stillframe.snapshots(location)[-1]
        assert newest.unchanged_bytes > 0.9 * newest.bytes
        stillframe_command("verify", location)
