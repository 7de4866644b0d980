"""How the user's model does as it is: its time, and its own error against true fp32."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from intarsia.errors import CaptureError
from intarsia.graph.capture import Capture
from intarsia.graph.copies import HALF, borrow, named_tensors, widen
from intarsia.graph.reference import Reference, Tensors, run_model
from intarsia.graph.structure import leaves_like
from intarsia.placement.verification.evidence import Case, Evidence


def has_hooks(model: nn.Module) -> bool:
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


class UserModel:
    """It runs in its own dtypes, and with TF32 wherever the user's settings allow it."""

    def __init__(self, model: nn.Module, capture: Capture, evidence: Evidence) -> None:
        self._model, self._entry, self._judge = model, capture.entry, evidence.judge
        self._reference, self._example = capture.reference, evidence.example
        self._calls: dict[Case, Callable[[], object]] = {}
        dtypes = (*capture.entry.result_dtypes, *(parameter.dtype for parameter in model.parameters()))
        self.is_half = any(dtype in HALF for dtype in dtypes)

    def call_on(self, case: Case) -> Callable[[], object]:
        if case not in self._calls:
            signature = self._entry.signature
            args, kwargs = signature.unname(signature.unflatten(self._as_given(case)))
            self._calls[case] = partial(borrow(self._model), *args, **kwargs)
        return self._calls[case]

    def objection(self) -> str:
        """Why calls can't run it in its graph's place, though it gives the same values. Or nothing."""
        if has_hooks(self._model):
            return "it has hooks, which optimized calls don't run"
        model, signature = borrow(self._model), self._entry.signature
        try:
            # Threads would share an attribute that a call sets.
            self._reference.confirm_self_contained(self._example.inputs[: len(self._entry.input_dtypes)])
        except CaptureError as error:
            return str(error)
        returned = run_model(model, signature, signature.unflatten(self._as_given(self._example)))
        results = [x for x in leaves_like(self._entry.result, returned) if x.numel()]
        stored = {x.untyped_storage().data_ptr() for x in named_tensors(model).values()}
        if len({x.untyped_storage().data_ptr() for x in results} - stored) < len(results):
            return "it returns a weight, or one tensor twice"
        return ""

    def error_on(self, cases: Sequence[Case]) -> float:
        reference = Reference(self._model, self._entry, is_exact=False)
        outputs = (reference.outputs(self._as_given(case)) for case in cases)
        return max(
            self._judge.score(case.expected, list(map(widen, found))).error
            for case, found in zip(cases, outputs, strict=True)
        )

    def _as_given(self, case: Case) -> Tensors:
        given = self._entry.as_given(case.inputs[: len(self._entry.input_dtypes)])
        return [tensor.clone() for tensor in given]
