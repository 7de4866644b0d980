"""Notes for a language model: Markdown files, of which those that fit the situation best are retrieved."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from intarsia import files
from intarsia.errors import InputError

_BUILT_IN = Path(__file__).with_name("notes")
_MOST_NOTES, _MOST_CHARACTERS = 3, 2000


class Knowledge:
    """A note below a folder `hardware/NAME` is used only where NAME is among the `hardware`."""

    def __init__(self, folders: Sequence[Path], hardware: Collection[str]) -> None:
        self._notes: list[str] = []
        for folder in (*folders, _BUILT_IN):
            if not (paths := sorted(folder.rglob("*.md"))):
                raise InputError(f"There are no notes in {folder}. A note is a file whose name ends in .md.")
            for path in paths:
                first, *rest = path.relative_to(folder).with_suffix("").parts
                if first != "hardware" or not rest or rest[0] in hardware:
                    self._notes.append(files.read_text(path).strip()[:_MOST_CHARACTERS])

    def retrieve(self, situation: str) -> list[str]:
        """By the words that they share with it, the rarer the better."""
        words, wanted = {note: _words(note) for note in self._notes}, _words(situation)
        uses = Counter(word for used in words.values() for word in used)
        scores = {
            note: sum(math.log(len(words) / uses[word]) for word in used & wanted) / (len(used) + 20) ** 0.5
            for note, used in words.items()
        }
        best = sorted(scores, key=lambda note: -scores[note])[:_MOST_NOTES]
        return [note for note in best if scores[note] > 0]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}", text.lower()))
