"""Holding a sequence to a JSON schema, through llguidance."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import llguidance
import numpy as np

from intarsia.errors import InputError, summarize
from intarsia.generate.sampling import allow_only

# One line, with at most a space after a comma or a colon, so that whitespace can't go on for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Small models repeat a digit for ever. No 64-bit number has more in a row.
_MOST_DIGITS = 20
# llguidance follows references by recursion, and about twice so many levels would end the process.
_MOST_REFERENCE_DEPTH = 1000
_MATCHERS_KEPT = 16
# A schema that rules anything out has one of these at its top.
_KEYWORDS = {
    *("type", "enum", "const", "$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "dependentRequired", "dependentSchemas", "dependencies", "minProperties", "maxProperties"),
    *("items", "prefixItems", "unevaluatedItems", "contains", "minItems", "maxItems", "uniqueItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


class Schema:
    """It needs no model. A keyword that can't be enforced is refused, and never passed over."""

    def __init__(self, document: Any, name: str = "The schema") -> None:
        if document is not True and not isinstance(document, dict):
            raise InputError(f'{name} is no JSON schema, which is an object such as {{"type": "string"}}.')
        if document is not True and document and _KEYWORDS.isdisjoint(document):
            raise InputError(
                f'{name} has no keyword such as "type" at its top, so any JSON would pass. Give the schema '
                "itself, and not an example or a request that holds it. For any JSON, write {}."
            )
        if _reference_depth(document) > _MOST_REFERENCE_DEPTH:
            raise InputError(f"{name} refers to too many definitions. Keep to a hundred or so.")
        # Its own options for llguidance could turn checks off.
        self.document = ({} if document is True else document) | {"x-guidance": _LAYOUT}
        try:
            self.grammar = llguidance.LLMatcher.grammar_from_json_schema(self.document)
            _, problems = llguidance.LLMatcher.validate_grammar_with_warnings(self.grammar, limits=_LIMITS)
        except ValueError as error:
            problems = [str(error)]
        if problems:
            raise InputError(f"{name} can't be enforced: {_one_line(problems[0])}. Correct or remove that.")


class Vocabulary:
    """A tokenizer's tokens, from the text of its `tokenizer.json`. It is slow to make, and serves any schema.

    `size` is the model's, which may be more or less than the tokenizer's.
    """

    def __init__(self, tokenizer_json: str, size: int, end: int | None) -> None:
        try:
            self.tokenizer = llguidance.LLTokenizer(tokenizer_json, eos_token=end)
        except ValueError as error:
            raise InputError(
                f"This model's tokenizer can't be held to a schema: {summarize(error)}"
            ) from error
        self.size = size
        self._unused = functools.lru_cache(_MATCHERS_KEPT)(
            functools.partial(llguidance.LLMatcher, self.tokenizer, log_level=0, limits=_LIMITS)
        )

    def matcher(self, grammar: str) -> llguidance.LLMatcher:
        """Only the first of a grammar is slow to make."""
        return self._unused(grammar).deep_copy()

    def bytes_of(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token]) if token < self.tokenizer.vocab_size else b""

    @functools.cached_property
    def digits(self) -> list[int]:
        """The tokens that start with one."""
        tokens = range(min(self.size, self.tokenizer.vocab_size))
        return [token for token in tokens if self.tokenizer.decode_bytes([token])[:1].isdigit()]


class Constraint:
    """The `Rule` of one sequence. It allows one of its `stops` only where the value may end."""

    def __init__(self, grammar: str, vocabulary: Vocabulary, stops: Collection[int]) -> None:
        tokenizer, size = vocabulary.tokenizer, vocabulary.size
        self.stops = sorted(token for token in {*stops, *tokenizer.eos_tokens} if 0 <= token < size)
        self._matcher = vocabulary.matcher(grammar)
        self._bits, self._consumed = np.zeros(max(size, tokenizer.vocab_size) // 32 + 1, np.int32), 0
        self._vocabulary, self._digits, self._is_quoted, self._is_escaped = vocabulary, 0, False, False

    def __call__(self, new: Sequence[int], logits: np.ndarray) -> None:
        self._consume(new)
        may_end, of_stops = self._matcher.is_accepting(), logits[self.stops]
        allowed = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check()
        self._bits[: len(allowed)] = allowed
        allow_only(logits, self._bits)
        logits[self.stops] = of_stops if may_end else -np.inf
        if self._digits >= _MOST_DIGITS and np.delete(logits, self._vocabulary.digits).max() > -np.inf:
            logits[self._vocabulary.digits] = -np.inf

    def is_whole(self, new: Sequence[int]) -> bool:
        """With no stop after it, a value is whole only if nothing could follow, as a digit could a number."""
        has_stop = bool(new) and new[-1] in self.stops
        self._consume(new[:-1] if has_stop else new)
        return self._matcher.is_accepting() and (has_stop or self._matcher.is_stopped())

    def _consume(self, new: Sequence[int]) -> None:
        if added := list(new[self._consumed :]):
            self._matcher.consume_tokens(added)
            self._check()
            self._consumed = len(new)
            self._count_digits(self._vocabulary.tokenizer.decode_bytes(added))
        self._check()

    def _count_digits(self, text: bytes) -> None:
        """Those in a row at the end, unless they are in a string."""
        for character in map(chr, text):
            self._is_quoted ^= character == '"' and not self._is_escaped
            self._is_escaped = character == "\\" and not self._is_escaped
            self._digits = self._digits + 1 if "0" <= character <= "9" and not self._is_quoted else 0

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _one_line(self._matcher.get_error())
            raise InputError(f"The answer can't be held to the schema: {cause}. Simplify it.")


def _reference_depth(document: Any) -> int:
    """No less than the longest way through it, which takes each reference once."""
    depths, pending = dict[str, int](), [(document, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict) and isinstance(target := value.get("$ref"), str):
            depths[target] = max(depth, depths.get(target, 0))
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        pending += ((part, depth + 1) for part in parts if isinstance(part, dict | list))
    return sum(depths.values())


def _one_line(message: str) -> str:
    return " ".join(word for word in message.split() if word.strip("^"))[:240].rstrip(".")
