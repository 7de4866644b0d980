"""`intarsia.check`: contracts against backends or a user's kernel, and the calibration of contracts."""

import contextlib
import functools
import math
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch

from intarsia import backends as registry
from intarsia import progress
from intarsia.contracts import workers
from intarsia.contracts.language import Contract, find_contracts
from intarsia.contracts.operations import OPERATIONS
from intarsia.contracts.protocol import Outcome, measure, passes_basic_test, precise
from intarsia.contracts.results import KERNELS, Calibration, Report, Result, State
from intarsia.contracts.signatures import PLANTED, Kernel
from intarsia.contracts.subjects import BackendSubject, Functions, Subject
from intarsia.errors import BackendError, InputError, suggest
from intarsia.files.functions import FUNCTION, load_function
from intarsia.hardware.accelerators import choose_device, model_of
from intarsia.processes.child import Fresh, run_isolated

_KERNEL_TIMEOUT_S = 20
# A backend's first compile also builds its headers.
_BACKEND_TIMEOUT_S = 180
_IN_A_WORKER = "INTARSIA_CHECK_WORKER"
Names = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


class _Selection(NamedTuple):
    """The part of the contracts that is checked, as data that a new interpreter can take."""

    contracts: Sequence[str]
    op: str | None
    dtypes: Sequence[str]

    def suite(self, backend: str | None = None) -> list[Contract]:
        """A contract that is for other backends stays, with nothing in its scope."""
        suite = []
        for contract in find_contracts(self.contracts):
            scope = [(op, dtype) for op, dtype in contract.scope if self.op in (None, op)]
            if scope := [(op, dtype) for op, dtype in scope if not self.dtypes or dtype in self.dtypes]:
                applies = backend is None or backend in contract.backends or not contract.backends
                suite.append(replace(contract, scope=scope if applies else []))
        if not suite:
            what = f"{self.op or 'any operation'} in {', '.join(self.dtypes) or 'any dtype'}"
            raise InputError(f"None of these contracts covers {what}.")
        return suite


def check(
    kernel: Callable[..., Any] | str | None = None,
    op: str | None = None,
    *,
    backends: str | Sequence[str] | None = None,
    contracts: Names = None,
    dtypes: str | Sequence[str] | None = None,
    timeout_s: float | None = None,
    device: str | torch.device | None = "cpu",
) -> Report:
    """Check your `kernel` for the operation `op`, or else backends, against kernel contracts.

    Args:
        kernel: A function of the operation's tensors, or `file.py:function`. It runs in a child process.
        backends: Names of backends. The default is all, unless there is a kernel.
        contracts: Identifiers, families such as "C-EXC", or files. The default is the built-in suite.
        dtypes: The dtypes to check. The default is all for backends, and the operation's first for a kernel.
        timeout_s: How long one operation may take under one contract before that counts as a hang.
        device: Where the kernels run. None is the accelerator if there is one, and the CPU for the backends
            that don't run on it.
    """
    source = kernel if isinstance(kernel, str) else None
    kernel = load_function(kernel) if isinstance(kernel, str) else kernel
    if (op is not None and op not in OPERATIONS) or (kernel is not None and op is None):
        raise InputError(f"Name the operation that is checked, not {op!r}. {suggest(str(op), OPERATIONS)}")
    if kernel is not None and not callable(kernel):
        raise InputError(f"The kernel must be a function of tensors, not a {type(kernel).__name__}.")
    if timeout_s is not None and not timeout_s > 0:
        raise InputError(f"The time-out must be a number of seconds above 0, not {timeout_s!r}.")
    names = _listed(backends) or ([] if kernel is not None else registry.names())
    for name in set(names) - (known := {*registry.known(), *registry.SIMULATED}):
        raise InputError(f"There is no backend {name!r}. {suggest(name, known)}")
    wanted = _listed(dtypes) or (list(OPERATIONS[op].dtypes[:1]) if kernel is not None and op else [])
    selection = _Selection(_listed(contracts), op, wanted)
    suite, chosen = selection.suite(), choose_device(device)
    for name in names if backends and device is not None else ():
        if not registry.runs_on(name, chosen):
            remedy = registry.remedy(name, chosen, "Choose another device with --device.")
            raise InputError(f"The backend {name} doesn't run on {chosen}. {remedy}")

    results: list[Result] = []
    with progress.shown(sys.stderr is not None and sys.stderr.isatty()):
        if kernel is not None:
            name = getattr(kernel, "__name__", type(kernel).__name__)
            if chosen.type == "cpu":
                jobs = _jobs(Functions(lambda _: kernel), suite)
                results += _check(name, jobs, suite, timeout_s or _KERNEL_TIMEOUT_S)
            else:
                source = source or _importable_name(kernel, chosen)
                results += _check_afresh(name, source, selection, chosen, timeout_s or _BACKEND_TIMEOUT_S)
        for name in names:
            place = chosen if device is not None or registry.runs_on(name, chosen) else torch.device("cpu")
            results += _check_backend(name, place, selection, timeout_s or _BACKEND_TIMEOUT_S, bool(backends))
    return Report(results, str(chosen), model_of(chosen))


def calibrate(contracts: Names = None) -> Calibration:
    """Try each contract on a conforming kernel, a plainly broken one, and a subtly wrong one."""
    states = []
    for contract in find_contracts(_listed(contracts)):
        progress.say(f"Calibrating {contract.identifier}")
        faults = (lambda kernel: kernel, _broken, PLANTED[contract.signature])
        for state, fault in zip(KERNELS, faults, strict=True):
            subject = Functions(functools.cache(lambda op, fault=fault: fault(_conforming(op))))
            (result,) = _check(state, _jobs(subject, [contract]), [contract], _BACKEND_TIMEOUT_S, quiet=True)
            basic = all(passes_basic_test(subject, op, dtype) for op, dtype in contract.scope)
            verdict = result.verdict, result.signatures
            states.append(State(contract.identifier, state, basic, *verdict, contract.signature))
    return Calibration(states)


def _conforming(op: str) -> Kernel:
    """The operation in float64, rounded once."""
    function = OPERATIONS[op].function
    return lambda *inputs: function(*map(precise, inputs)).to(function(*inputs).dtype)


def _broken(kernel: Kernel) -> Kernel:
    """Returns noise, whatever it is given."""
    random = torch.Generator().manual_seed(0)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        valid = (x if x.is_floating_point() or x.dtype == torch.bool else torch.ones_like(x) for x in inputs)
        like = kernel(*valid)
        return torch.randint(-99, 99, like.shape, generator=random).to(like.dtype)

    return run


def _listed(given: Names) -> list[str]:
    if isinstance(given, str | os.PathLike):
        return [os.fspath(given)]
    return [os.fspath(item) for item in given or ()]


def _importable_name(kernel: Callable[..., Any], device: torch.device) -> str:
    """A fork can't use an accelerator that its parent has, so a new interpreter must find the kernel."""
    name = f"{getattr(kernel, '__module__', '')}:{getattr(kernel, '__name__', '')}"
    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if not name.startswith("__main__:") and pkgutil.resolve_name(name) is kernel:
            return name
    raise InputError(
        f"On {device} the kernel runs in a new interpreter, which can't import {name}. Define it at the top "
        "level of a module that is not the main script, or name it as 'file.py:function'."
    )


def _check_backend(
    name: str, device: torch.device, selection: _Selection, timeout_s: float, required: bool
) -> list[Result]:
    try:
        version = registry.find(name).version()
        if not registry.runs_on(name, device):
            raise BackendError(f"it doesn't run on {device.type} devices")
    except BackendError as error:
        if required:
            raise BackendError(f"The backend {name} can't run here: {error}.") from error
        suite = selection.suite(name)
        return [replace(Result.of(c, name, [], str(device)), reason=str(error)) for c in suite]
    results = _check_afresh(name, None, selection, device, timeout_s)
    return [replace(result, version=version) for result in results]


def _check_afresh(
    name: str, kernel: str | None, selection: _Selection, device: torch.device, timeout_s: float
) -> list[Result]:
    """In a new interpreter. With no `kernel`, the name is a backend's."""
    suite = selection.suite(None if kernel else name)
    if device.type == "cpu":
        jobs = Fresh(f"{__name__}:_backend_jobs", [name, selection, torch.get_num_threads()])
        return _check(name, jobs, suite, timeout_s)
    if _IN_A_WORKER in os.environ:
        raise InputError(
            "The kernel's file starts a check whenever it is imported. Move that call out of it."
        )
    arguments = [name, kernel, selection, str(device), workers.count_for(device), timeout_s]
    jobs = Fresh(f"{__name__}:_device_jobs", arguments, {**os.environ, _IN_A_WORKER: "1"})
    # Each worker has a time-out of its own.
    return _check(name, jobs, suite, math.inf, device=str(device))


def _device_jobs(
    name: str, kernel: str | None, selection: Sequence[Any], device: str, count: int, timeout_s: float
) -> Callable[[int], Any]:
    def make() -> Subject:
        if not kernel:
            return BackendSubject(name, device)
        function = load_function(kernel) if re.fullmatch(FUNCTION, kernel) else pkgutil.resolve_name(kernel)
        return Functions(lambda _: function)

    torch.set_num_threads(1)
    if not kernel:
        # Once, and not in every worker.
        import torch._dynamo as _  # noqa: F401
    suite = _Selection(*selection).suite(None if kernel else name)
    return workers.Workers(make, suite, torch.device(device), count, timeout_s)


def _backend_jobs(name: str, selection: Sequence[Any], threads: int) -> Callable[[int], Any]:
    torch.set_num_threads(threads)
    return _jobs(BackendSubject(name), _Selection(*selection).suite(name))


def _jobs(subject: Subject, suite: Sequence[Contract]) -> Callable[[int], Any]:
    """One for each operation and dtype of each contract, by number."""
    scopes = [(contract, subject, *pair) for contract in suite for pair in contract.scope]
    return torch.no_grad()(lambda index: asdict(measure(*scopes[index])))


def _check(
    name: str,
    jobs: Callable[[int], Any] | Fresh,
    suite: Sequence[Contract],
    timeout_s: float,
    quiet: bool = False,
    device: str = "cpu",
) -> list[Result]:
    answers, results = run_isolated(jobs, sum(len(contract.scope) for contract in suite), timeout_s), []
    for contract in suite:
        if not quiet:
            progress.say(f"Checking {name} against {contract.identifier}")
        pairs = zip(contract.scope, answers, strict=False)
        outcomes = [Outcome.of_answer(op, dtype, answer) for (op, dtype), answer in pairs]
        results.append(Result.of(contract, name, outcomes, device))
    answers.close()
    return results
