"""How each operator becomes formulas and nests. Views and most formulas are the native backend's."""

from intarsia.native.nests.rules import formulas, movement, norms, products, recurrent, reductions, windows
from intarsia.native.ops import layout, pointwise
from intarsia.native.ops.context import Rule

RULES: dict[str, Rule] = {
    kind: rule
    for family in (layout, pointwise, formulas, movement, norms, products, recurrent, reductions, windows)
    for kind, rule in family.RULES.items()
}
