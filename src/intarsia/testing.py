"""Kernel contracts for your own test suite."""

from collections.abc import Callable
from typing import Any

from intarsia.contracts.checker import check

__all__ = ["assert_conforms"]


def assert_conforms(kernel: Callable[..., Any], op: str, **options: Any) -> None:
    """Fail the test unless the kernel keeps its contracts. Options go to `intarsia.check`."""
    __tracebackhide__ = True
    report = check(kernel, op, **options)
    if not report.passed:
        raise AssertionError(f"The kernel breaks its contracts.\n\n{report}")
