"""The MODEL of a command: a Hugging Face id, a folder, an ONNX file, or `file.py:function`."""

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
from intarsia.graph.residence import ReleasingJoined
from intarsia.hf import timm_models
from intarsia.hf.missing_weights import never_loaded, remove_missing
from intarsia.hf.models import from_pretrained
from intarsia.hf.processor import Processor, load_parts, modality_of
from intarsia.hf.towers import has_towers
from intarsia.onnx_models import is_onnx_file

_FORMS = "MODEL is a Hugging Face id, a folder, an .onnx file, or file.py:function."
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Source:
    """`example` is a tuple of positional arguments and a dict of keywords, if the source brings one."""

    model: nn.Module
    processor: Processor | None = None
    example: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    is_onnx: bool = False


def load_source(name: str) -> Source:
    if re.fullmatch(FUNCTION, name):
        return _from_python(name)
    path = Path(name).expanduser()
    if is_onnx_file(name):
        return _from_onnx(path)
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


def _from_onnx(path: Path) -> Source:
    from intarsia.hf.onnx_files import processor_beside
    from intarsia.onnx_models.model import read_onnx

    model = read_onnx(path)
    try:
        return Source(model, processor_beside(path.absolute(), model), is_onnx=True)
    except Exception as error:
        raise InputError(
            f"The config or processor beside {path} can't be loaded: {summarize(error)}. To do without them, "
            "move the file to another folder."
        ) from error


def _from_hub_format(name: str) -> Source:
    try:
        stated = _read_json(name, "config.json")
        is_timm = timm_models.is_timm_config(stated)
        kind = "" if is_timm else _kind_of_encoder(name, stated)
        if not (is_timm or kind):
            config = from_pretrained("AutoConfig", name)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise InputError(
            f"{name!r} is no folder here, and can't be fetched from Hugging Face ({summarize(error)}). "
            "Check the spelling and the connection, and log in if the model is private."
        ) from error
    if is_timm:
        return Source(model := timm_models.open_model(name), Processor.for_timm(model))
    return _from_sentence_transformers(name, kind) if kind else _from_transformers(name, config)


def _kind_of_encoder(name: str, config: Mapping[str, Any]) -> str:
    """The class of sentence-transformers that it is for, if that does more than transformers would."""
    kind = _read_json(name, "config_sentence_transformers.json").get("model_type", "SentenceTransformer")
    if len(_read_json(name, "modules.json")) > 1 or kind == "CrossEncoder":
        return kind
    # Earlier releases left only these marks on a reranker.
    is_marked = "sbert_ce_default_activation_function" in config or "sentence_transformers" in config
    is_classifier = "".join(config.get("architectures") or ()).endswith("ForSequenceClassification")
    return "CrossEncoder" if is_marked and is_classifier else ""


def _from_transformers(name: str, config: Any) -> Source:
    import transformers

    architecture = (config.architectures or ["AutoModel"])[0]
    if (kind := getattr(transformers, architecture, None)) is None:
        raise InputError(
            f"{name} is a {architecture}, which transformers doesn't have, and code in a model's repository "
            "is never run. Correct `architectures` in config.json, or load the model in file.py:function."
        )
    if _needs_timm(config):
        timm_models.import_timm()
    with ReleasingJoined():
        model, report = kind.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
    modality, processor = modality_of(model.eval()), None
    needed = (
        ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json")
        if modality == "text"
        else _PROCESSOR_FILES
    )
    has_parts = modality != "tensors" and any(_find(name, file) for file in needed)
    if has_parts and has_towers(model) and any(_find(name, file) for file in _PROCESSOR_FILES):
        tokenizer, pictures = (
            from_pretrained(loader, name) for loader in ("AutoTokenizer", "AutoImageProcessor")
        )
        processor = Processor.for_towers(model, tokenizer, pictures)
    elif has_parts or config.model_type == "timm_wrapper":
        writes = modality == "audio" or config.is_encoder_decoder
        has_tokenizer = writes and _find(name, "tokenizer_config.json") is not None
        processor = Processor.for_model(model, *load_parts(name, modality, has_tokenizer))
    remove_missing(model, report["missing_keys"], name, partial(_try_out, processor))
    return Source(model, processor)


def _needs_timm(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return config.model_type.startswith("timm_") or any(map(_needs_timm, filter(None, parts)))


def _from_sentence_transformers(name: str, kind: str) -> Source:
    from intarsia.hf.sentences import open_encoder, reads_output

    encoder = open_encoder(name, kind, partial(_read_json, name))
    model, processor = encoder[0].model, Processor.for_encoder(encoder)
    needs_pooler = reads_output(encoder, "pooler_output")
    remove_missing(model, never_loaded(model), name, partial(_try_out, processor), needs_pooler)
    processor.check_against(encoder)
    return Source(model, processor)


def _try_out(processor: Processor | None, model: Any) -> None:
    model(**processor.trial_call(model) if processor else model.dummy_inputs)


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
