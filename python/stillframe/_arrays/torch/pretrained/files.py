"""The files that save_pretrained() writes beside the weights. The live objects stay as they are."""

import copy
import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from stillframe._arrays.torch.pretrained.models import NotExportableError, adapters_of, is_peft
from stillframe._arrays.torch.pretrained.tracing import Described

_MAX_FILE_BYTES = 256 * 2**20


def written_by(save: Callable[[str], Any]) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="stillframe-") as folder:
        save(folder)
        paths = sorted(path for path in Path(folder).rglob("[!.]*") if path.is_file())
        for path in paths:
            if path.stat().st_size > _MAX_FILE_BYTES:
                raise NotExportableError(f"its {path.name} is larger than the limit of 256 MiB")
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def files_of(model: Any, described: Described) -> dict[str, bytes]:
    files: dict[str, bytes] = {}
    adapters = adapters_of(model, described)
    for adapter, folder in adapters.items():
        own = written_by(partial(_save_adapter_config, model, adapter))
        files |= {folder + name: content for name, content in own.items()}
    if not adapters:
        files |= _config_files(model)
    if not is_peft(model) and model.can_generate() and model.generation_config:
        # Not by its save_pretrained(), which refuses settings that loading only warns about.
        generation = copy.copy(model.generation_config)
        generation.compile_config = None
        files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _own_class(model: Any) -> type:
    """FSDP2 gives a module a class of its own making."""
    kinds = type(model).__mro__
    return next(kind for kind in kinds if not kind.__module__.startswith("torch.distributed"))


def _config_files(model: Any) -> dict[str, bytes]:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [_own_class(model).__name__]
    vars(config).pop("transformers_weights", None)
    files: dict[str, bytes] = {}
    # A class that is registered for the Auto classes brings its source, and notes it in the config.
    for owner in (object.__new__(_own_class(model)), config):
        if owner._auto_class is not None:
            save = importlib.import_module("transformers.dynamic_module_utils").custom_object_save
            files |= written_by(partial(save, owner, config=config))
    return files | {"config.json": config.to_json_string().encode()}


def _save_adapter_config(model: Any, adapter: str, folder: str) -> None:
    config, base, mapping = copy.copy(model.peft_config[adapter]), model, None
    if is_peft(model):
        base = model.base_model if config.is_prompt_learning else model.base_model.model
    if not getattr(model, "_hf_peft_config_loaded", False) or is_peft(model):
        config.inference_mode = True
        if config.task_type is None:
            kind = _own_class(getattr(base, "_orig_mod", base))
            mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    config.save_pretrained(folder, auto_mapping_dict=mapping)
