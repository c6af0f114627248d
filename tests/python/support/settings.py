"""Where things are, and how long the tests run. It imports no framework, for the tests in a VM."""

import os
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[2]
COMMAND = os.environ.get("STILLFRAME_COMMAND") or Path(sys.executable).with_name("stillframe")
LONG = bool(os.environ.get("STILLFRAME_TEST_LONG"))
