"""A causal language model on its engine, with texts for prompts and replies."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from intarsia.errors import InputError, summarize, warn_of_fallback
from intarsia.generate.drafts import Drafter, Ngrams, SmallerModel
from intarsia.generate.engine import Rule
from intarsia.generate.options import Options
from intarsia.generate.replies import Reading, Reply
from intarsia.hf.base_processor import BaseProcessor
from intarsia.hf.decoding import Decoding
from intarsia.hf.module import PretrainedModule
from intarsia.hf.plain_tokenizer import processor_for_chat
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import ENCODE

if TYPE_CHECKING:
    from intarsia.generate.grammar import Vocabulary

Message = Mapping[str, Any]


class Chat:
    """`limit` is the most tokens that a prompt and its reply may have together."""

    def __init__(self, module: OptimizedModule, processor: BaseProcessor | None) -> None:
        if processor is None or processor.tokenizer is None:
            raise InputError(
                "This artifact has no tokenizer. Write it with `intarsia optimize`, or run a tensor file."
            )
        assert isinstance(module, PretrainedModule)
        self.module, self.tokenizer, self.engine = module, processor.tokenizer, module._engine
        self.processor = processor
        limits = processor.settings["max_length"], self.engine.decoder.most_tokens
        self.limit: float = min(filter(None, limits), default=math.inf)
        self.added: dict[str, int] = self.tokenizer.get_added_vocab()
        self._drafter: Callable[[], Drafter] = Ngrams

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    @functools.cached_property
    def stops(self) -> list[int]:
        """The tokens that end any reply."""
        return Decoding(self.module).stops

    def prompt_of_text(self, text: str) -> list[int]:
        return self.tokenizer(text, verbose=False)["input_ids"]

    def prompt_of_messages(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The `variables` are the template's, such as `tools`."""
        return self._templated(messages, add_generation_prompt=True, return_dict=True, **variables)[
            "input_ids"
        ]

    def text_of_messages(self, messages: Sequence[Message], **variables: Any) -> str:
        """With no start of another turn."""
        return self._templated(messages, add_generation_prompt=False, tokenize=False, **variables)

    def _templated(self, messages: Sequence[Message], **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, **options)
        except Exception as error:
            raise InputError(f"The model's chat template refuses the messages: {summarize(error)}") from error

    def reply(self, prompt: Sequence[int], options: Options, watchers: Sequence[Rule] = ()) -> Reply:
        """It joins the engine's other sequences. The `watchers` see the logits as the model gave them."""
        if (room := self.limit - len(prompt)) <= 0:
            raise InputError(
                f"The prompt has {len(prompt)} tokens, which leaves the model no room to answer. Shorten it."
            )
        most_tokens, settings = int(min(options.most_tokens, room)), dict(options.settings)
        if options.schema:
            # The schema alone says where the text ends.
            settings |= {"min_length": 0, "min_new_tokens": 0, "stop_strings": []}
        decoding = Decoding(self.module, options.seed, **settings)
        # Such a token has no text in which to find a stop string.
        stops = [*decoding.stops, *(self.added[x] for x in decoding.stop_strings if x in self.added)]
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True)
        if options.continues:
            decode = functools.partial(self._decode_after, self.prompt_of_text("a"), decode)
        reading = Reading(decode, {*stops} & {*self.added.values()}, decoding.stop_strings, decoding.seconds)
        if options.schema:
            from intarsia.generate.grammar import Constraint

            constraint = Constraint(options.schema.grammar, self.vocabulary, stops)
            stops, watchers = constraint.stops, [*watchers, constraint]
            exactly = functools.partial(decode, clean_up_tokenization_spaces=False)
            reading = replace(reading, decode=exactly, unspoken=stops, is_whole=constraint.is_whole)
        request = decoding.request(prompt, most_tokens, watchers)
        return Reply(self.engine, replace(request, stops=stops, drafter=self._drafter), reading)

    @staticmethod
    def _decode_after(lead: list[int], decode: Callable[..., str], ids: Sequence[int], **options: Any) -> str:
        return decode([*lead, *ids], **options).removeprefix(decode(lead, **options))

    def draft_with(self, smaller: OptimizedModule, name: str) -> None:
        """Its guesses save steps, and never change the text."""
        ours, theirs = self.module.plan.generation, smaller.plan.generation
        if not (ours and theirs and isinstance(smaller, PretrainedModule) and continues_texts(smaller)):
            raise InputError(f"{name} can't draft, since it is no causal language model. Name a smaller one.")
        if not self._shares_tokens_with(smaller):
            raise InputError(
                f"{name} can't draft for this model, since it has another tokenizer. "
                "Name a smaller model of the same family."
            )
        cost = theirs.next_token_ms / ours.next_token_ms
        if ours.weight_bytes and theirs.weight_bytes:
            cost = theirs.weight_bytes / ours.weight_bytes
        if not self.engine.decoder.is_paged:
            warn_of_fallback(f"{name} is not used, since this artifact's plan checks one token at a time.")
        elif cost > 1:
            warn_of_fallback(f"{name} is the slower of the two models, so its drafts will only cost time.")
        self._drafter = functools.partial(SmallerModel, smaller._engine.decoder, cost)

    def _shares_tokens_with(self, other: PretrainedModule) -> bool:
        """Models of one family may differ in the tokens that were added."""
        ours, theirs = self.module._identity.processor_files, other._identity.processor_files
        if "tokenizer.json" in ours and ours["tokenizer.json"] == theirs.get("tokenizer.json"):
            return True
        if (processor := processor_for_chat(theirs)) is None:
            return other._engine.decoder.vocabulary == self.engine.decoder.vocabulary
        tokenizer = processor.tokenizer
        added = {*self.added.values(), *tokenizer.get_added_vocab().values()}
        differences = self.tokenizer.get_vocab().items() ^ tokenizer.get_vocab().items()
        return all(token in added for _, token in differences)

    @functools.cached_property
    def vocabulary(self) -> "Vocabulary":
        from intarsia.generate.grammar import Vocabulary

        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            raise InputError(
                f"A schema needs tokenizer.json, which {type(self.tokenizer).__name__} lacks. Leave it out."
            )
        return Vocabulary(backend.to_str(), self.engine.decoder.vocabulary, self.tokenizer.eos_token_id)


def continues_texts(module: OptimizedModule) -> bool:
    return bool(module.plan.generation) and ENCODE not in module._entry_points
