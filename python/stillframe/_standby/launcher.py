"""Has torchrun's workers record their imports, and gives it parked ones in place of new ones.

A parked worker is a child of the parked launcher, so its parent, its signals and its exit status
are all real. PYTHON_EXEC could only start a process that stands in for it.
"""

from __future__ import annotations

import marshal
import os
import sys

from . import files

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .orders import Orders

_MODULE = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"


class Launcher:
    def __init__(self, orders: Orders, on_first_worker: Callable[[], None]) -> None:
        self._orders, self._on_first_worker = orders, on_first_worker
        self._is_patched = self._was_parked = False
        self._parked: dict[int, tuple[Any, int, Any]] = {}

    def park_workers(self, records: dict[Any, bytes]) -> None:
        self._was_parked = True
        subprocess = sys.modules.get("subprocess")
        for worker in records:
            if not subprocess or ("start", worker) not in records:
                continue
            manner, environment = marshal.loads(records["start", worker])
            arguments, cores, *redirected = manner
            waits, wakes = os.pipe()
            out, error = (subprocess.DEVNULL if flag else None for flag in redirected)
            # An older torchrun binds a worker to a NUMA node by having it inherit the affinity.
            own_cores = os.sched_getaffinity(0)
            os.sched_setaffinity(0, cores)
            process = subprocess.Popen(
                arguments,
                env=self._orders.passed_on(environment, worker, waits),
                cwd=self._orders.directory,
                stdout=out,
                stderr=error,
                pass_fds=[waits],
                start_new_session=True,
            )
            os.sched_setaffinity(0, own_cores)
            os.close(waits)
            self._parked[worker] = process, wakes, manner

    def dismiss_workers(self) -> None:
        while self._parked:
            self._dismiss(*self._parked.popitem()[1][:2])

    @staticmethod
    def _dismiss(process: Any, wakes: int) -> None:
        os.close(wakes)
        process.kill()
        process.wait()

    def patch(self) -> None:
        """Does nothing until torchrun's module has loaded."""
        kind = files.namespace_of(sys.modules.get(_MODULE)).get("SubprocessHandler")
        if self._is_patched or not hasattr(kind, "_popen"):
            return
        assert kind
        self._is_patched, own = True, kind._popen

        def popen(handler: Any, arguments: tuple[str, ...], environment: dict[str, str]) -> Any:
            worker, logs = handler.local_rank_id, (handler._stdout, handler._stderr)
            if arguments[0] != sys.executable or os.getpid() != self._orders.pid:
                return own(handler, arguments, environment)
            self._on_first_worker()
            manner = (tuple(arguments), os.sched_getaffinity(0), *map(bool, logs))
            self._orders.write_record(("start", worker), (manner, environment))
            woken = self._wake(
                worker, manner, (environment, [log and os.path.abspath(log.name) for log in logs])
            )
            return woken or own(handler, arguments, self._orders.passed_on(environment, worker))

        kind._popen = popen

    def _wake(self, worker: int, manner: Any, message: Any) -> Any:
        process, wakes, parked_manner = self._parked.pop(worker, (None, 0, None))
        if process and manner == parked_manner and process.poll() is None:
            try:
                with open(wakes, "wb", closefd=False) as pipe:
                    pipe.write(marshal.dumps(message))
                os.close(wakes)
                return process
            except BrokenPipeError:
                pass
        if process:
            self._dismiss(process, wakes)
        if self._was_parked:
            self._orders.note("a worker starts cold, since none with its arguments was parked")
        return None
