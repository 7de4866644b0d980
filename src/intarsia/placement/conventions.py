"""The ways of a library of models, which a search needs but doesn't know. `hf` supplies its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from intarsia.generate.stepper import CausalModel
from intarsia.graph.signature import Call
from intarsia.placement.verification.user_model import has_hooks
from intarsia.runtime.entrypoint import BaseEntryPoint, Tally
from intarsia.runtime.identity import Identity
from intarsia.runtime.module import OptimizedModule
from intarsia.runtime.plan import ENCODE, STEP, WHOLE, Plan, is_whole

Shapes = Mapping[str, Any] | None


@dataclass(frozen=True)
class TextModel:
    """`whole(ids, positions, source=None)` gives the logits of one text, and holds the model as `model`.

    With an encoder, `source` names the argument that it reads, and a text begins with `start`. Past
    `rope_switch` tokens, all of a text's positions are encoded anew. No text should hold the `avoided`.
    """

    whole: nn.Module
    most_tokens: int | None
    rope_switch: int | None = None
    source: str = ""
    most_source_tokens: int | None = None
    start: Sequence[int] = ()
    stops: Sequence[int] = ()
    avoided: Sequence[int] = ()


class Conventions:
    """Those of a plain module."""

    provenance: tuple[str, ...] = ()
    """The attributes that only say where a model came from."""

    def prepare(self, model: nn.Module) -> list[str]:
        """Change the model so that it returns only what a graph can. The result is notes for the plan."""
        if has_hooks(model):
            return [
                "The model has hooks. What they compute is in the graph, but optimized calls don't run them."
            ]
        return []

    def describe(self, model: nn.Module, identity: Identity) -> Identity:
        """With all else that the optimized module keeps of the model."""
        return identity

    def calls_to_capture(
        self, model: nn.Module, identity: Identity, calls: Sequence[Call], shapes: Shapes
    ) -> tuple[Sequence[Call], Shapes]:
        return calls, shapes

    def text_model(self, model: nn.Module) -> TextModel | None:
        """None if the model doesn't generate. Raises `CaptureError` if it does, but in a way of its own."""
        return None

    def causal_model(self, model: nn.Module) -> CausalModel | None:
        """None if the model doesn't generate. Raises `CaptureError` if it does, but not by such steps."""
        return None

    def other_methods(self, model: nn.Module, example: Call) -> Sequence[str]:
        """Those that take some of the example's arguments, and get an entry point of their own."""
        return ()

    def original_for(self, name: str, model: nn.Module) -> nn.Module | None:
        """The module that an entry point stands for. A step over pages has none."""
        if name in (STEP, ENCODE):
            return None
        return model if is_whole(name) else model.get_submodule(name.removesuffix(WHOLE).rstrip("."))

    def module(
        self,
        plan: Plan,
        identity: Identity,
        entry_points: Mapping[str, BaseEntryPoint],
        model: nn.Module | None,
        tally: Tally,
    ) -> OptimizedModule:
        return OptimizedModule(plan, identity, entry_points, model, tally)
