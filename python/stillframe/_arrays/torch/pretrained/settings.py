"""Compares an imported folder's config with the one that the script has given its model."""

import json
from typing import Any

from stillframe._binding.errors import MismatchError, warn
from stillframe._core.reader import Reading

IMPORTED_FILE = "imported:"  # how `stillframe import` names the other files of a model's folder

# They change what an adapter's weights mean. Each has the value that PEFT takes if it is missing.
_ADAPTER_SETTINGS = {
    "lora_alpha": 8,
    "use_rslora": False,
    "use_dora": False,
    "alpha_pattern": {},
    "fan_in_fan_out": False,
}


def check_adapter_config(reading: Reading, key: str, config: Any) -> None:
    if (saved := _settings_in(reading, "adapter_config.json")) is None:
        return
    differences = []
    for name, default in _ADAPTER_SETTINGS.items():
        if hasattr(config, name):
            ours, theirs = getattr(config, name), saved.get(name, default)
            if ours != theirs and (ours or theirs):
                differences.append(_difference(name, ours, theirs))
    if differences:
        raise MismatchError(
            f"{key} cannot start from {reading.name}, because the same weights would give another "
            f"model: {'; '.join(differences)}. Give the script's adapter the values of that "
            "adapter_config.json"
        )


def check_model_config(reading: Reading, key: str, config: Any) -> None:
    """Only a warning, since a fine-tune may well mean to change its dropout or its context."""
    saved = _numbers(_settings_in(reading, "config.json") or {})
    differences = [
        _difference(name, ours, saved[name])
        for name, ours in _numbers(config.to_dict()).items()
        if saved.get(name, ours) != ours
    ]
    if differences and reading.rank == 0:
        warn(
            f"{key} keeps the script's config, which differs from the config.json of "
            f"{reading.name}: {'; '.join(differences)}"
        )


def _difference(name: str, ours: Any, theirs: Any) -> str:
    return f"{name} is {ours!r:.200} here, and {theirs!r:.200} in the snapshot"


def _numbers(settings: dict[Any, Any], prefix: str = "") -> dict[str, float]:
    found: dict[str, float] = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            found |= _numbers(value, f"{prefix}{name}.")
        elif type(value) in (int, float):
            found[f"{prefix}{name}"] = value
    return found


def _settings_in(reading: Reading, file: str) -> dict[str, Any] | None:
    stored = next((row for row in reading.tensors if row.name == IMPORTED_FILE + file), None)
    if stored is None:
        return None
    reading.new(stored)  # A peek reports no damage, and the read does.
    try:
        settings = json.loads(bytes(reading.peek(stored).tolist()))
    except ValueError:
        settings = None
    if isinstance(settings, dict):
        return settings
    warn(f"the {file} of {reading.name} is no JSON object, so its settings are not compared")
    return None
