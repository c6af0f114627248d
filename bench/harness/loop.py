"""A training loop with saves in it, and what each of them costs."""

import time
from dataclasses import dataclass, field
from statistics import fmean, median

from bench.harness.gauges import Gauges
from bench.harness.progress import note
from bench.harness.workload import Workload
from bench.savers import Saver

SETTLE_SECONDS, QUIET_SECONDS = 1, 3
LEFT_BY_TORCH_SAVE = 0.6


@dataclass
class Row:
    """Each list has a sample for each save or restore. Times are in seconds."""

    name: str
    lost: list[float] = field(default_factory=list)
    call: list[float] = field(default_factory=list)  # a part of what is lost
    next_step: list[float] = field(default_factory=list)  # another: what it takes longer
    later_step: list[float] = field(default_factory=list)  # the same for the median later one
    durable: list[float] = field(default_factory=list)
    restore: list[float] = field(default_factory=list)
    reading: list[float] = field(default_factory=list)  # a part of a restore, where it is known
    cpu: list[float] = field(default_factory=list)
    host_bytes: list[int] = field(default_factory=list)
    gpu_bytes: list[int] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    plain_step: list[float] = field(default_factory=list)  # before there was a saver
    share: list[float] = field(default_factory=list)  # of an interval, spent training
    interval: int | None = None  # in steps

    def add_window(self, window: list[float], step: float) -> None:
        """Takes the times of its steps, and that of a quiet one."""
        self.step.append(step)
        self.lost.append(sum(window) - len(window) * step)
        longer = " ".join(f"{(seconds - step) * 1000:+.1f}" for seconds in window[:6])
        note(f"{self.name} lost {self.lost[-1] * 1000:,.1f} ms, by steps: {longer} ...")


class Loop:
    """A *window* is a save, the steps until it is durable, and one more for what follows a commit.

    The steps between windows are *quiet*. Those on both sides of a window tell what its own would
    have taken, which cancels a drifting clock rate.
    """

    def __init__(self, workload: Workload) -> None:
        """Make the saver afterwards, so that its memory counts."""
        self.workload, self.gauges = workload, Gauges()
        self.saver: Saver | None = None
        self.durable = True
        self.step()
        self.settle()

    def settle(self) -> None:
        """Call it after a pause, in which the GPU has cooled."""
        self._steps(SETTLE_SECONDS, 2)
        self.gauges.peak_bytes()
        self.quiet = self._steps(QUIET_SECONDS, 4)
        if not self.saver:
            self.plain_bytes, self.least_quiet = self.gauges.peak_bytes(), len(self.quiet)
            self.plain_step = fmean(self.quiet)

    def _ask(self) -> None:
        """At every step, quiet or not, and while the GPU has backward work queued."""
        if self.saver:
            self.saver.before_update()
            self.durable = self.saver.is_durable()

    def step(self) -> float:
        start = time.perf_counter()
        self.workload.train_step(self._ask)
        return time.perf_counter() - start

    def _steps(self, seconds: float, count: int) -> list[float]:
        """At least that long, and at least that many."""
        times, end = [], time.perf_counter() + seconds
        while len(times) < count or time.perf_counter() < end:
            times.append(self.step())
        return times

    def _window(self, interval: int | None) -> tuple[float, list[float], float]:
        """Returns the call's time, each step's, and how long the next save had to wait."""
        start = time.perf_counter()
        self.saver.save()
        call = time.perf_counter() - start
        times = [call + self.step()]
        while not self.durable and len(times) != interval:
            times.append(self.step())
        start = time.perf_counter()
        while not self.durable:
            time.sleep(0.005)
            self._ask()
        waited = time.perf_counter() - start
        return call, [*times, self.step()], waited

    def save(self, row: Row, interval: int | None = None) -> None:
        """With an interval, trains until the next save is due. Zero has this save's cost set it."""
        before = self.quiet
        self.gauges.peak_bytes()
        start_cpu = self.gauges.cpu_seconds()
        call, window, waited = self._window(interval)
        middle_cpu = self.gauges.cpu_seconds()
        if interval == 0:
            lost_steps = sum(window) / fmean(before) - len(window)
            interval = max(1, round(lost_steps * LEFT_BY_TORCH_SAVE / (1 - LEFT_BY_TORCH_SAVE)))
        self.quiet = after = self._steps(0, max(self.least_quiet, (interval or 0) - len(window)))
        step_cpu = (self.gauges.cpu_seconds() - middle_cpu) / len(after)

        near = max(self.least_quiet, len(window))
        row.add_window(window, (fmean(before[-near:]) + fmean(after[:near])) / 2)
        row.call.append(call)
        row.plain_step = [self.plain_step]
        row.next_step.append(window[0] - call - row.step[-1])
        row.later_step.append(median(window[1:]) - median(before[-near:] + after[:near]))
        row.cpu.append(middle_cpu - start_cpu - len(window) * step_cpu)
        if self.saver.durable_seconds:
            row.durable.append(self.saver.durable_seconds)
        peaks = self.gauges.peak_bytes()
        host, *gpu = (peak - plain for peak, plain in zip(peaks, self.plain_bytes, strict=True))
        row.host_bytes.append(host)
        row.gpu_bytes += gpu
        if interval:
            # The steps that are furthest from a save, so that what lingers after one counts too.
            step = fmean(before[-self.least_quiet :] + after[-self.least_quiet :])
            row.share.append(interval * step / (sum((window + after)[:interval]) + waited))
            row.interval = interval
