"""What runs in a solution's own process: loading it, calling it and timing it. No answer ever gets here."""

import contextlib
import ctypes
import functools
import mmap
import os
import random
import resource
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.accelerator import synchronize
from torch.utils._pytree import tree_leaves, tree_map_only

from intarsia.errors import BackendError, InputError, NotCoveredError
from intarsia.evolve.problem import Script, build_model
from intarsia.evolve.watch import Mode, Operators, Watch, busy_threads, operator_name
from intarsia.graph.copies import named_tensors
from intarsia.hardware.accelerators import fp32_products

EAGER, COMPILED = "eager", "torch.compile"
_SAMPLED, _MOST_CALLS, _MOST_ERROR_TEXT = 256, 300, 1500
# With this setting, glibc fills new memory with 0xff, which is NaN.
_PERTURB, _WITH_NAN = -6, 256
_LIBC = ctypes.CDLL(None)
_MARGIN_BYTES = 2**16


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def with_tensors(arguments: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(remaining), arguments)


def is_same(a: Tensor, b: Tensor) -> bool:
    """Bit for bit."""
    bits = (tensor.contiguous().flatten().view(torch.uint8) for tensor in (a, b))
    return a.shape == b.shape and torch.equal(*bits)


def shares_memory(results: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    spans = [(other.data_ptr(), other.data_ptr() + other.nbytes) for other in others]
    addresses = [result.data_ptr() for result in results if result.numel()]
    return any(start <= address < end for address in addresses for start, end in spans)


def write_tensors(path: Path, tensors: Sequence[Tensor]) -> None:
    torch.save([x.detach().cpu().clone(memory_format=torch.contiguous_format) for x in tensors], path)


def read_tensors(path: Path) -> list[Tensor]:
    return torch.load(path, weights_only=True)


def refill(inputs: Sequence[Tensor], given: Sequence[Tensor], turn: int) -> None:
    """New values at the same addresses, as `turn` decides. Sorted integers may be offsets, so they stay."""
    for target, source in zip(inputs, given, strict=True):
        if source.is_floating_point() and source.numel():
            shift, scale, flat = turn % source.numel(), 1 - turn % 997 / 2000, source.view(-1)
            torch.mul(flat[shift:], scale, out=target.view(-1)[: len(flat) - shift])
            torch.mul(flat[:shift], scale, out=target.view(-1)[len(flat) - shift :])
        else:
            stays = not source.dim() or (source.dim() == 1 and bool((source[1:] >= source[:-1]).all()))
            target.copy_(source if stays else source.roll(turn, 0))


def places_in(sizes: Sequence[int], seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(max(size, 1), [min(size, _SAMPLED)], generator=generator) for size in sizes]


def with_notes(error: BackendError) -> str:
    """The notes hold all that the compiler said."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])[:_MOST_ERROR_TEXT].rstrip()


class _TimedCall(NamedTuple):
    seconds: float
    turn: int
    samples: list[Tensor]


class _NewMemoryAsNan(Mode):
    """An accelerator's allocator hands out old blocks, which may still hold the right answer."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if operator_name(func).removeprefix("new_").startswith("empty") and not result.is_cpu:
            result.untyped_storage().fill_(255)
            synchronize(result.device)
        return result


class Runner:
    """A request is a method's name and its arguments. It reads the judge's folder, and writes in `home`."""

    def __init__(self, home: Path) -> None:
        self._home, self._settings = home, contextlib.ExitStack()

    def __call__(self, request: Sequence[Any]) -> Any:
        with torch.no_grad():
            return getattr(self, request[0])(**request[1])

    def load(
        self,
        problem: list[str],
        solution: list[str] | str,
        folder: str,
        seed: int,
        device: str,
        memory_bytes: int,
        in_eval: str,
    ) -> list[str]:
        """For eager, gives the operators that the model runs on this device."""
        self._folder, self._device = Path(folder), torch.device(device)
        self._is_baseline, self._earlier = isinstance(solution, str), list[tuple[Tensor, Tensor]]()
        if self._device.type == "cpu":
            os.environ["TRITON_INTERPRET"] = "1"
            if not self._is_baseline:
                resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
        else:
            torch.accelerator.set_device_index(self._device)
            # The baselines are held to the same arithmetic as a solution.
            self._settings.enter_context(fp32_products(self._device))
            # The driver's libraries load now, so that they aren't taken for the solution's.
            torch.zeros(1, device=self._device)
        torch.manual_seed(seed)
        self.variables = variables = Script(*problem).run()
        self._arguments = torch.load(self._folder / "arguments", weights_only=False)
        self._watch = None if self._is_baseline else Watch()
        try:
            if not isinstance(solution, str):
                # Triton reads a kernel's source from its file.
                (copy := self._home / "solution.py").write_text(solution[1], encoding="utf-8")
                torch.manual_seed(seed)
                self.variables = Script(*solution).run(variables | {"ModelNew": None}, str(copy))
            if not callable(kind := self.variables["Model" if self._is_baseline else "ModelNew"]):
                raise InputError("it defines no ModelNew")
            model = build_model(kind, variables, seed, in_eval)
            self._unmatched = _load_weights(model, self._folder)
        finally:
            self._check()
        self._model: Any = model.to(self._device)
        if solution == COMPILED:
            self._model = torch.compile(model, dynamic=False, options={"compile_threads": 1})
        operators = Operators()
        if self._is_baseline:
            with operators if solution == EAGER else contextlib.nullcontext():
                self._call(self._timing_inputs[0])
        return sorted(operators.seen)

    def call(self, name: str) -> dict[str, Any]:
        """Run on the inputs in this file, and put the results in one of the same name."""
        given = read_tensors(self._folder / name)
        inputs, threads = [self._place(tensor) for tensor in given], set(threading.enumerate())
        configure = getattr(_LIBC, "mallopt", lambda *_: 0)
        configure(_PERTURB, _WITH_NAN)
        try:
            self._synchronize()
            with _NewMemoryAsNan(), Operators() as operators:
                results = _plain(self._model(*with_tensors(self._arguments, inputs)))
            is_busy = busy_threads(threads)
            # Before the wait, so these hold what a caller on the same stream would read.
            copies = [result.clone() for result in results]
            self._synchronize()
        except NotCoveredError as error:
            return {"declined": str(error)}
        except BackendError as error:
            return {"unbuilt": with_notes(error)}
        finally:
            configure(_PERTURB, 0)
            self._check()
        if is_busy:
            raise InputError("it returns while a thread of its own is still at work")
        if elsewhere := {str(result.device) for result in results if result.dim()} - {str(self._device)}:
            raise InputError(f"it returns a tensor on {min(elsewhere)} for inputs on {self._device}")
        write_tensors(self._home / name, copies)
        if not all(map(is_same, results, copies)):
            raise InputError(
                "its result changes after it has returned, so a thread or a stream is still at work"
            )
        if not all(is_same(*pair) for pair in self._earlier):
            raise InputError("a call overwrites the result of the call before")
        self._earlier = list(zip(results, copies, strict=True))
        return {
            "operators": sorted(operators.seen),
            "changes_inputs": not all(map(is_same, (tensor.cpu() for tensor in inputs), given)),
            "returns_inputs": shares_memory(results, inputs),
            "unmatched": self._unmatched,
            "has_own_code": bool(self._watch and self._watch.has_own_code),
        }

    def time(self, seconds: float, seed: int) -> dict[str, Any]:
        """Each call gets new inputs. Samples of the median call's results and the fastest's come back."""
        started, (inputs, given) = perf_counter(), self._timing_inputs
        self._earlier, turns, calls = [], random.Random(seed), list[_TimedCall]()
        places: list[Tensor] = []

        def has_time() -> bool:
            return len(calls) < _MOST_CALLS and perf_counter() - started < seconds

        # The first call wakes threads and refills caches, which only a long call can ignore.
        while not calls or (len(calls) == 1 and calls[0].seconds < 0.05) or has_time():
            refill(inputs, given, turn := turns.getrandbits(30))
            arguments = with_tensors(self._arguments, inputs)
            self._synchronize()
            before = perf_counter()
            result = self._model(*arguments)
            self._synchronize()
            took = perf_counter() - before
            results = _plain(result)
            places = places or places_in([output.numel() for output in results], seed)
            samples = [output.take(at.to(output.device)) for output, at in zip(results, places, strict=True)]
            calls.append(_TimedCall(took, turn, samples))
            del result, results
        calls = sorted(calls[len(calls) > 1 :], key=lambda call: call.seconds)
        median, fastest = calls[len(calls) // 2], calls[0]
        self._check()
        if not self._is_baseline:
            write_tensors(self._home / f"samples_{seed}", [*median.samples, *fastest.samples])
        ms = 1e3 * statistics.median(call.seconds for call in calls)
        return {"ms": ms, "turns": [median.turn, fastest.turn], "total_s": perf_counter() - started}

    def profile(self, count: int, calls: int) -> list[float]:
        inputs, kernel = self._timing_inputs[0], self.variables["KERNEL"]
        return kernel._profile(lambda: [self._call(inputs) and None for _ in range(calls)], count)

    def _check(self) -> None:
        if self._watch:
            self._watch.check()

    def _call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        result = self._model(*with_tensors(self._arguments, inputs))
        self._synchronize()
        return _plain(result)

    def _synchronize(self) -> None:
        """The whole device, so that work on a side stream counts."""
        if self._device.type != "cpu":
            synchronize(self._device)

    @functools.cached_property
    def _timing_inputs(self) -> tuple[list[Tensor], list[Tensor]]:
        given = [tensor.to(self._device) for tensor in read_tensors(self._folder / "timed")]
        return [tensor.clone() for tensor in given], given

    def _place(self, tensor: Tensor) -> Tensor:
        """Amid NaN, and on the CPU between two pages that can't be read."""
        if not tensor.numel():
            return tensor.to(self._device, copy=True)
        if self._device.type != "cpu":
            size = tensor.nbytes + 2 * _MARGIN_BYTES
            whole = torch.full([size], 255, dtype=torch.uint8, device=self._device)
            return whole[_MARGIN_BYTES:-_MARGIN_BYTES].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        page, padded = mmap.PAGESIZE, -(-tensor.nbytes // 64) * 64
        memory = mmap.mmap(-1, -(-padded // page) * page + 2 * page, flags=mmap.MAP_PRIVATE)
        whole = torch.frombuffer(memory, dtype=torch.uint8).fill_(255)
        for start in (0, len(memory) - page):
            _LIBC.mprotect(ctypes.c_void_p(whole.data_ptr() + start), ctypes.c_size_t(page), 0)
        offset = len(memory) - page - padded
        placed = torch.frombuffer(memory, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        return placed.view(tensor.shape).copy_(tensor)


def _plain(result: object) -> list[Tensor]:
    if not (tensors := tensors_in(result)):
        raise InputError(f"it returns {type(result).__name__}, and no tensor")
    for kind in map(type, tensors):
        if kind not in (Tensor, nn.Parameter):
            raise InputError(f"it returns a {kind.__name__}, which could compute later, and no plain tensor")
    return tensors


def _load_weights(model: nn.Module, folder: Path) -> list[str]:
    """Match by name, or else by first values, or else by shape. Gives the names that found no match."""
    weights, first = load_file(folder / "weights"), load_file(folder / "first_weights")
    free, matched = named_tensors(model), {}
    unmatched = sorted(weights, key=lambda key: int(key.split()[0]))

    def began_alike(key: str, name: str) -> bool:
        return torch.equal(free[name].flatten(), first[key].flatten())

    tests: list[Callable[[str, str], bool]] = [
        lambda key, name: key.split(" ", 1)[1] == name,
        lambda key, name: key.rpartition(".")[2].split()[-1] in name and began_alike(key, name),
        began_alike,
        lambda key, name: isinstance(free[name], nn.Parameter) and free[name].shape == first[key].shape,
    ]
    for test in tests:
        for key in list(unmatched):
            kind = first[key].numel(), first[key].dtype
            alike = (name for name, tensor in free.items() if (tensor.numel(), tensor.dtype) == kind)
            if (name := next((name for name in alike if test(key, name)), None)) is not None:
                tensor = free.pop(name)
                tensor.data.copy_(weights[key].view(tensor.shape))
                matched[name] = tensor.data
                unmatched.remove(key)
    # This lets a solution's hooks pack the new weights.
    with contextlib.suppress(RuntimeError):
        model.load_state_dict(matched, strict=False)
    return [key.split(" ", 1)[1] for key in unmatched]


def write_weights(path: Path, weights: Mapping[str, Tensor]) -> None:
    """Numbered, since the format keeps no order."""
    save_file({f"{number} {name}": weights[name].contiguous() for number, name in enumerate(weights)}, path)
