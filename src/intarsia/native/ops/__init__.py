"""The operator table: one rule for each ATen operator, by family."""

from intarsia.native.ops import (
    activations,
    attention,
    convolution,
    copies,
    lookups,
    norms,
    pointwise,
    pooling,
    products,
    recurrent,
    reductions,
    views,
)
from intarsia.native.ops.context import Rule

MAY_ROUND = {**attention.RULES, **convolution.RULES, **products.RULES}
"""The families that have integer kernels."""
RULES: dict[str, Rule] = MAY_ROUND | {
    kind: rule
    for family in (activations, copies, lookups, norms, pointwise, pooling, recurrent, reductions, views)
    for kind, rule in family.RULES.items()
}
