"""A job for test_soak.py. It logs each step that it was told is durable, and what it holds."""

import os
import sys
import time

import numpy as np

import stillframe


def usage(process="self"):
    """Bytes of memory, and descriptors."""
    with open(f"/proc/{process}/status") as lines:
        status = dict(line.split(":", 1) for line in lines)
    memory = sum(int(status[key].split()[0]) for key in ("RssAnon", "RssShmem")) * 1024
    return memory, len(os.listdir(f"/proc/{process}/fd"))


def state_at(step):
    """One part changes at every step, one now and then, and one never."""
    seeds = {"hot": step, "slow": step // 20, "frozen": 0}
    return {
        name: np.random.default_rng([number, seed]).random(100_000 * (1 + number), np.float32)
        for number, (name, seed) in enumerate(seeds.items())
    }


def is_at(state, step):
    return all((state[name] == values).all() for name, values in state_at(step).items())


def acknowledged(log):
    """Each whole line's step, memory and descriptors."""
    with open(log) as lines:
        return [tuple(map(int, line.split())) for line in lines if line.endswith("\n")]


def resume(url, state, compress):
    """A job that starts while its server is down fails at once, to be started again."""
    while True:
        try:
            ckpt = stillframe.Checkpointer(url, state, every=1, keep=2, compress=compress)
            return ckpt, ckpt.restore()
        except stillframe.UnreachableError as error:
            print(error, file=sys.stderr)
            time.sleep(0.1)


def train(url, log, compress):
    state = state_at(0)
    ckpt, step = resume(url, state, compress)
    with ckpt:
        assert is_at(state, step) and step >= max(acknowledged(log), default=[0])[0]
        while True:
            step += 1
            state.update(state_at(step))
            try:
                ckpt.step(step) if step % 5 else ckpt.save(step)
                ckpt.wait()
            except stillframe.Error as error:
                print(error, file=sys.stderr)
            if ckpt.stats()["durable_step"] == step:
                with open(log, "a") as lines:
                    lines.write("{} {} {}\n".format(step, *usage()))
            time.sleep(0.1)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], sys.argv[3] == "compress")
