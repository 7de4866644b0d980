"""Running one contract's protocol on one operation of a subject."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from intarsia.backends.base import FULL_PRECISION
from intarsia.contracts import variations
from intarsia.contracts.formula import Formula, Names
from intarsia.contracts.generators import BENCHMARK_SHAPE, generate
from intarsia.contracts.language import Contract
from intarsia.contracts.operations import DTYPES, OPERATIONS
from intarsia.contracts.signatures import BY_VARIATION, classify
from intarsia.contracts.subjects import Shape, Subject
from intarsia.errors import BackendError, InputError, summarize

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
    def of_death(cls, operation: str, dtype: str, kind: str, detail: str) -> "Outcome":
        return cls(operation, dtype, "violation", signature=kind, expected="a result", actual=detail)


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
    return actual.shape == expected.shape and torch.allclose(
        actual.double(), expected.double(), 1e-2, 1e-2, True
    )


@dataclass(frozen=True)
class _Trial:
    contract: Contract
    subject: Subject
    op: str
    dtype: str

    def cases(self) -> Iterator[_Case]:
        protocol = self.contract.protocol
        shapes = sorted(protocol.shapes, key=math.prod)
        for shape, generator, sample in itertools.product(
            shapes, protocol.generators, range(protocol.samples)
        ):
            case = self.case(generator, shape, sample)
            if self.evaluate(self.contract.precondition, self.input_names(case, every_operand=True)).all():
                yield case

    def case(self, generator: str, shape: Shape, sample: int) -> _Case:
        return _Case(
            generator, shape, generate(OPERATIONS[self.op], DTYPES[self.dtype], generator, shape, sample)
        )

    def input_names(self, case: _Case, every_operand: bool = False) -> dict[str, Any]:
        operation = OPERATIONS[self.op]
        data = [
            _wide(x)
            for operand, x in zip(operation.operands, case.inputs, strict=True)
            if operand.role == "data"
        ]
        data = data or [_wide(case.inputs[0])]
        x = torch.cat([x.flatten() for x in data]) if every_operand else data[0]
        return {
            "x": x,
            "n": case.shape[1] if operation.reduces else 1,
            "rows": case.shape[0],
            "true": torch.tensor(True),
        }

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
        contract, operation = self.contract, OPERATIONS[self.op]
        violation = Outcome(self.op, self.dtype, "violation", inputs=list(map(_show, case.inputs)))
        try:
            runs = variations.vary(
                contract.protocol.vary,
                contract.protocol.amounts,
                lambda: self.kernel(self.op, case.shape, precision),
                operation,
                case.inputs,
            )
            results = [(how, _kept(result)) for how, result in runs]
            unfused = self.unfused(case, precision) if contract.oracle == "unfused" else None
        except BackendError:
            raise  # A kernel that can't be built is no violation.
        except Exception as error:
            return (
                None
                if contract.must_raise
                else replace(violation, signature="raises", expected="a result", actual=summarize(error))
            )
        try:
            typed, exact = operation.function(*case.inputs), operation.function(*map(_precise, case.inputs))
        except (IndexError, RuntimeError) as error:
            return replace(
                violation,
                signature="index_accepted",
                expected=f"an error, such as {summarize(error)}",
                actual=_show(results[0][1]),
            )

        relative = variations.is_relative(contract.protocol.vary) or contract.oracle == "itself"
        reference = (
            results[0][1]
            if relative
            else {"float64": exact, "pytorch": typed, "unfused": unfused}[contract.oracle]
        )
        assert reference is not None
        names = self.bounds(case, _wide(exact), precision)
        for how, result in results:
            if (result.shape, result.dtype) != (typed.shape, typed.dtype):
                found, wanted = (f"{x.dtype} of shape {list(x.shape)}" for x in (result, typed))
                return replace(violation, signature="wrong_type", expected=wanted, actual=found)
            wrong = ~self.holds(names, result, reference)
            if contract.oracle == "pytorch" and not relative:
                # At an infinity, PyTorch's own fp32 and fp64 kernels can disagree. Either answer is right.
                wrong &= ~self.holds(names, result, exact.to(typed.dtype))
            if wrong.any():
                signature = classify(
                    case.inputs, result, _wide(reference), names["magnitude"].expand_as(result), wrong
                )
                varies = any(not _identical(other, results[0][1]) for _, other in results)
                signature = (
                    BY_VARIATION[contract.protocol.vary] if contract.protocol.vary and varies else signature
                )
                at = [int(index) for index in wrong.nonzero()[0]]
                bound = float(names["tolerance"].expand_as(result)[tuple(at)])
                where = ", ".join(filter(None, (str(case), how, f"at {at}")))
                expected = _show(reference[tuple(at)])
                if 0 < bound < math.inf and reference[tuple(at)].isfinite():
                    expected += f" within {bound:.1e}"
                return replace(
                    violation,
                    signature=signature,
                    reason=where,
                    expected=expected,
                    actual=_show(result[tuple(at)]),
                )
        return None

    def unfused(self, case: _Case, precision: str) -> Tensor:
        values = [x.clone() for x in case.inputs]
        for stage in OPERATIONS[self.op].stages:
            values = [self.kernel(stage, (case.shape[0], values[0].shape[-1]), precision)(*values)]
        return values[0]

    def bounds(self, case: _Case, exact: Tensor, precision: str) -> dict[str, Any]:
        """The tolerance and the names that it may use. None comes from the subject's result."""
        limits = torch.finfo(DTYPES[self.dtype]) if DTYPES[self.dtype].is_floating_point else None
        given = [x.double() if x.is_floating_point() or limits is None else x for x in case.inputs]
        names = self.input_names(case) | {
            "reference": exact,
            "magnitude": OPERATIONS[self.op].magnitude(exact.double(), *given),
            "u": limits.eps / 2 if limits else 0,
            "q": self.subject.operand_error(precision),
            "tiny": limits.tiny if limits else 0,
            "smallest": limits.tiny * limits.eps if limits else 0,
            "raises": torch.tensor(False),
        }
        # Beside a NaN or an infinity there is no bound, and only the kind of the result is judged.
        return names | {
            "tolerance": self.evaluate(self.contract.tolerance, names).double().nan_to_num(math.inf, math.inf)
        }

    def holds(self, names: Names, result: Tensor, reference: Tensor) -> Tensor:
        verdicts = self.evaluate(
            self.contract.postcondition, {**names, "result": _wide(result), "reference": _wide(reference)}
        )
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
            same_inputs = (
                self.case(case.generator, BENCHMARK_SHAPE, n) for n in range(self.contract.protocol.samples)
            )
            if not any(self.judge(other, precision) for other in same_inputs):
                return replace(violation, signature="held_out_shapes")
        return violation


def _kept(result: Any) -> Tensor:
    if result is None:
        raise TypeError("the kernel returned None instead of a tensor")
    return torch.as_tensor(result).detach().clone()


def _precise(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _wide(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x.long()


def _identical(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def _show(x: Tensor) -> str:
    def text(values: Any) -> str:
        if isinstance(values, list):
            return f"[{', '.join(map(text, values))}]"
        return f"{values:.9g}" if isinstance(values, float) else str(values)

    if x.numel() <= _SHOWN:
        return text(x.tolist())
    return f"{text(x.flatten()[:4].tolist())[:-1]}, ...] of shape {list(x.shape)}"
