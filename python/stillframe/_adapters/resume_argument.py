"""What a framework's own argument for resuming said when a run began.

A script keeps that argument through every restart, so there it means the newest snapshot. Another
value asks for something that a run which resumes by itself cannot do each time.
"""

import os
from typing import Any

from stillframe._binding.errors import MismatchError


class ResumeArgument:
    def __init__(self, given: Any, is_named: bool) -> None:
        """Unless it `is_named`, the argument asks only for whatever is newest."""
        self._given, self._is_named = given, is_named
        self.record: list[Any] = [None if given is None else bool(given)]
        if isinstance(given, (str, os.PathLike)) and given:
            # The program may be started from another folder, and a link may be moved.
            self.record = [os.path.normpath(given), os.path.realpath(given)]

    def check(self, saved: list[Any] | None, argument: str, snapshot: str) -> None:
        """A snapshot with no record takes this start's, so that the next restart is alike."""
        if saved is None:
            return
        if self._is_named and not set(saved) & set(self.record):
            raise MismatchError(
                f"{argument} is {self._given!r}, and the run began with {saved[0]!r} and has come "
                f"to {snapshot}. To go on from there, leave {argument} out. To start over as it "
                "says, pass fresh=True or another location"
            )
        self.record = saved
