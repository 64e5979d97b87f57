"""Builds a converted model from the folder that ``save_pretrained`` wrote."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from transformers.utils import cached_file

from .calls import NAME
from .converting import install
from .observing import replace_config
from .settings import RECORD_KEY, Record, Settings

Folder = str | os.PathLike[str]

# The options of from_pretrained that say where the files are, the config among them.
_DOWNLOAD_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def load(folder: Folder, options: dict[str, Any]) -> Any:
    for name in ("attn_implementation", "config", "output_loading_info"):
        if name in options:
            raise TypeError(f"linattn: {name} cannot be given, since load sets it")
    where = {name: options[name] for name in _DOWNLOAD_OPTIONS if name in options}
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **where)
    # The entry alone proves nothing: a model that was opened as softmax keeps it.
    is_whole = hasattr(config, NAME) and config._attn_implementation == NAME
    stored = config.linattn if is_whole else _recorded(folder, options.get("variant"), where)
    Settings.read(stored)  # refuses another version before the weights are fetched
    original = getattr(transformers, config.architectures[0], None)
    if original is None:
        raise ValueError(f"linattn: transformers has no class {config.architectures[0]}")

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        """Converts the model before ``from_pretrained`` fills in its weights."""
        model.__class__ = original
        model.__init__(*args, **kwargs)
        install(model if is_whole else _part(model, stored["part"]), stored)

    members = {"__init__": build, "__module__": original.__module__}
    builder: Any = type(original.__name__, (original,), members)
    model, report = builder.from_pretrained(folder, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"linattn: {folder} lacks {len(missing)} weights, such as {missing[0]}")
    return model


def _part(model: Any, name: str) -> Any:
    """The model's one submodule of that class, with a config of its own."""
    parts = [x for x in model.modules() if type(x).__name__ == name]
    if len(parts) != 1:
        raise ValueError(
            f"linattn: a {name} was linearized, but {type(model).__name__} holds {len(parts)}"
        )
    replace_config(parts[0], parts[0].config, copy.deepcopy(parts[0].config))
    return parts[0]


def _recorded(folder: Folder, variant: str | None, where: dict[str, Any]) -> dict[str, Any]:
    """The settings of a part that was converted alone, from its ``Record`` among the weights."""

    def find(name: str) -> str | None:
        return cached_file(folder, name, _raise_exceptions_for_missing_entries=False, **where)

    infix = "" if variant is None else f".{variant}"
    files: dict[str, str] = {}  # the file's name for each weight
    if path := find(name := f"model{infix}.safetensors"):
        with safe_open(path, "pt") as weights:
            files = dict.fromkeys(weights.keys(), name)
    elif path := find(f"model.safetensors.index{infix}.json"):
        files = json.loads(Path(path).read_text())["weight_map"]
    for key, name in files.items():
        if key.endswith(RECORD_KEY):
            with safe_open(cached_file(folder, name, **where), "pt") as weights:
                return Record.read(weights.get_tensor(key))
    if any(f".{NAME}." in key for key in files):
        raise ValueError(
            f"linattn: {folder} holds the weights that linearize adds, but not its options. Open "
            "it with from_pretrained, linearize it as before, and give it those by load_state_dict"
        )
    raise ValueError(f"linattn: {folder} holds no linearized model; use from_pretrained")
