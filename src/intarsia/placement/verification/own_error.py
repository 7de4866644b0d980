"""How the user's model does as it is: its time, and its own error against true fp32."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from intarsia.contracts.judge import Score
from intarsia.graph.capture import Capture
from intarsia.graph.copies import HALF, borrow, widen
from intarsia.graph.reference import Reference, Tensors
from intarsia.placement.verification.evidence import Case, Evidence


def is_half(model: nn.Module, capture: Capture) -> bool:
    return any(
        dtype in HALF for dtype in (*capture.entry.result_dtypes, *(p.dtype for p in model.parameters()))
    )


def timed_call(model: nn.Module, capture: Capture) -> Callable[[], object]:
    signature, copy = capture.entry.signature, borrow(model)
    args, kwargs = signature.unname(signature.unflatten(_as_given(capture, capture.samples[0])))
    return lambda: copy(*args, **kwargs)


def own_score(model: nn.Module, capture: Capture, evidence: Evidence, cases: Sequence[Case]) -> Score:
    """In its own dtypes, and with TF32 wherever the user's settings allow it."""
    reference = Reference(model, capture.entry, is_exact=False)
    outputs = (reference.outputs(_as_given(capture, case.inputs)) for case in cases)
    return Score.worst(
        evidence.judge.score(case.expected, list(map(widen, found)))
        for case, found in zip(cases, outputs, strict=True)
    )


def _as_given(capture: Capture, inputs: Sequence[torch.Tensor]) -> Tensors:
    given = capture.entry.as_given(inputs[: len(capture.entry.input_dtypes)])
    return [tensor.clone() for tensor in given]
