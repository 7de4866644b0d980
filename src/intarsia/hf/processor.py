"""A model's own tokenizer or processor, and the reading of its outputs. An artifact keeps both."""

import functools
import inspect
import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from intarsia.errors import ArtifactError, InputError, summarize
from intarsia.hf import timm_models
from intarsia.hf.base_processor import SETTINGS_FILE, BaseProcessor, check_has_tokens
from intarsia.hf.causal import decoder_start
from intarsia.hf.models import from_pretrained, position_limit, sharing_weights
from intarsia.hf.towers import scoring_of
from intarsia.inputs.arrays import Arrays, to_array, to_tensor
from intarsia.inputs.items import Item, Modality, trial_item
from intarsia.inputs.sounds import Sound

if TYPE_CHECKING:
    from intarsia.hf.sentences import Embedder

_MODULE_FILE = re.compile(r"\d+_\w+/\w+\.(json|safetensors)")
_LOADERS = {"text": "AutoTokenizer", "image": "AutoImageProcessor", "audio": "AutoFeatureExtractor"}
_NO_LIMIT = 10**6
# Longer than what a spectrogram loses after its last whole frame.
_ENDING_S = 0.04


@dataclass
class Processor(BaseProcessor):
    """That of transformers, timm or sentence-transformers.

    A sentence-transformers model has an `embedder`, which then prepares inputs. A model with two towers
    has an image processor in `pictures`, and an item for both of them holds a picture and a list of texts.
    """

    files: Mapping[str, bytes] = field(default_factory=dict)
    embedder: "Embedder | None" = None
    pictures: Any = None

    @classmethod
    def for_model(cls, model: Any, encoder: Any, tokenizer: Any) -> "Processor":
        settings = _settings_for(model, tokenizer)
        if (start := decoder_start(model)) is not None:
            settings["decoder_start"] = start
        if hasattr(encoder, "data_config"):
            # transformers doesn't save its processor for a model of timm.
            encoder = timm_models.Transform(encoder.data_config, model.main_input_name)
            settings["timm"] = encoder.settings
        return cls(settings["modality"], encoder, tokenizer, settings)

    @classmethod
    def for_towers(cls, model: Any, tokenizer: Any, pictures: Any) -> "Processor":
        settings = _settings_for(model, tokenizer) | {"scoring": None}
        processor = cls("text", tokenizer, tokenizer, settings, pictures=pictures)
        processor.settings["scoring"] = scoring_of(sharing_weights(model).eval(), processor.trial_call(model))
        return processor

    @classmethod
    def for_timm(cls, model: Any) -> "Processor":
        transform = timm_models.Transform.of(model)
        settings = {"modality": "image", "class_name": type(model).__name__, "timm": transform.settings}
        return cls("image", transform, None, settings | {"labels": timm_models.labels_of(model)})

    @classmethod
    def for_encoder(cls, encoder: Any) -> "Processor":
        """That of a sentence-transformers model, as an artifact would give it back."""
        from intarsia.hf import sentences

        with tempfile.TemporaryDirectory() as folder:
            described = sentences.describe(encoder, Path(folder))
            files = _files_in(Path(folder))
        settings = _settings_for(encoder[0].model, encoder[0].tokenizer) | {"sentences": described}
        settings |= {"pairs": True} if described["kind"] == "CrossEncoder" else {}
        try:
            return cls._unpack(files | {SETTINGS_FILE: json.dumps(settings).encode()})
        except Exception as error:
            raise InputError(f"The model's modules can't be saved and loaded: {summarize(error)}") from error

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Processor":
        try:
            return cls._unpack(files)
        except timm_models.MissingError:
            raise
        except Exception as error:
            raise ArtifactError(f"The artifact's processor can't be loaded: {summarize(error)}") from error

    @classmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> "Processor":
        settings = json.loads(files[SETTINGS_FILE])
        modality = settings["modality"]
        if "timm" in settings:
            return cls(modality, timm_models.Transform(**settings["timm"]), None, settings, files)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            for name, content in files.items():
                path = folder / (name if _MODULE_FILE.fullmatch(name) else Path(name).name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            if settings.keys().isdisjoint(("sentences", "head")):
                return cls(
                    modality,
                    *load_parts(scratch, modality, "tokenizer_config.json" in files),
                    settings,
                    files,
                    pictures=from_pretrained(_LOADERS["image"], scratch) if "scoring" in settings else None,
                )
            from intarsia.hf import sentences

            described = settings.get("sentences") or sentences.describe_head(settings, folder)
            embedder = sentences.Embedder(folder, described, settings.get("max_length"))
        encoder = getattr(embedder.processor, "feature_extractor", embedder.processor)
        return cls(modality, encoder, embedder.tokenizer, settings, files, embedder)

    def to_files(self) -> dict[str, bytes]:
        if self.files:
            return dict(self.files)
        with tempfile.TemporaryDirectory() as folder:
            for part in (self.tokenizer, self.encoder, self.pictures):
                if part is not None:
                    part.save_pretrained(folder)
            return _files_in(Path(folder)) | {SETTINGS_FILE: json.dumps(self.settings).encode()}

    def check_against(self, encoder: Any) -> None:
        """Refuse a sentence-transformers model that embeds otherwise than what was saved of it."""
        from intarsia.hf.sentences import embed

        assert self.embedder is not None
        encoder, item = sharing_weights(encoder), self.trial_item
        model = encoder[0].model

        def run(**inputs: Any) -> Any:
            return model(**{name: placed(value, model) for name, value in inputs.items()})

        try:
            expected = embed(encoder, [self._content(item)]).to("cpu", torch.float32)
            actual = self.embeddings([item], run)
        except Exception as error:
            raise InputError(f"The model fails on {item.name} with {summarize(error)}") from error
        limit = max(1e-4, 8 * torch.finfo(model.dtype).eps) * expected.norm()
        if actual.shape != expected.shape or not (actual - expected).norm() <= limit:
            raise InputError(
                "The model embeds otherwise once sentence-transformers has saved and loaded its modules. "
                "Use settings that the library's save() keeps."
            )

    @property
    def embeds(self) -> bool:
        return self.embedder is not None

    @functools.cached_property
    def keeps_proportions(self) -> bool:
        """Whether a picture's height and width reach the model, as they do for most that find objects."""
        if self.modality != "image":
            return False
        item = trial_item("image")
        wide, tall = (
            self.encode([replace(item, content=item.content.resize(size))]).get("pixel_values")
            for size in ((320, 200), (200, 320))
        )
        return wide is not None and tall is not None and wide.dim() == 4 and wide.shape != tall.shape

    @property
    def trial_item(self) -> Item:
        item = trial_item(self.modality)
        if self.pictures:
            picture = trial_item("image")
            return replace(picture, content=(picture.content, [item.content, "a cat"]))
        return item.after("Which one?") if self.takes_pairs else item

    def trial_call(self, model: Any) -> dict[str, Any]:
        known = inspect.signature(model.forward).parameters
        return {name: placed(x, model) for name, x in self.encode([self.trial_item]).items() if name in known}

    def encode(self, items: Sequence[Item]) -> dict[str, torch.Tensor]:
        """One batch, padded if need be."""
        contents = [self._content(item) for item in items]
        if self.embedder:
            batch = self.embedder.preprocess(contents)
        elif items[0].modality == "text":
            batch = self._tokens(contents)
        elif isinstance(contents[0], tuple):
            pictures = self.pictures(images=[picture for picture, _ in contents], return_tensors="pt")
            batch = {**self._tokens(contents[0][1]), **pictures}
        elif items[0].modality == "image":
            batch = (self.pictures or self.encoder)(images=contents, return_tensors="pt")
        else:
            sounds = [sound["array"] for sound in contents]
            batch = self.encoder(sounds, sampling_rate=self.encoder.sampling_rate, return_tensors="pt")
        if items[0].modality == "text":
            check_has_tokens(items[0], batch["input_ids"])
        tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
        if "decoder_start" in self.settings:
            tensors["decoder_input_ids"] = torch.full((len(items), 1), self.settings["decoder_start"])
        return tensors

    def arrays(self, items: Sequence[Item]) -> Arrays:
        return {name: to_array(tensor) for name, tensor in self.encode(items).items()}

    def is_cut(self, item: Item) -> bool:
        content = self._content(item)
        if self.modality == "audio":
            return self._loses_end(item)
        if self.modality != "text":
            return False
        if self.embedder:
            return self.embedder.is_cut(content)
        limit = self.settings["max_length"]
        return bool(limit) and len(self.encoder([content], verbose=False)["input_ids"][0]) > limit

    def windows(self, pair: tuple[str, str], overlap: int) -> list[tuple[Any, Arrays]]:
        limit = self.settings["max_length"]
        cut = {"truncation": "only_second" if limit else False, "max_length": limit, "stride": overlap}
        batch = self.tokenizer([pair], **cut, return_overflowing_tokens=True)
        return [
            (window, {name: np.array([rows[number]]) for name, rows in batch.items()})
            for number, window in enumerate(batch.encodings)
        ]

    @property
    def pads(self) -> bool:
        return (
            self.modality == "text"
            and self.tokenizer.pad_token is not None
            and self.tokenizer.padding_side == "right"
            and "attention_mask" in self.tokenizer.model_input_names
            and (self.embedder is None or self.embedder.only_pools)
        )

    def embed(self, items: Sequence[Item], model: Callable[[Arrays], Arrays]) -> np.ndarray:
        def on_tensors(**inputs: Any) -> dict[str, Any]:
            return _nested(model({name: to_array(x) for name, x in inputs.items() if torch.is_tensor(x)}))

        return to_array(self.embeddings(items, on_tensors))

    def embeddings(self, items: Sequence[Item], model: Callable[..., Any]) -> torch.Tensor:
        """As `embed`, with a model that is called as one of transformers is."""
        assert self.embedder is not None
        return self.embedder.embed([self._content(item) for item in items], model)

    @property
    def tokenizer_options(self) -> dict[str, Any]:
        """For a model that is not of sentence-transformers."""
        limit = self.settings["max_length"]
        return {
            "padding": self.settings.get("padding", False),
            "truncation": bool(limit) and ("only_second" if self.answers_questions else True),
            "max_length": limit,
        }

    def _tokens(self, texts: Sequence[Any]) -> Any:
        options = self.tokenizer_options
        options["padding"] = options["padding"] or len(texts) > 1
        return self.encoder(texts, **options, return_tensors="pt")

    def _content(self, item: Item) -> Any:
        self._check_kind(item)
        if self.modality != "audio":
            return item.content
        rate = self.encoder.sampling_rate
        # Past this limit, a processor picks its part at random.
        samples = item.content.at_rate(rate)[: getattr(self.encoder, "nb_max_samples", None)]
        return {"array": samples, "sampling_rate": rate}

    def _loses_end(self, item: Item) -> bool:
        """Found by changing the end, since each processor has its own names and defaults for the cut."""
        rate = self.encoder.sampling_rate
        samples = item.content.at_rate(rate)
        start = len(samples) - round(_ENDING_S * rate)
        if start <= 0:
            return False
        if self.most_samples and start < self.most_samples < len(samples):
            start = self.most_samples
        changed = samples.copy()
        changed[start:] += np.random.default_rng(0).uniform(0.1, 0.5, len(samples) - start)
        first, second = (self.encode([replace(item, content=Sound(x, rate))]) for x in (samples, changed))
        return all(torch.equal(first[name], second[name]) for name in first)


def _nested(outputs: Arrays) -> dict[str, Any]:
    """As the model gave them, before `hidden_states` became `hidden_states.0` and so on."""
    nested: dict[str, Any] = {}
    for name, array in outputs.items():
        field, _, index = name.partition(".")
        nested[field] = (*nested.get(field, ()), to_tensor(array)) if index else to_tensor(array)
    return nested


def placed(value: Any, model: Any) -> Any:
    """A processor's tensors are on the CPU and in fp32, whatever the model's are."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(model.device, model.dtype if value.is_floating_point() else value.dtype)


def _settings_for(model: Any, tokenizer: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"modality": modality_of(model), "class_name": type(model).__name__}
    if settings["modality"] == "text":
        limits = (tokenizer.model_max_length, position_limit(model.config))
        settings["max_length"] = min((limit for limit in limits if limit and limit < _NO_LIMIT), default=None)
        if settings["class_name"].endswith("ForQuestionAnswering"):
            settings["pairs"] = True
        if model.config.model_type.startswith("siglip"):
            # It was trained so, and reads the last position.
            settings["padding"] = "max_length"
    return settings


def _files_in(folder: Path) -> dict[str, bytes]:
    paths = {
        path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()
    }
    return {
        name: path.read_bytes()
        for name, path in paths.items()
        if "/" not in name or _MODULE_FILE.fullmatch(name)
    }


def modality_of(model: Any) -> Modality:
    names: dict[str, Modality] = {
        "input_ids": "text",
        "pixel_values": "image",
        "input_values": "audio",
        "input_features": "audio",
    }
    return names.get(model.main_input_name, "tensors")


def load_parts(source: str, modality: Modality, has_tokenizer: bool) -> tuple[Any, Any]:
    """The encoder, and the tokenizer if there is one."""
    encoder = from_pretrained(_LOADERS[modality], source)
    if modality == "text":
        return encoder, encoder
    return encoder, from_pretrained(_LOADERS["text"], source) if has_tokenizer else None
