"""Has this process record its imports, or make them early and wait."""

from __future__ import annotations

import marshal
import os

from . import files, hook, parking
from .launcher import Launcher
from .orders import COMMAND, VARIABLE, Orders
from .preloader import Preloader
from .recorder import Recorder, changes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Process:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._imports: Recorder | Preloader | None = None
        self._launcher = Launcher(orders, self.finish)

    def begin(self) -> None:
        self._imports = self._stand_by() if self._orders.wake else Recorder(self._orders)
        if self._orders.worker == COMMAND:
            hook.observers.append(self._launcher.patch)

    def finish(self) -> None:
        """Called at the first step, and by torchrun at its first worker."""
        imports, self._imports = self._imports, None
        if imports and os.getpid() == self._orders.pid:
            imports.finish()

    def _stand_by(self) -> Preloader:
        orders, title = self._orders, parking.Title()
        title.set(b"sf-importing")
        records = orders.read_records()
        record = marshal.loads(records[orders.worker]) if orders.worker in records else None
        doubt = (
            files.what_has_changed(record)
            if record
            else "the try before made no step in this process"
        )
        preloader = Preloader(orders, record) if record and not doubt else None
        if preloader and orders.worker == COMMAND:
            self._launcher.park_workers(records)

        title.set(b"sf-standby")
        parked_with = orders.environment
        parking.await_wake(orders)
        title.restore()
        parking.release_signals(orders)
        if preloader and record:
            variable = preloader.heeded(changes(parked_with, orders.environment))
            doubt = f"{variable} has changed" if variable else files.what_has_changed(record)
        if doubt or not preloader:
            orders.note(f"starting cold, since {doubt}")
            self._launcher.dismiss_workers()
            orders.start_again()
        if preloader.stop:
            orders.note(preloader.stop)
        preloader.take_over()
        return preloader


def start(package: Any) -> None:
    if VARIABLE not in os.environ:
        return
    orders = Orders()
    # Orders that have passed through another program, or an interpreter that ignored them.
    if os.getppid() != orders.parent or not hook.is_possible():
        if orders.wake:
            os._exit(0)
        return
    process, is_parked = Process(orders), bool(orders.wake)
    try:
        process.begin()
    except BaseException as error:
        # Python would go on to run the script, beside the try that is running.
        if orders.wake:
            os._exit(1)
        if not is_parked:
            raise
        orders.note(f"starting cold, since the standby failed with {error!r}")
        orders.start_again()
    package.note_step = process.finish
