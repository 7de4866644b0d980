"""The samples that a model needs, from whatever a user gave: pairs, pictures of each shape, or both kinds."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from intarsia.hf.processor import Processor
from intarsia.inputs import builtin
from intarsia.inputs.items import Item

_TEXTS_AT_ONCE = 3


def samples_for(processor: Processor, items: Sequence[Item]) -> tuple[list[Item], list[str]]:
    """Each is one call of the model. The notes say what stands in for the user's own."""
    if any(item.modality == "tensors" for item in items):
        return list(items), []
    if processor.pictures:
        return _with_both_kinds(items)
    given = list(items) or (builtin.pairs() if processor.takes_pairs else builtin.samples(processor.modality))
    if not items and processor.modality == "image" and "decoder_start" in processor.settings:
        # It writes text for a picture, and may well be one that reads.
        given = [*builtin.lines_of_print(), *given[::2]]
    notes = [] if items else [built_in_note(len(given), processor.modality)]
    if processor.takes_pairs:
        given = [_paired(item, given[number - 1]) for number, item in enumerate(given)]
    elif processor.keeps_proportions and all(item.modality == "image" for item in given):
        given = [*items, *builtin.in_all_proportions(items[:1] or given)]
    return given, notes


def built_in_note(count: int, modality: str) -> str:
    made = "" if modality == "text" else "synthetic "
    return (
        f"No samples were given, so the error was measured on {count} built-in {made}{modality} samples. "
        "Your own inputs are better evidence."
    )


def _paired(item: Item, other: Item) -> Item:
    """A lone text is a sample of what comes second, and the start of another stands for the query."""
    return item.after(other.label[:60]) if isinstance(item.parted().content, str) else item.parted()


def _with_both_kinds(items: Sequence[Item]) -> tuple[list[Item], list[str]]:
    """Each picture with a few texts, until all of either were used."""
    texts, pictures = ([item for item in items if item.modality == kind] for kind in ("text", "image"))
    notes = [
        f"No {kind} samples were given, so built-in ones stood in. Your own inputs are better evidence."
        for kind, given in (("text", texts), ("image", pictures))
        if not given
    ]
    texts, pictures = texts or builtin.samples("text"), pictures or builtin.samples("image")
    words = itertools.cycle(text.content for text in texts)
    count = max(len(pictures), -(-len(texts) // _TEXTS_AT_ONCE))
    joined = [
        replace(picture, content=(picture.content, list(itertools.islice(words, _TEXTS_AT_ONCE))))
        for picture in itertools.islice(itertools.cycle(pictures), count)
    ]
    # The processor says what is wrong with any other kind.
    return [*joined, *(item for item in items if item.modality == "audio")], notes
