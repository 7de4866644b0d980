"""The MODEL of a command: a Hugging Face id, a folder, or `file.py:function`."""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.files.functions import FUNCTION, load_function, users_code
from intarsia.hf.missing_weights import never_loaded, remove_missing
from intarsia.hf.models import from_pretrained
from intarsia.hf.processor import Processor, load_parts, modality_of, placed
from intarsia.inputs.items import trial_item

_FORMS = "MODEL is a Hugging Face id, a folder, or file.py:function."


@dataclass(frozen=True)
class Source:
    """`example` is a tuple of positional arguments and a dict of keywords, if the source brings one."""

    model: nn.Module
    processor: Processor | None = None
    example: tuple[tuple[Any, ...], dict[str, Any]] | None = None


def load_source(name: str) -> Source:
    if re.fullmatch(FUNCTION, name):
        return _from_python(name)
    path = Path(name).expanduser()
    if path.is_file() or name.endswith(".py"):
        raise InputError(f"{name} names a file, but no function in it. {_FORMS}")
    if path.is_dir() and not any((path / file).is_file() for file in ("config.json", "modules.json")):
        raise InputError(
            f"The folder {name} has no config.json. Save the model there with save_pretrained()."
        )
    if not path.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"There is no folder {name!r}. {_FORMS}")
    try:
        return _from_hub_format(str(path) if path.is_dir() else name)
    except IntarsiaError:
        raise
    except ImportError as error:
        raise InputError(
            f"{name} needs a package that is missing: {' '.join(str(error).split())[:400]}"
        ) from error
    except Exception as error:
        raise InputError(f"Can't load the model {name}: {summarize(error)}") from error


def _from_hub_format(name: str) -> Source:
    try:
        modules = _read_json(name, "modules.json")
        if len(modules) < 2:
            config = from_pretrained("AutoConfig", name)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise InputError(
            f"{name!r} is no folder here, and can't be fetched from Hugging Face ({summarize(error)}). "
            "Check the spelling and the connection, and log in if the model is private."
        ) from error
    return _from_transformers(name, config) if len(modules) < 2 else _from_sentence_transformers(name)


def _from_transformers(name: str, config: Any) -> Source:
    import transformers

    architecture = (config.architectures or ["AutoModel"])[0]
    if (kind := getattr(transformers, architecture, None)) is None:
        raise InputError(
            f"{name} is a {architecture}, which transformers doesn't have, and code in a model's repository "
            "is never run. Correct `architectures` in config.json, or load the model in file.py:function."
        )
    model, report = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    modality, processor = modality_of(model.eval()), None
    needed = (
        ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
        if modality == "text"
        else ("preprocessor_config.json", "processor_config.json")
    )
    if modality != "tensors" and any(_find(name, file) for file in needed):
        has_tokenizer = modality == "audio" and _find(name, "tokenizer_config.json") is not None
        processor = Processor.for_model(model, *load_parts(name, modality, has_tokenizer))
    remove_missing(model, report["missing_keys"], name, partial(_try_out, processor))
    return Source(model, processor)


def _from_sentence_transformers(name: str) -> Source:
    from intarsia.hf.sentences import open_encoder, reads_output

    encoder = open_encoder(name, partial(_read_json, name))
    model, processor = encoder[0].model, Processor.for_encoder(encoder)
    needs_pooler = reads_output(encoder, "pooler_output")
    remove_missing(model, never_loaded(model), name, partial(_try_out, processor), needs_pooler)
    processor.check_against(encoder)
    return Source(model, processor)


def _try_out(processor: Processor | None, model: Any) -> None:
    inputs = processor.encode([trial_item(processor.modality)]) if processor else model.dummy_inputs
    known = inspect.signature(model.forward).parameters
    model(**{name: placed(x, model) for name, x in inputs.items() if name in known})


def _find(name: str, file: str) -> str | None:
    from transformers.utils import cached_file

    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _read_json(name: str, file: str) -> Any:
    return json.loads(Path(found).read_bytes()) if (found := _find(name, file)) else {}


def _from_python(name: str) -> Source:
    function = load_function(name)
    with users_code(name):
        returned = function()
    match returned:
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return Source(model, example=(tuple(args), dict(kwargs)))
        case (nn.Module() as model, Mapping() as kwargs):
            return Source(model, example=((), dict(kwargs)))
        case (nn.Module() as model, tuple() | list() as args):
            return Source(model, example=(tuple(args), {}))
        case (nn.Module() as model, torch.Tensor(), *_):
            return Source(model, example=(tuple(returned[1:]), {}))
    raise InputError(
        f"{name} returned a {type(returned).__name__}. It must return a module and its inputs, "
        "such as `return model.eval(), (x,)`."
    )
