"""The files of a checkpoint: its safetensors, which may be in shards, and the config of its quantisation."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors

from tilemm.errors import OptionError

# Where the makers' own tools write a config, and what its absent keys mean to them.
_OWN_CONFIGS: dict[str, dict[str, Any]] = {
    "quantize_config.json": {"quant_method": "gptq", "group_size": -1, "desc_act": True},
    "quant_config.json": {"quant_method": "awq"},
    "hf_quant_config.json": {"quant_method": "modelopt"},
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise OptionError(
            f"{path} does not exist. Give the folder of a downloaded model, as huggingface_hub.snapshot_download does."
        ) from None
    except (OSError, TypeError, ValueError) as error:
        raise OptionError(f"{path} cannot be read as a JSON object ({error}). Download or save it again.") from None


def quantization_config(folder: Path, config: dict[str, Any]) -> Any:
    """It is removed from `config`, which is the model's, so that transformers does not act on it."""
    sections = [section for section in (config, config.get("text_config")) if isinstance(section, dict)]
    found = [section.pop(key, None) for section in sections for key in ("quantization_config", "compression_config")]
    found += [
        defaults | read_json(folder / name) for name, defaults in _OWN_CONFIGS.items() if (folder / name).exists()
    ]
    if not any(found):
        raise OptionError(
            f"{folder / 'config.json'} has no quantization_config, so this is no quantised checkpoint. "
            "Load it with transformers, and then call tilemm.torch.quantize."
        )
    return next(filter(None, found))


class Tensors:
    """Each is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Any] = {}
        for path in _shards(folder):
            try:
                file: Any = safetensors.safe_open(path, "pt")
            except (OSError, safetensors.SafetensorError) as error:
                raise OptionError(f"{path} cannot be read ({error}). Download or save it again, in full.") from None
            self._files |= dict.fromkeys(file.keys(), file)

    @property
    def keys(self) -> list[str]:
        return list(self._files)

    def __getitem__(self, key: str) -> Any:
        """It may share the file's memory."""
        return self._files[key].get_tensor(key)

    def stored_type(self, key: str) -> str:
        """As safetensors names it, such as BF16."""
        return str(self._files[key].get_slice(key).get_dtype())


def _shards(folder: Path) -> list[Path]:
    """As in transformers, a whole file counts before an index. Older tools gave the one file a name of their own."""
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    if (index := folder / "model.safetensors.index.json").exists():
        files = read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise OptionError(f"{index} has no weight_map from tensors to their files. Download or save it again.")
        return [folder / name for name in sorted(set(files.values()))]
    found = [path for path in folder.glob("*.safetensors") if not path.name.startswith(".")]
    if len(found) != 1:
        raise OptionError(
            f"{folder} has {len(found)} .safetensors files, and no model.safetensors or model.safetensors.index.json. "
            "Only safetensors are read: download those, with their index."
        )
    return found
