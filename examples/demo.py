"""Kills a training run, lets it restart, checks that no bit differs, and shows what saving cost."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from train import Trainer

import stillframe

SAVES, STEPS_BETWEEN = 9, 5


def train(location: Path, *options: str, kill_at: str | None = None) -> str:
    """Runs train.py under `stillframe run`, and returns its last line."""
    supervisor = [sys.executable, "-m", "stillframe", "run", "--memory-every", "1", "--"]
    job = [sys.executable, Path(__file__).with_name("train.py"), location, *options]
    # A core is left for the standby, which makes the imports of the next start meanwhile.
    threads = {"OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) - 1))}
    started, killed, cold = time.perf_counter(), None, 0.0
    with subprocess.Popen(
        [*supervisor, *job], env=os.environ | threads, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            print(f"   {line}", end="", flush=True)
            if line.startswith("process "):
                trainer, now = int(line.split()[1]), time.perf_counter()
                if killed:
                    print(f"   The restart took {now - killed:.2f} s, and the start {cold:.2f} s.")
                cold = now - started
            if kill_at and line.startswith(kill_at):
                print("   *** SIGKILL ***", flush=True)
                os.kill(trainer, signal.SIGKILL)
                kill_at, killed = None, time.perf_counter()
    if process.returncode != 0:
        sys.exit(f"train.py failed with status {process.returncode}")
    return line


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def show_cost(directory: Path) -> None:
    trainer = Trainer(steps=1000)

    def steps() -> None:
        for _ in range(STEPS_BETWEEN):
            trainer.train_one_step()

    def torch_save() -> None:
        with open(directory / "state.pt", "wb") as file:
            torch.save({name: part.state_dict() for name, part in trainer.state.items()}, file)
            file.flush()
            os.fsync(file.fileno())

    ours, theirs = [], []
    with stillframe.Checkpointer(directory / "cost", trainer.state, every=1) as ckpt:
        steps()
        for number in range(1, SAVES + 1):
            ckpt.step(number)
            steps()
            ckpt.wait()
            ours.append(ckpt.stats()["blocked_seconds"])
            theirs.append(timed(torch_save))
            steps()
    print(f"   state: {ckpt.stats()['state_bytes'] / 1e6:.0f} MB; median of {SAVES} saves")
    print(f"   stillframe         {1000 * median(ours):7.1f} ms")
    print(f"   torch.save + fsync {1000 * median(theirs):7.1f} ms")


def main() -> None:
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="demo-", dir="build") as name:
        directory = Path(name)
        print("1. A run that nothing disturbs, and that saves only at its end", flush=True)
        expected = train(directory / "alone", "--every", "1000000")
        print("2. The same run, killed, and restarted by `stillframe run`", flush=True)
        found = train(directory / "killed", kill_at="step 75:")
        if found != expected:
            sys.exit("The resumed run ended on other bits.")
        print("   The same bits as the undisturbed run.")
        print("3. How long each save held up the training thread", flush=True)
        show_cost(directory)


if __name__ == "__main__":
    main()
