"""A job for test_soak.py. It logs each step that it was told is durable."""

import sys
import time

import numpy as np

import stillframe


def state_at(step, hot_values):
    """One part changes at every step, one now and then, and one never."""
    parts = {"hot": (step, hot_values), "slow": (step // 20, 200_000), "frozen": (0, 300_000)}
    return {"step": np.array([step])} | {
        name: np.random.default_rng([number, seed]).random(count, np.float32)
        for number, (name, (seed, count)) in enumerate(parts.items())
    }


def is_at(state, step):
    expected = state_at(step, len(state["hot"]))
    return all((state[name] == values).all() for name, values in expected.items())


def acknowledged(log):
    with open(log) as lines:
        return [int(line) for line in lines if line.endswith("\n")]


def resume(url, state, compress):
    """A job that starts while its server is down fails at once, to be started again."""
    while True:
        try:
            ckpt = stillframe.Checkpointer(url, state, every=1, keep=2, compress=compress)
            return ckpt, ckpt.restore()
        except stillframe.UnreachableError as error:
            print(error, file=sys.stderr)
            time.sleep(0.1)


def train(url, log, compress, hot_values, step_seconds):
    state = state_at(0, hot_values)
    ckpt, step = resume(url, state, compress)
    with ckpt:
        assert is_at(state, step) and step >= max(acknowledged(log), default=0)
        while True:
            step += 1
            state.update(state_at(step, hot_values))
            try:
                ckpt.step(step) if step % 5 else ckpt.save(step)
                ckpt.wait()
            except stillframe.Error as error:
                print(error, file=sys.stderr)
            if ckpt.stats()["durable_step"] == step:
                with open(log, "a") as lines:
                    lines.write(f"{step}\n")
            time.sleep(step_seconds)


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], sys.argv[3] == "compress", int(sys.argv[4]), float(sys.argv[5]))
