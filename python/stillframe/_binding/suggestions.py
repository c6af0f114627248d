"""What a name that does not exist may have been meant to be."""

import difflib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_MAX_NAMES = 10_000
_MAX_LETTERS = 255


def hint(typed: str, names: Iterable[str]) -> str:
    """Such as " (did you mean 'model'?)", or ""."""
    folded = {n.lower(): n for n in itertools.islice(names, _MAX_NAMES) if len(n) <= _MAX_LETTERS}
    nearest = difflib.get_close_matches(typed[: 2 * _MAX_LETTERS].lower(), folded, 1)
    return f" (did you mean {folded[nearest[0]]!r}?)" if nearest else ""


def check_keywords(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for keyword in given:
        if keyword not in names:
            raise TypeError(
                f"{owner}() got an unexpected keyword argument {keyword!r}"
                f"{hint(keyword, names)}. It takes {', '.join(names)}"
            )


def keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Adds a suggestion to the TypeError for a keyword that `function` does not take."""
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    known, owner = set(names), function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> T:
        if options and not known.issuperset(options):
            check_keywords(owner, options, names)
        return function(*arguments, **options)

    return checked
