"""A tokenizer in a state goes with the model's files. It is no part of what is restored."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from stillframe._tree.classes import by_class

_BASES = {
    "PreTrainedTokenizerBase",
    "ProcessorMixin",
    "ImageProcessingMixin",
    "FeatureExtractionMixin",
}


@by_class
def _is_tokenizer_class(kind: type) -> bool:
    return any(
        base.__name__ in _BASES and base.__module__.startswith("transformers.")
        for base in kind.__mro__
    )


def is_tokenizer(value: Any) -> bool:
    """Or another of transformers' processors, for images or sound."""
    return _is_tokenizer_class(type(value))


def tokenizers_in(state: Any) -> dict[str, Any]:
    entries = state.items() if isinstance(state, Mapping) else ()
    return {name: value for name, value in entries if is_tokenizer(value)}


class WithoutTokenizers(MutableMapping[str, Any]):
    """A view, since training may add entries to the program's own dict."""

    def __init__(self, state: Any) -> None:
        self._state = state

    def __getitem__(self, name: str) -> Any:
        if is_tokenizer(value := self._state[name]):
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        self._state[name] = value

    def __delitem__(self, name: str) -> None:
        del self._state[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._state.items() if not is_tokenizer(value))

    def __len__(self) -> int:
        return sum(1 for _ in self)
