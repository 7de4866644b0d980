"""The operator table: one rule for each ATen operator, by family."""

from intarsia.native.ops import (
    activations,
    arithmetic,
    attention,
    bags,
    complex_numbers,
    convolution,
    copies,
    elementary,
    experts,
    factories,
    fourier,
    generation,
    lookups,
    norms,
    packing,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    resizing,
    scatters,
    sorting,
    views,
)
from intarsia.native.ops.context import Rule

MAY_ROUND = {**attention.RULES, **convolution.RULES, **products.RULES, **recurrent.RULES}
"""The families that have integer kernels."""
RULES: dict[str, Rule] = MAY_ROUND | {
    kind: rule
    for family in (
        activations,
        arithmetic,
        bags,
        complex_numbers,
        copies,
        elementary,
        experts,
        factories,
        fourier,
        generation,
        lookups,
        norms,
        packing,
        pointwise,
        pooling,
        reductions,
        resizing,
        scatters,
        sorting,
        views,
    )
    for kind, rule in family.RULES.items()
}
