"""What a snapshot holds so that `stillframe export` can write a model's folder."""

from collections.abc import Mapping
from typing import Any

from stillframe._arrays import backends
from stillframe._core.reader import Reading
from stillframe._tree.encode import Encoder


class Pretrained:
    def __init__(self) -> None:
        self._record: Any = None

    def describe(
        self, encoder: Encoder, state: Mapping[str, Any], tokenizers: dict[str, Any]
    ) -> dict[str, Any]:
        """After the walk: adds its rows, and returns its part of the document."""
        if not self._record and (backend := backends.pretrained_in_use()):
            self._record = backend.Record()
        models = self._record and self._record.describe(encoder, state, tokenizers)
        return {"pretrained": models} if models else {}


def fit_imported(reading: Reading, state: Mapping[str, Any]) -> list[str]:
    """Renames what came from a model's folder. Returns the paths to leave as they are."""
    backend = backends.pretrained_in_use()
    if not backend or not isinstance(reading.state, dict):
        return []
    return [path for key in state for path in backend.fit_imported(reading, key, state[key])]
