"""A Hugging Face folder whose weights stay on disk: which stored tensors make each parameter, and saving."""

import copy
import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from intarsia import files
from intarsia.errors import InputError, summarize
from intarsia.files.settings import read_document
from intarsia.hf.hollow import sources_by_name
from intarsia.hf.models import from_pretrained
from intarsia.training.tensors import PIECE, Fill, Spec, read_index, write_tensors

WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_COMPANIONS = (
    *("generation_config.json", "preprocessor_config.json", "processor_config.json", "chat_template.*"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "spiece.model"),
)
_SHARD_BYTES = 5 * 10**9


class Pretrained:
    def __init__(self, model: object) -> None:
        self.name = str(model) if isinstance(model, str) else str(files.as_path(model))
        self.folder = _locate(self.name)
        read_document(self.folder / "config.json")
        try:
            self.config = from_pretrained("AutoConfig", self.folder)
        except Exception as error:
            raise InputError(f"Can't load the model {self.name}: {summarize(error)}") from error
        if getattr(self.config, "quantization_config", None):
            raise InputError(f"{self.name} is quantized, and can't be trained. Use the unquantized model.")
        self.stored = read_index(self._weight_files())
        self._sources: dict[str, list[str]] = {}
        self._copies: dict[str, str] = {}

    def match(self, model: nn.Module) -> None:
        """Find the stored tensors that, end to end, make each parameter and buffer of `model`."""
        state = model.state_dict(keep_vars=True)
        keys_by_name = sources_by_name(model, self.stored)
        aliases: dict[int, list[str]] = {}
        for name, tensor in state.items():
            aliases.setdefault(id(tensor), []).append(name)
        for name, *others in aliases.values():
            sources = [keys_by_name[alias] for alias in (name, *others) if alias in keys_by_name]
            if not sources:
                if isinstance(state[name], nn.Parameter):
                    raise InputError(
                        f"{self.name} has no weights for {name}. Is it a whole causal language model?"
                    )
                continue
            shapes = [self.stored[key].spec for key in sources[0]]
            if sum(spec.size for spec in shapes) != state[name].numel() or (
                len(shapes) == 1 and shapes[0].shape[-1:] != state[name].shape[-1:]
            ):
                raise InputError(
                    f"{self.name} stores {name} with the shape {list(shapes[0].shape)}, but its config.json "
                    f"asks for {list(state[name].shape)}."
                )
            self._sources[name] = sources[0]
            for (twin,) in sources[1:]:
                self._check_twins(sources[0][0], twin)
                self._copies[twin] = name

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def fill(self, name: str, start: int, out: torch.Tensor) -> None:
        for key in self._sources[name]:
            size = self.stored[key].spec.size
            if (count := min(size - start, len(out))) > 0:
                self.stored[key].read(start, out[:count])
                out = out[count:]
            start = max(start - size, 0)

    def saved_bytes(self, dtype: torch.dtype = torch.float32) -> int:
        return sum(spec.nbytes for spec in self._specs(dtype).values())

    def check_destination(self, folder: Path) -> None:
        if folder.resolve() == self.folder.resolve():
            raise InputError(f"{folder} holds the source model, which is never written to. Choose another.")
        if folder.exists() and not folder.is_dir():
            raise InputError(f"Can't save in {folder}: it is a file. Name a folder.")

    def save(self, folder: Path, trained: Collection[str], fill: Fill, dtype: torch.dtype) -> None:
        """A folder like the source, with the same tensor names. What wasn't `trained` is copied."""
        places = {key: (name, 0) for key, name in self._copies.items() if name in trained}
        for name in trained:
            offset = 0
            for key in self._sources[name]:
                places[key] = name, offset
                offset += self.stored[key].spec.size

        def fill_stored(key: str, start: int, out: torch.Tensor) -> None:
            if key in places:
                fill(places[key][0], places[key][1] + start, out)
            else:
                self.stored[key].read(start, out)

        self.check_destination(folder)
        shards = _shard(self._specs(dtype))
        with files.atomic_files(folder, last="config.json", replacing=is_weights_file) as scratch:
            for file, specs in shards.items():
                write_tensors(scratch / file, specs, fill_stored)
            if len(shards) > 1:
                homes = {key: file for file, specs in shards.items() for key in specs}
                index = {"metadata": {"total_size": self.saved_bytes(dtype)}, "weight_map": homes}
                (scratch / _INDEX).write_text(json.dumps(index, indent=2))
            config = copy.deepcopy(self.config)
            for part in (config, *(getattr(config, key) for key in config.sub_configs)):
                if part is not None:
                    part.dtype = dtype
            config.save_pretrained(scratch)
            self.copy_companions(scratch)

    def copy_companions(self, folder: Path) -> None:
        for path in (path for pattern in _COMPANIONS for path in self.folder.glob(pattern)):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)

    def load_tokenizer(self) -> Any:
        if not any(any(self.folder.glob(pattern)) for pattern in ("tokenizer*", "vocab.*", "spiece.model")):
            raise InputError(f"{self.name} has no tokenizer. Save one there with save_pretrained().")
        try:
            return from_pretrained("AutoTokenizer", self.folder)
        except Exception as error:
            raise InputError(f"Can't load the tokenizer of {self.name}: {summarize(error)}") from error

    def fingerprint(self) -> str:
        """Tells models apart by their tensors' shapes and first values, wherever they are kept."""
        starts = {}
        for key, stored in self.stored.items():
            stored.read(0, values := torch.empty(min(stored.spec.size, 4)))
            starts[key] = stored.spec.shape, values.tolist()
        return files.digest(starts)

    def _specs(self, dtype: torch.dtype) -> dict[str, Spec]:
        return {
            key: stored.spec._replace(dtype=dtype) if stored.spec.dtype.is_floating_point else stored.spec
            for key, stored in self.stored.items()
        }

    def _weight_files(self) -> list[Path]:
        if (self.folder / WEIGHTS).exists():
            return [self.folder / WEIGHTS]
        if not (self.folder / _INDEX).exists():
            raise InputError(
                f"{self.name} has no {WEIGHTS}. Pickled weights are never read: load the model with "
                "transformers, and save it with save_pretrained()."
            )
        match read_document(self.folder / _INDEX):
            case {"weight_map": dict() as homes}:
                return [self.folder / Path(file).name for file in sorted(set(map(str, homes.values())))]
        raise InputError(f"{self.folder / _INDEX} has no weight_map.")

    def _check_twins(self, first: str, second: str) -> None:
        values = torch.empty(2, min(self.stored[first].spec.size, PIECE))
        self.stored[first].read(0, values[0])
        self.stored[second].read(0, values[1])
        if not torch.equal(*values):
            raise InputError(
                f"{self.name} ties {first} to {second}, but stores different values for them. "
                "Set tie_word_embeddings to false in its config.json."
            )


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise InputError(
                f"The folder {name} has no config.json. Save the model there with save_pretrained()."
            )
        return path.absolute()
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"There is no folder {name!r}. The model is a Hugging Face id or a folder.")
    from huggingface_hub import snapshot_download

    try:
        wanted = ["config.json", WEIGHTS, "model-*.safetensors", _INDEX, *_COMPANIONS]
        return Path(snapshot_download(name, allow_patterns=wanted))
    except Exception as error:
        raise InputError(
            f"{name!r} is no folder here, and can't be fetched from Hugging Face ({summarize(error)}). "
            "Check the spelling and the connection, and log in if the model is private."
        ) from error


def _shard(specs: Mapping[str, Spec]) -> dict[str, dict[str, Spec]]:
    shards: list[dict[str, Spec]] = []
    room = -1
    for key, spec in specs.items():
        if spec.nbytes > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][key] = spec
        room -= spec.nbytes
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}


def is_weights_file(file: str) -> bool:
    """An earlier save's, which `from_pretrained` might take in place of the new ones."""
    pattern = r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|adapter_config\.json"
    return bool(re.fullmatch(pattern, file))
