import sys
import time

_START = time.monotonic()


def note(text: str) -> None:
    """On stderr, so that the tables on stdout stay whole."""
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)
