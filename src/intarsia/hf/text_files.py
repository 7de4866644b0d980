"""A text model's processor as the files that `standalone.model_text` reads.

They are tried against the libraries, and what they can't reproduce is refused by name.
"""

import io
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from intarsia.errors import summarize
from intarsia.graph.entry import Entry, solve_shapes
from intarsia.hf.plain_processor import PlainProcessor
from intarsia.hf.processor import Processor
from intarsia.inputs import builtin
from intarsia.inputs.arrays import Arrays, to_array
from intarsia.inputs.items import Item
from intarsia.standalone import model_text
from intarsia.standalone.model_chat import Chat
from intarsia.standalone.model_text import HEAD_FILE, SETTINGS_FILE, TOKENIZER_FILE, Text

# A tokenizer that has its own of these does in Python what its file doesn't say.
_PYTHON_STEPS = ("__call__", "_encode_plus")
_OPTIONS: dict[str, Any] = {"padding": True, "truncation": "longest_first", "add_special_tokens": True}
_NO_LIMIT, _LONGEST_TRIAL = 10**20, 2**14
_CHAT_TEMPLATE = "its texts go through a chat template"
_ODD_TEXTS = (
    " \tMIXED Case,  spaces\u00a0and\nlines . Don't ; it ' s 3.14 ? ",
    "ÀÉÎ İstanbul STRAßE ΟΔΟΣ e\u0301 \ufb01 \uff21\u200b\u00ad\x07",
)


class TextFiles(NamedTuple):
    """The `refusal` says why they give no `encode`. With `is_whole`, they do all that the processor does.

    The `chat_refusal` says why they lack a chat template that the model has.
    """

    files: dict[str, bytes]
    refusal: str
    is_whole: bool
    chat_refusal: str


class _Refusal(Exception):
    pass


def text_files(
    processor: Processor,
    entry: Entry,
    batching: Mapping[str, Any],
    class_name: str,
    config: Any,
    generates: bool = False,
) -> TextFiles:
    """`batching` is the entry's. `class_name` and `config` are the optimized model's."""
    embedder = processor.embedder
    described = processor.settings.get("sentences", processor.settings)
    settings: dict[str, Any] = {
        "tokenizer": None,
        "head": None,
        "refusal": "",
        "prompt": (embedder and embedder.prompt) or "",
        "prompts": described.get("prompts", {}),
        "batching": batching,
        "skips_padding": batching["ignores_padding"] and processor.pads,
    }
    files = {name: content for name, content in processor.files.items() if _is_of_tokenizer(name)}
    try:
        files[TOKENIZER_FILE], tokenizer = _tokenizer(processor)
        given = tokenizer["padding"].keys() & set(batching["keywords"])
        if lacking := given.difference(entry.signature.labels):
            raise _Refusal(f"it was optimized without the tokenizer's {', '.join(sorted(lacking))}")
        trials = _check_ids(_reopened(processor, files, settings | {"tokenizer": tokenizer}), processor)
        settings["tokenizer"] = tokenizer | {"trials": trials}
        if generates:
            settings["chat"] = _chat(processor.tokenizer, files, settings)
        head, weights = (
            _head(embedder, entry) if embedder else _mean_of_tokens(processor, entry, class_name, config)
        )
        np.savez(stored := io.BytesIO(), allow_pickle=False, **weights)
        with_head = files | {HEAD_FILE: stored.getvalue()}
        if embedder:
            _check_head(_reopened(processor, with_head, settings | {"head": head}), processor, entry)
        settings["head"], files = head, with_head
    except _Refusal as refusal:
        settings["refusal"] = str(refusal)
    files[SETTINGS_FILE] = json.dumps(settings, indent=1).encode()
    chat, is_whole = settings.get("chat", {}), bool(settings["head" if embedder else "tokenizer"])
    return TextFiles(
        files, settings["refusal"], is_whole, chat["refusal"] if chat.get("has_template") else ""
    )


def _is_of_tokenizer(name: str) -> bool:
    """Those by which transformers loads it. The names come from an artifact, so they may be any."""
    return name in ("tokenizer_config.json", "vocab.txt", "vocab.json", "merges.txt", "spiece.model")


def _tokenizer(processor: Processor) -> tuple[bytes, dict[str, Any]]:
    """Its file is the one in use, so that it holds what sentence-transformers changed, such as lower case."""
    import tokenizers
    import transformers

    tokenizer, base = processor.tokenizer, transformers.PreTrainedTokenizerFast
    kind = type(tokenizer)
    if not issubclass(kind, base) or any(getattr(kind, x) is not getattr(base, x) for x in _PYTHON_STEPS):
        raise _Refusal(f"its tokenizer, a {kind.__name__}, is written in Python")
    options = _OPTIONS | {"max_length": tokenizer.model_max_length, "padding_side": tokenizer.padding_side}
    embedder = processor.embedder
    options |= _options_of_embedder(embedder, options) if embedder else processor.tokenizer_options
    limit = options["max_length"] or tokenizer.model_max_length
    strategy = "longest_first" if options["truncation"] is True else options["truncation"]
    is_cut = strategy not in (False, None, "do_not_truncate") and limit < _NO_LIMIT
    cut = {"max_length": limit, "strategy": strategy, "direction": tokenizer.truncation_side}
    paddings = {"token_type_ids": tokenizer.pad_token_type_id, "attention_mask": 0}
    backend = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    # Whoever reads only this file gets the same ids for one text.
    backend.no_padding()
    backend.no_truncation()
    if is_cut:
        backend.enable_truncation(**cut)
    return backend.to_str().encode(), {
        "release": tokenizers.__version__,
        "trials": [],
        "truncation": cut if is_cut else None,
        "padding": {"input_ids": tokenizer.pad_token_id}
        | {name: value for name, value in paddings.items() if name in tokenizer.model_input_names},
        "padding_side": options["padding_side"],
        "least_width": limit if options["padding"] == "max_length" and limit < _NO_LIMIT else 0,
        "add_special_tokens": options["add_special_tokens"],
        "split_special_tokens": tokenizer.split_special_tokens,
        "decoder_start": processor.settings.get("decoder_start"),
        "special_ids": tokenizer.all_special_ids,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("unk", "cls", "mask")},
        "joins_punctuation": bool(tokenizer.clean_up_tokenization_spaces)
        and type(backend.model).__name__ != "BPE",
    }


def _chat(tokenizer: Any, files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, Any]:
    """What `standalone.model_chat` reads. It keeps the template only if that gives transformers' ids."""
    templates = tokenizer.chat_template
    template = templates.get("default") if isinstance(templates, dict) else templates
    chat = {"has_template": bool(template), "template": None, "refusal": "its model has no chat template"}
    if not template:
        return chat
    working = chat | {"template": template, "refusal": "", "special_tokens": tokenizer.special_tokens_map}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, TOKENIZER_FILE).write_bytes(files[TOKENIZER_FILE])
        plain = Chat(Path(folder), {**settings, "chat": working})

    def ours(messages: Any) -> Arrays:
        return {"": np.array(plain.ids_of(messages, raw=False))}

    def theirs(messages: Any) -> Arrays:
        found = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        return {"": np.array(found["input_ids"])}

    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        messages: Any = [{"role": role, "content": _ODD_TEXTS[n % 2]} for n, role in enumerate(roles)]
        if not _agree(_attempt(ours, messages), _attempt(theirs, messages), np.array_equal):
            return chat | {"refusal": "its chat template gives other ids outside transformers"}
    return working


def _options_of_embedder(embedder: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    transformer = embedder.encoder[0]
    if "message" in transformer.modality_config:
        raise _Refusal(_CHAT_TEMPLATE)
    if embedder.processor is not embedder.tokenizer:
        raise _Refusal(f"its texts go through a {type(embedder.processor).__name__}")
    options = transformer.processing_kwargs.get("text", {}) | transformer.processing_kwargs.get("common", {})
    if unknown := options.keys() - known.keys():
        raise _Refusal(f"its processing_kwargs have {', '.join(sorted(unknown))}")
    return options


def _head(embedder: Any, entry: Entry) -> tuple[dict[str, Any], Arrays]:
    encoder, outputs = embedder.encoder, entry.result.names()
    transformer, *others = encoder
    modules, weights = [], Arrays()
    for index, module in enumerate(others, 1):
        if (kind := type(module).__name__) not in model_text.MODULES:
            raise _Refusal(f"it has sentence-transformers' module {kind}")
        config, state = module.get_config_dict(), module.state_dict()
        if kind == "Dense":
            config["activation_function"] = _activation(module.activation_function)
        modules.append(
            {"kind": kind, "config": config, "weights": {name: f"{index}.{name}" for name in state}}
        )
        weights |= {f"{index}.{name}": to_array(tensor.float()) for name, tensor in state.items()}
    path = transformer.modality_config["text"]["method_output_name"]
    field, *steps = list[Any]([path] if isinstance(path, str | None) else path)
    found = [name for name in outputs if name.partition(".")[0] == field]
    if len(steps) > 1 or not found or not all(isinstance(step, int) for step in steps):
        raise _Refusal(f"it reads the output {path!r}")
    layers = [name for name in outputs if name.startswith("hidden_states.")]
    is_ranker = encoder.model_type == "CrossEncoder"
    return {
        "reads": found[steps[0] if steps else 0],
        "gives": transformer.module_output_name,
        "layers": layers if transformer.config.output_hidden_states else [],
        "modules": modules,
        "result": "scores" if is_ranker else "sentence_embedding",
        "activation": _activation(encoder.activation_fn) if is_ranker else "Identity",
        "dimensions": getattr(encoder, "truncate_dim", None),
        "active_dimensions": getattr(encoder, "max_active_dims", None),
    }, weights


def _mean_of_tokens(
    processor: Processor, entry: Entry, class_name: str, config: Any
) -> tuple[dict[str, Any], Arrays]:
    """What sentence-transformers makes of a bare transformer. An ONNX file may have lost its own pooling."""
    settings = processor.settings
    is_bare = settings["class_name"] == class_name and settings.keys().isdisjoint(
        ("decoder_start", "padding")
    )
    if not is_bare or "last_hidden_state" not in entry.result.names() or class_name.endswith("TextModel"):
        raise _Refusal(f"a {class_name} is no model of sentence-transformers")
    if processor.tokenizer.chat_template:
        raise _Refusal(_CHAT_TEMPLATE)
    if "".join(getattr(config, "architectures", None) or ()).endswith("ForCausalLM"):
        raise _Refusal("it is a language model's body, whose pooling only a SentenceTransformer would tell")
    pooling = {"kind": "Pooling", "config": {"pooling_mode": "mean", "include_prompt": True}, "weights": {}}
    return {
        "reads": "last_hidden_state",
        "gives": "token_embeddings",
        "layers": [],
        "modules": [pooling],
        "result": "sentence_embedding",
        "activation": "Identity",
        "dimensions": None,
        "active_dimensions": None,
    }, {}


def _activation(function: Any) -> str:
    if (name := type(function).__name__) not in model_text.ACTIVATIONS:
        raise _Refusal(f"it has the activation {name}")
    return name


def _reopened(
    processor: Processor, files: Mapping[str, bytes], settings: Mapping[str, Any]
) -> PlainProcessor:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {**files, SETTINGS_FILE: json.dumps(settings).encode()}.items():
            Path(folder, name).write_bytes(content)
        return PlainProcessor(Text(Path(folder)), processor.settings)


def _check_ids(plain: PlainProcessor, processor: Processor) -> list[tuple[Any, int]]:
    """Gives texts with a fingerprint of their ids, by which another release of tokenizers is tried."""
    tokenizer, items, trials = processor.tokenizer, _trial_items(processor), []
    what = f"the saved tokenizer.json gives other ids than its {type(tokenizer).__name__}"
    batches = [[item] for item in items] + ([items[:8]] if tokenizer.pad_token else [])
    for batch in batches:
        ours, theirs = (_attempt(each.arrays, batch) for each in (plain, processor))
        if not _agree(ours, theirs, np.array_equal):
            raise _Refusal(f"{what} for {batch[0].name}")
        if isinstance(theirs, dict) and len(batch) == 1:
            trials.append((plain.text.prompted([batch[0].content])[0], model_text.fingerprint(theirs)))
        if isinstance(theirs, dict) and not processor.embedder:
            ids = theirs["input_ids"][0].tolist()
            if any(
                plain.tokenizer.decode(part) != tokenizer.decode(part) for part in (ids, ids[1:2], ids[2:5])
            ):
                raise _Refusal(f"its {type(tokenizer).__name__} decodes {batch[0].name} in a way of its own")
    return trials


def _check_head(plain: PlainProcessor, processor: Processor, entry: Entry) -> None:
    """Both get the same made-up outputs, so that the model needn't run."""

    def model(inputs: Arrays) -> Arrays:
        shape = inputs["input_ids"].shape
        shapes = [inputs[name].shape if name in inputs else shape for name in entry.signature.labels]
        sizes = dict(entry.graph.typical_sizes) | solve_shapes(entry.input_types, shapes)
        random, kinds = np.random.default_rng(0), map(entry.graph.types.__getitem__, entry.graph.outputs)
        made = (random.standard_normal(kind.shape_at(sizes), np.float32) for kind in kinds)
        return dict(zip(entry.result.names(), made, strict=False))

    def is_close(ours: np.ndarray, theirs: np.ndarray) -> bool:
        return ours.shape == theirs.shape and np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)

    # The library sorts a batch, and this is in order already.
    items = [Item(text, "text", text) for text in ("One text, with a few more words in it.", "And two.")]
    items = [item.after("Which?") for item in items] if processor.takes_pairs else items
    ours, theirs = (_attempt(lambda each=each: {"": each.embed(items, model)}) for each in (plain, processor))
    if isinstance(theirs, str) or not _agree(ours, theirs, is_close):
        cause = next((f" ({result})" for result in (theirs, ours) if isinstance(result, str)), "")
        raise _Refusal(f"its modules give other results than in sentence-transformers{cause}")


def _trial_items(processor: Processor) -> list[Item]:
    special = " ".join(processor.tokenizer.all_special_tokens[:8])
    words = min(processor.settings["max_length"] or 0, _LONGEST_TRIAL) + 8
    long = " ".join(map(str, range(words)))
    texts = ["", *_ODD_TEXTS, f"a{special} b", *(item.content for item in builtin.samples("text")), long]
    items = [Item(text, "text", text) for text in texts]
    pairs = [item.after("Which One?") for item in items]
    return pairs if processor.takes_pairs else [*items, pairs[1], pairs[-1], items[1].after(long)]


def _attempt(function: Callable[..., Arrays], *arguments: Sequence[Item]) -> Arrays | str:
    """The result, or what it fails with."""
    try:
        return function(*arguments)
    except Exception as error:
        return summarize(error)


def _agree(ours: Arrays | str, theirs: Arrays | str, is_same: Callable[[Any, Any], bool]) -> bool:
    if isinstance(ours, str) or isinstance(theirs, str):
        return isinstance(ours, str) and isinstance(theirs, str)
    return ours.keys() == theirs.keys() and all(is_same(ours[name], theirs[name]) for name in ours)
