"""Running a product and the windows over its result a few lines at a time: see `c/bands.c`."""

from collections.abc import Sequence
from dataclasses import replace

from intarsia.native import abi
from intarsia.native.ir.steps import Function, Step, Weights
from intarsia.native.memory import CACHE_LINE, round_up


def is_source(step: Step) -> bool:
    """Whether it can make any lines of its result."""
    return step.kernel.name == "linear" or (step.kernel.name == "direct" and not transforms_lines(step))


def transforms_lines(step: Step) -> bool:
    fields = [field.name for field in abi.words("Direct")]
    return step.kernel.name == "direct" and step.arguments[fields.index("transformed")] != 0


def in_bands(steps: Sequence[Step]) -> list[Step]:
    """Each step that has a `source`, and that one, become two calls that know both."""
    joined = {step: step for step in steps}
    for step in steps:
        if (source := step.source) is None:
            continue
        words = sum(len(abi.words("Weights")) if isinstance(a, Weights) else 1 for a in source.arguments)
        source_bytes = round_up(source.thread_bytes, CACHE_LINE)
        for finishes, each in enumerate((source, step)):
            arguments = abi.struct(
                "Bands",
                finishes=finishes,
                is_direct=int(source.kernel.name == "direct"),
                source_words=words,
                source_bytes=source_bytes,
                words=[*source.arguments, *step.arguments],
            )
            # The time goes to the product's node, since that one has a choice of precisions.
            joined[each] = replace(
                each,
                kernel=Function("bands"),
                arguments=arguments,
                node=source.node,
                thread_bytes=source_bytes + step.thread_bytes,
                source=None,
            )
    return list(joined.values())
