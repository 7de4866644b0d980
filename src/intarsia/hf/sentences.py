"""sentence-transformers models. That library runs all that comes before and after their transformer."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import sentence_transformers as library
import torch
import transformers
from sentence_transformers.cross_encoder import modules as cross_modules
from sentence_transformers.sentence_transformer import modules as dense_modules
from sentence_transformers.sparse_encoder import modules as sparse_modules
from torch import Tensor, nn
from torch.utils import _pytree

from intarsia.errors import InputError

# The kinds of model that give one vector for an input, and the setting by which each finishes it.
_KINDS = {
    "SentenceTransformer": "truncate_dim",
    "SparseEncoder": "max_active_dims",
    "CrossEncoder": "activation_fn",
}
# What may follow the transformer in an artifact. These load from JSON and safetensors alone.
_MODULES: dict[str, Any] = {
    name: kind
    for package in (dense_modules, sparse_modules, cross_modules)
    for name, kind in vars(package).items()
    if isinstance(kind, type)
    and issubclass(kind, dense_modules.Module)
    and not issubclass(kind, dense_modules.InputModule)
}
_TRANSFORMER_SETTINGS = (*dense_modules.Transformer.config_keys, "do_lower_case")
_AFTER_POOLING = (
    dense_modules.Dense,
    dense_modules.Dropout,
    dense_modules.LayerNorm,
    dense_modules.Normalize,
)
_ENCODE = tuple(inspect.signature(library.SentenceTransformer.encode).parameters)
_UNCUT = {"truncation": False, "max_length": None}
_IN_PYTHON = "In Python, pass the loaded model to intarsia.optimize."


def open_encoder(name: str, kind: str, read: Callable[[str], Any]) -> Any:
    """The model of a folder or a repository, whose JSON files `read` gives."""
    if kind not in _KINDS:
        raise InputError(
            f"{name} is a {kind} with modules after its transformer, which the commands can't run. "
            "In Python, pass its transformers_model to intarsia.optimize."
        )
    for module in read("modules.json"):
        if module["type"].endswith(".Dense"):
            _check_dense(read(f"{module['path']}/config.json"))
    config = read("config.json")
    for activation in (
        read("config_sentence_transformers.json").get("activation_fn"),
        config.get("sentence_transformers", {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    ):
        _check_activation("The model", activation or "torch.nn.Identity")
    # Otherwise the library looks a folder's name up on Hugging Face.
    is_folder = Path(name).is_dir()
    encoder = getattr(library, kind)(name, device="cpu", trust_remote_code=False, local_files_only=is_folder)
    if reads_output(encoder, "hidden_states"):
        encoder[0].config.output_hidden_states = True
    return encoder.eval()


def reads_output(encoder: Any, name: str) -> bool:
    """Whether this output of the transformers model goes on to the other modules."""
    return any(
        name in (way["method_output_name"] or ()) for way in _transformer_of(encoder).modality_config.values()
    )


def describe(encoder: Any, folder: Path) -> dict[str, Any]:
    """Save all but the transformer's weights, and give the settings that `Embedder` needs with them."""
    transformer = _transformer_of(encoder)
    transformer.processor.save_pretrained(folder)
    names = [type(module).__name__ for module in encoder]
    for index, (name, module) in list(enumerate(zip(names, encoder, strict=True)))[1:]:
        if _MODULES.get(name) is not type(module):
            raise InputError(
                f"The model has a module {name}, which is not sentence-transformers' own, and an artifact "
                f"holds no code. {_IN_PYTHON}"
            )
        (folder / f"{index}_{name}").mkdir()
        module.save(str(folder / f"{index}_{name}"), safe_serialization=True)
    finish = getattr(encoder, _KINDS[encoder.model_type])
    if is_ranker := encoder.model_type == "CrossEncoder":
        _check_activation("The model", f"{type(finish).__module__}.{type(finish).__name__}")
    return {
        "kind": encoder.model_type,
        "transformer": transformer.get_config_dict() | {"do_lower_case": transformer.do_lower_case},
        "model_type": transformer.config.model_type,
        "output_hidden_states": transformer.config.output_hidden_states,
        "modules": names[1:],
        "prompt": encoder.prompts.get(encoder.default_prompt_name) or "",
        "prompts": {name: prompt or "" for name, prompt in encoder.prompts.items()},
        **(
            {"activation": type(finish).__name__, "scores": encoder.num_labels}
            if is_ranker
            else {"dimensions": finish}
        ),
    }


def describe_head(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """As `describe`, for an artifact of the first release, which lists its modules under `head`."""
    if "decoder_start" in settings and not settings["class_name"].endswith("EncoderModel"):
        raise InputError(
            f"it pools the decoder of a {settings['class_name']}, and so never gave the model's own "
            "embeddings. Optimize the model again."
        )
    steps = [step for step in settings["head"] if step["kind"] in ("Pooling", "Dense", "Normalize")]
    for index, step in enumerate(steps, 1):
        (place := folder / f"{index}_{step['kind']}").mkdir()
        config = {}
        if step["kind"] == "Pooling":
            # The module only reports its width, and pools any.
            config = {"embedding_dimension": 0, "pooling_mode": step["modes"]}
            config["include_prompt"] = step["include_prompt"]
        elif step["kind"] == "Dense":
            stored = safetensors.torch.load_file(folder / Path(step["file"]).name)
            weights = {name: tensor for name, tensor in stored.items() if name.startswith("linear.")}
            safetensors.torch.save_file(weights, place / "model.safetensors")
            config = dict(zip(("out_features", "in_features"), weights["linear.weight"].shape, strict=True))
            config |= {
                "bias": "linear.bias" in weights,
                "activation_function": f"torch.nn.{step['activation']}",
            }
        (place / "config.json").write_text(json.dumps(config))
    return {
        "kind": "SentenceTransformer",
        "transformer": {"do_lower_case": settings["lowercase"]},
        "model_type": "",
        "output_hidden_states": False,
        "modules": [step["kind"] for step in steps],
        "prompt": settings["prompt"],
        "dimensions": settings["dimensions"],
    }


class Embedder:
    """The model that `describe` saved, with a gap where its transformers model was."""

    def __init__(self, folder: Path, settings: Mapping[str, Any], max_length: int | None) -> None:
        self._gap = gap = _Gap(settings["model_type"], settings["output_hidden_states"])

        class Transformer(dense_modules.Transformer):
            def _load_config(self, *_: Any, **__: Any) -> tuple[Any, bool]:
                return gap.config, False

            def _load_model(self, *_: Any, **__: Any) -> nn.Module:
                return gap

        # Other settings could name another repository to load from.
        known = {key: value for key, value in settings["transformer"].items() if key in _TRANSFORMER_SETTINGS}
        (folder / Transformer.config_file_name).write_text(json.dumps(known | {"max_seq_length": max_length}))
        offline = {"local_files_only": True, "trust_remote_code": False}
        modules = [Transformer.load(str(folder), **offline)]
        for index, name in enumerate(settings["modules"], 1):
            kind, place = _MODULES[name], f"{index}_{name}"
            if name == "Dense":
                _check_dense(kind.load_config(str(folder), place, local_files_only=True))
            modules.append(kind.load(str(folder), place, **offline))
        finish = {_KINDS[settings["kind"]]: settings.get("dimensions")}
        if "activation" in settings:
            gap.config.num_labels = settings["scores"]
            finish["activation_fn"] = vars(nn.modules)[settings["activation"]]()
        self.encoder = getattr(library, settings["kind"])(modules=modules, device="cpu", **finish, **offline)
        self.prompt = settings["prompt"] or None
        self.processor, self.tokenizer = modules[0].processor, modules[0].tokenizer
        self.only_pools = only_pools(self.encoder)

    def make_raw(self) -> None:
        """From now on, results lack a last norm or activation."""
        if isinstance(self.encoder, library.CrossEncoder):
            self.encoder.activation_fn = nn.Identity()
        elif isinstance(self.encoder[-1], dense_modules.Normalize):
            del self.encoder[-1]

    def preprocess(self, contents: Sequence[Any]) -> Mapping[str, Any]:
        return self.encoder.preprocess(contents, prompt=self.prompt)

    def is_cut(self, text: str) -> bool:
        options = {"text": _UNCUT, "common": _UNCUT}
        whole = self.encoder.preprocess([text], prompt=self.prompt, processing_kwargs=options)
        return whole["input_ids"].numel() > self.preprocess([text])["input_ids"].numel()

    def embed(self, contents: Sequence[Any], model: Callable[..., Any]) -> Tensor:
        """One batch, with `model` in the gap."""
        vars(self._gap)["model"] = model
        return embed(self.encoder, contents, self.prompt)


def embed(encoder: Any, contents: Sequence[Any], prompt: str | None = None) -> Tensor:
    """For a `CrossEncoder`, a row of scores for each pair."""
    run = encoder.predict if isinstance(encoder, library.CrossEncoder) else encoder.encode
    options = {"batch_size": len(contents), "convert_to_tensor": True, "show_progress_bar": False}
    return run(list(contents), prompt=prompt, **options).to_dense().reshape(len(contents), -1)


def gives_one_vector(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether that is all that a call of `encode` asks for."""
    asked = (dict(zip(_ENCODE, args, strict=False)) | dict(kwargs)).get("output_value", "sentence_embedding")
    return isinstance(args[0], library.SparseEncoder) or asked == "sentence_embedding"


def only_pools(encoder: Any) -> bool:
    """Whether nothing but a pooling under the mask sees the transformer's output."""
    _, *others = encoder
    poolings: list[list[type]] = [[dense_modules.Pooling], [sparse_modules.SpladePooling]]
    if isinstance(encoder, library.CrossEncoder):
        poolings.append([])  # Its transformer pools by itself.
    return (
        [type(module) for module in others[:1]] in poolings
        and all(
            type(module) in _AFTER_POOLING
            and getattr(module, "module_input_name", "sentence_embedding") == "sentence_embedding"
            for module in others[1:]
        )
        and type(encoder[0]).forward is dense_modules.Transformer.forward
        and type(encoder).forward is library.SentenceTransformer.forward
        and not any(module._forward_hooks for module in encoder.modules())
        and not any(module._forward_pre_hooks for module in others)
    )


class _Gap(nn.Module):
    model: Callable[..., Any]

    def __init__(self, model_type: str, output_hidden_states: bool) -> None:
        super().__init__()
        self.config = transformers.PreTrainedConfig(output_hidden_states=output_hidden_states)
        self.config.model_type = model_type

    def forward(self, **inputs: Any) -> Any:
        return _pytree.tree_map_only(Tensor, lambda x: x.to("cpu", torch.float32), self.model(**inputs))


def _transformer_of(encoder: Any) -> Any:
    first = encoder[0]
    if not isinstance(first, dense_modules.Transformer) or not type(first).__module__.startswith(
        f"{library.__name__}."
    ):
        raise InputError(
            f"The model starts with a {type(first).__name__}, and the commands need sentence-transformers' "
            f"own Transformer there. {_IN_PYTHON}"
        )
    if other := next(
        (way["method"] for way in first.modality_config.values() if way["method"] != "forward"), ""
    ):
        raise InputError(
            f"The model embeds with {other}, and the commands run only its forward. {_IN_PYTHON}"
        )
    return first


def _check_dense(config: Mapping[str, Any]) -> None:
    _check_activation("A Dense module", config.get("activation_function", "torch.nn.Tanh"))


def _check_activation(owner: str, name: str) -> None:
    """The library would put its default in the place of one that it doesn't trust."""
    if not name.startswith("torch.nn."):
        raise InputError(
            f"{owner} has the activation {name}, which is not from torch.nn, and code that a model "
            f"names is never run. {_IN_PYTHON}"
        )
