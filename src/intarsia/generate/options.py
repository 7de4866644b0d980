"""What a user asks of a reply. Making this imports no model's library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from intarsia.generate.grammar import Schema


@dataclass(frozen=True)
class Options:
    """`settings` take the place of those in the model's generation config, unless they are None.

    A reply that `continues` its prompt's text keeps the space that it starts with.
    """

    most_tokens: int
    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None
    schema: "Schema | None" = None
    continues: bool = False
