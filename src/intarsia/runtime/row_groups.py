"""Which rows of a padded batch run together. An export holds a copy, so this imports only Python's own."""

from collections.abc import Sequence

# A call reads all the weights, which takes about as long as computing on so many tokens.
CALL_TOKENS = 24
Group = tuple[list[int], int]
"""Rows, and the length that they are cut to."""


def groups_to_run(lengths: Sequence[int], width: int) -> list[Group]:
    """For a batch that is padded to this width. No groups if there is nothing to gain."""
    (rows, length), *others = group_rows(lengths)
    # One padded position stays, so that a padding id that is out of range still raises.
    groups = [(rows, min(length + 1, width)), *others]
    work = sum(CALL_TOKENS + len(rows) * length for rows, length in groups)
    return groups if work < CALL_TOKENS + len(lengths) * width else []


def group_rows(lengths: Sequence[int], call_tokens: int = CALL_TOKENS) -> list[Group]:
    """The groups with the fewest tokens in all, counting `call_tokens` for each. The shortest comes first."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    # A group never ends between two rows of one length.
    ends = {length: end for end, length in enumerate(sorted(lengths), 1)}
    best = {0: (0, 0)}
    for width, end in ends.items():
        costs = [(cost + call_tokens + (end - start) * width, start) for start, (cost, _) in best.items()]
        best[end] = min(costs)
    groups, end = [], len(order)
    while end:
        groups.append((order[best[end][1] : end], lengths[order[end - 1]]))
        end = best[end][1]
    return groups[::-1]
