"""A language model's tokenizer without transformers, whose own would take 50 MB more."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from intarsia.errors import ArtifactError, summarize
from intarsia.hf.base_processor import SETTINGS_FILE, settings_in
from intarsia.hf.processor import Processor
from intarsia.standalone import model_chat

# These only build what their `tokenizer.json` then holds.
PLAIN_CLASSES = ("TokenizersBackend", "GPT2Tokenizer", "LlamaTokenizer", "GemmaTokenizer", "Qwen2Tokenizer")
_CONFIG, _TOKENS, _TEMPLATE = "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
# Settings that transformers applies in Python.
_IN_PYTHON = (
    *("split_special_tokens", "sanitize_control_tokens", "clean_up_tokenization_spaces"),
    *("chat_template", "fix_mistral_regex"),
)


def processor_for_chat(files: Mapping[str, bytes]) -> Processor | None:
    """From an artifact's files. It may do no more than `hf.chat` asks of it."""
    if not files:
        return None
    try:
        config = json.loads(files.get(_CONFIG, b"{}"))
        is_plain = config.get("tokenizer_class") in PLAIN_CLASSES and not any(map(config.get, _IN_PYTHON))
        if is_plain and files.keys() >= {_TOKENS, SETTINGS_FILE}:
            tokenizer = PlainTokenizer(files, config)
            return Processor("text", tokenizer, tokenizer, settings_in(files), files)
    except Exception as error:
        raise ArtifactError(f"The artifact's processor can't be loaded: {summarize(error)}") from error
    return Processor.from_files(files)


class PlainTokenizer(model_chat.Chat):
    """It renders a template as an export does, and has the names of transformers for the rest."""

    def __init__(self, files: Mapping[str, bytes], config: Mapping[str, Any]) -> None:
        self.backend_tokenizer = backend = tokenizers.Tokenizer.from_buffer(files[_TOKENS])
        backend.no_padding()
        backend.no_truncation()
        named = {name: value for name, value in config.items() if name.endswith("_token")}
        named |= config.get("model_specific_special_tokens") or {}
        texts = {name: x.get("content") if isinstance(x, dict) else x for name, x in named.items()}
        special = {name: text for name, text in texts.items() if isinstance(text, str)}
        self.eos_token_id = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
        self.chat_template = files.get(_TEMPLATE, b"").decode() or None
        self._settings = {"template": self.chat_template, "special_tokens": special}

    def __call__(self, text: str, verbose: bool = False) -> dict[str, list[int]]:
        return {"input_ids": self._ids(text, add_special_tokens=True)}

    def apply_chat_template(
        self,
        messages: Sequence[Mapping[str, Any]],
        tokenize: bool = True,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        text = self._rendered(messages, **variables)
        return {"input_ids": self._ids(text, add_special_tokens=False)} if tokenize else text

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only a batch lets other threads run meanwhile.
        return self.backend_tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **unused: Any) -> str:
        return self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def get_added_vocab(self) -> dict[str, int]:
        return {x.content: token for token, x in self.backend_tokenizer.get_added_tokens_decoder().items()}
