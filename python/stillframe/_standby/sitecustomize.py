"""Python imports this as it starts, since `stillframe run` puts the folder first in PYTHONPATH."""

import os
import sys

_folder = os.path.dirname(__file__)
sys.path.remove(_folder)
sys.path_importer_cache.pop(_folder, None)
_itself = sys.modules.pop(__name__)

if sys.hexversion >= 0x030A0000:
    _before = set(sys.modules)
    _package = sys.modules["_stillframe_standby"] = type(sys)("_stillframe_standby")
    _package.__path__ = [_folder]
    _start = __import__("_stillframe_standby.startup", fromlist=["start"]).start
    # The script and its modules must get the same `atexit` as the standby's code has.
    for _name in set(sys.modules) - _before - {_package.__name__, "atexit"}:
        del sys.modules[_name]
    _start(_package)

# This one has hidden the installation's own. Python expects the ImportError if there is none.
__import__(__name__)
