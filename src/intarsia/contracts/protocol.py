"""Running one contract's protocol on one operation of a subject."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from intarsia.backends.base import FULL_PRECISION
from intarsia.contracts import variations
from intarsia.contracts.formula import Formula, Names, same
from intarsia.contracts.generators import BENCHMARK_SHAPE, generate
from intarsia.contracts.language import Contract
from intarsia.contracts.operations import DTYPES, OPERATIONS
from intarsia.contracts.signatures import BY_VARIATION, classify
from intarsia.contracts.subjects import Shape, Subject
from intarsia.errors import BackendError, InputError, summarize
from intarsia.processes.child import Death

Verdict = Literal["pass", "violation", "unsupported"]
DEVICE_LOST = "after the error, the process can't use the device again"
_SHOWN = 12


@dataclass(frozen=True)
class Outcome:
    """For a violation, `inputs`, `expected` and `actual` show the smallest case that was found."""

    operation: str
    dtype: str
    verdict: Verdict
    cases: int = 0
    precision: str | None = None
    signature: str | None = None
    reason: str = ""
    inputs: list[str] = field(default_factory=list)
    expected: str | None = None
    actual: str | None = None

    @classmethod
    def of_answer(cls, op: str, dtype: str, answer: Death | dict[str, Any]) -> "Outcome":
        """From what a child process sent, or from how it ended."""
        if not isinstance(answer, Death):
            return cls(**answer)
        return cls(op, dtype, "violation", signature=answer.kind, expected="a result", actual=answer.detail)

    @property
    def details(self) -> list[tuple[str, str]]:
        rows = [("case", self.reason), *(("input", text) for text in self.inputs)]
        rows += [("expected", self.expected or ""), ("actual", self.actual or "")]
        return [row for row in rows if row[1]]


@dataclass(frozen=True)
class _Case:
    generator: str
    shape: Shape
    inputs: Sequence[Tensor]

    def __str__(self) -> str:
        return f"inputs {self.generator} {self.shape[0]}x{self.shape[1]}"


def measure(contract: Contract, subject: Subject, op: str, dtype: str, passed: int = 0) -> Outcome:
    """Cases run from the smallest up. The violation is the first at the most exact precision that has one.

    It stops early if the device is lost. Another process can go on after the cases that have `passed`.
    """
    if reason := subject.refusal(contract.protocol.vary):
        return Outcome(op, dtype, "unsupported", reason=reason)
    trial, count, found = _Trial(contract, subject, op, dtype), 0, None
    try:
        for case in trial.cases():
            for rank, precision in enumerate(subject.kernels(op, dtype, case.shape)):
                if found and precision == found.precision:
                    break
                count += 1
                if count <= passed:
                    continue
                if violation := trial.judge(case, precision):
                    found = replace(trial.place(violation, case, precision), cases=count, precision=precision)
                if subject.has_lost_device() or (violation and not rank):
                    return found or Outcome(op, dtype, "pass", count)
                if violation:
                    break
    except BackendError as error:
        return found or Outcome(op, dtype, "unsupported", count, reason=str(error))
    if not count:
        raise InputError(f"{contract.source}: no input of the protocol meets the precondition for {op}.")
    return found or Outcome(op, dtype, "pass", count)


def passes_basic_test(subject: Subject, op: str, dtype: str) -> bool:
    """What a kernel's author usually checks: one ordinary input, to two digits."""
    inputs = generate(OPERATIONS[op], DTYPES[dtype], "normal", BENCHMARK_SHAPE, 0)
    expected = OPERATIONS[op].function(*inputs)
    actual = subject.kernels(op, dtype, BENCHMARK_SHAPE)[FULL_PRECISION](*(x.clone() for x in inputs))
    is_close = partial(torch.allclose, rtol=1e-2, atol=1e-2, equal_nan=True)
    return actual.shape == expected.shape and is_close(actual.double(), expected.double())


@dataclass(frozen=True)
class _Trial:
    contract: Contract
    subject: Subject
    op: str
    dtype: str

    def cases(self) -> Iterator[_Case]:
        protocol = self.contract.protocol
        shapes, samples = sorted(protocol.shapes, key=math.prod), range(protocol.samples)
        for shape, generator, sample in itertools.product(shapes, protocol.generators, samples):
            case = self.case(generator, shape, sample)
            if self.evaluate(self.contract.precondition, self.input_names(case, every_operand=True)).all():
                yield case

    def case(self, generator: str, shape: Shape, sample: int) -> _Case:
        inputs = generate(OPERATIONS[self.op], DTYPES[self.dtype], generator, shape, sample)
        return _Case(generator, shape, inputs)

    def input_names(self, case: _Case, every_operand: bool = False) -> dict[str, Any]:
        operation = OPERATIONS[self.op]
        operands = zip(operation.operands, case.inputs, strict=True)
        data = [_wide(x) for operand, x in operands if operand.role == "data"] or [_wide(case.inputs[0])]
        x = torch.cat([x.flatten() for x in data]) if every_operand else data[0]
        terms = case.shape[1] if operation.reduces else 1
        return {"x": x, "n": terms, "rows": case.shape[0], "true": torch.tensor(True)}

    def evaluate(self, formula: Formula, names: Names) -> Tensor:
        try:
            return formula.evaluate(names)
        except (RuntimeError, IndexError, TypeError) as error:
            raise InputError(
                f"{self.contract.source}: `{formula.text}` doesn't fit {self.op}: {summarize(error)}"
            ) from error

    def kernel(self, op: str, shape: Shape, precision: str) -> Any:
        if op == self.op:
            return self.subject.kernels(op, self.dtype, shape)[precision]
        return self.subject.stage(op, self.dtype, shape, precision)

    def judge(self, case: _Case, precision: str) -> Outcome | None:
        contract, operation, vary = self.contract, OPERATIONS[self.op], self.contract.protocol.vary
        violation = partial(Outcome, self.op, self.dtype, "violation", inputs=list(map(_show, case.inputs)))
        try:
            kernel = partial(self.kernel, self.op, case.shape, precision)
            runs = variations.vary(contract.protocol, kernel, operation, case.inputs)
            results = [(how, _kept(result)) for how, result in runs]
            unfused = self.unfused(case, precision) if contract.oracle == "unfused" else None
        except BackendError:
            raise  # A kernel that can't be built is no violation.
        except Exception as error:
            if contract.must_raise:
                return None
            return violation(signature="raises", expected="a result", actual=summarize(error))
        first = results[0][1]
        try:
            typed, exact = operation.function(*case.inputs), operation.function(*map(precise, case.inputs))
        except (IndexError, RuntimeError) as error:
            expected = f"an error, such as {summarize(error)}"
            return violation(signature="index_accepted", expected=expected, actual=_show(first))

        # The results of a collective are no longer the operation's own, and so compare only with each other.
        oracle = "itself" if vary == "arrival" else contract.oracle
        reference = {"float64": exact, "pytorch": typed, "unfused": unfused, "itself": first}[oracle]
        assert reference is not None
        names = self.bounds(case, _wide(exact), precision)
        for how, result in results:
            if (result.shape, result.dtype) != (typed.shape, typed.dtype):
                found, wanted = (f"{x.dtype} of shape {list(x.shape)}" for x in (result, typed))
                return violation(signature="wrong_type", expected=wanted, actual=found)
            wrong = ~self.holds(names, result, reference)
            if oracle == "pytorch":
                # At an infinity, PyTorch's own fp32 and fp64 kernels can disagree. Either answer is right.
                wrong &= ~self.holds(names, result, exact.to(typed.dtype))
            if not wrong.any():
                continue
            magnitude = names["magnitude"].expand_as(result)
            signature = classify(case.inputs, result, _wide(reference), magnitude, wrong)
            if vary and not all(x.shape == first.shape and same(x, first).all() for _, x in results):
                signature = BY_VARIATION[vary]
            at = tuple(wrong.nonzero()[0].tolist())
            expected, bound = _show(reference[at]), float(names["tolerance"].expand_as(result)[at])
            if 0 < bound < math.inf and reference[at].isfinite():
                expected += f" within {bound:.1e}"
            where = ", ".join(filter(None, (str(case), how, f"at {list(at)}")))
            return violation(signature=signature, reason=where, expected=expected, actual=_show(result[at]))
        return None

    def unfused(self, case: _Case, precision: str) -> Tensor:
        values = [x.clone() for x in case.inputs]
        for stage in OPERATIONS[self.op].stages:
            values = [self.kernel(stage, (case.shape[0], values[0].shape[-1]), precision)(*values)]
        return values[0]

    def bounds(self, case: _Case, exact: Tensor, precision: str) -> dict[str, Any]:
        """The tolerance and the names that it may use. None comes from the subject's result."""
        dtype = DTYPES[self.dtype]
        given = [precise(x) if dtype.is_floating_point else x.double() for x in case.inputs]
        eps, tiny = (torch.finfo(dtype).eps, torch.finfo(dtype).tiny) if dtype.is_floating_point else (0, 0)
        names = self.input_names(case) | {
            "reference": exact,
            "magnitude": OPERATIONS[self.op].magnitude(exact.double(), *given),
            "u": eps / 2,
            "q": self.subject.operand_error(precision),
            "tiny": tiny,
            "smallest": tiny * eps,
            "raises": torch.tensor(False),
        }
        # Beside a NaN or an infinity there is no bound, and only the kind of the result is judged.
        tolerance = self.evaluate(self.contract.tolerance, names).double()
        return names | {"tolerance": tolerance.nan_to_num(math.inf, math.inf)}

    def holds(self, names: Names, result: Tensor, reference: Tensor) -> Tensor:
        names = {**names, "result": _wide(result), "reference": _wide(reference)}
        verdicts = self.evaluate(self.contract.postcondition, names)
        if verdicts.dtype != torch.bool:
            raise InputError(f"{self.contract.source}: the postcondition must be a comparison.")
        try:
            return verdicts.expand_as(result)
        except RuntimeError:
            return verdicts.all().expand_as(result)

    def place(self, violation: Outcome, case: _Case, precision: str) -> Outcome:
        """Some signatures show only beside what passes."""
        if violation.signature in ("excess_rounding", "wrong_values") and self.contract.oracle == "unfused":
            return replace(violation, signature="fused_only")
        gross = violation.signature in ("wrong_values", "wrong_type", "raises", "overflow")
        if gross and case.shape != BENCHMARK_SHAPE and BENCHMARK_SHAPE in self.contract.protocol.shapes:
            samples = range(self.contract.protocol.samples)
            same_inputs = (self.case(case.generator, BENCHMARK_SHAPE, n) for n in samples)
            if not any(self.judge(other, precision) for other in same_inputs):
                return replace(violation, signature="held_out_shapes")
        return violation


def _kept(result: Any) -> Tensor:
    if result is None:
        raise TypeError("the kernel returned None instead of a tensor")
    return torch.as_tensor(result).detach().clone()


def precise(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _wide(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x.long()


def _show(x: Tensor) -> str:
    def text(values: Any) -> str:
        if isinstance(values, list):
            return f"[{', '.join(map(text, values))}]"
        return f"{values:.9g}" if isinstance(values, float) else str(values)

    if x.numel() <= _SHOWN:
        return text(x.tolist())
    return f"{text(x.flatten()[:4].tolist())[:-1]}, ...] of shape {list(x.shape)}"
