"""A model that Intarsia exported, for Python with only numpy.

    from model import Model
    outputs = Model()(**arrays)
    answer = Model().generate("Why is the sky blue?")  # If it is a language model.

`python model.py` describes it and runs its self-test.
"""

import contextlib
import ctypes
import enum
import functools
import importlib.util
import itertools
import json
import math
import numbers
import os
import struct
import sys
import threading
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# These mirror the library's header.
_MAX_RANK, _MESSAGE_BYTES = 8, 256
_TYPES = ("", "float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64")
_TENSOR = struct.Struct(f"PNii{_MAX_RANK}q")
_Pointer, _Size, _Int, _Text = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_char_p
_MESSAGE = ("message", ctypes.c_char * _MESSAGE_BYTES)
_SHAPES_KEPT = 4096
_AT_MOST_NEW_TOKENS, _AT_MODELS_LIMIT = 2, 3


class Status(enum.IntEnum):
    OK, BAD_ARGUMENT, BAD_SHAPE, BAD_INDEX, ZERO_DIVISOR = range(5)
    BAD_WEIGHTS, NO_MEMORY, BAD_PROCESSOR, WRONG_ANSWER, BAD_VALUE = range(5, 10)


class ModelError(ValueError):
    def __init__(self, message: str, code: int = Status.BAD_ARGUMENT) -> None:
        super().__init__(message)
        self.code = Status(code)


class _Description(ctypes.Structure):
    _fields_ = (
        *(("counts", _Int * 2), ("tables", _Pointer * 2)),
        *(("weights_bytes", ctypes.c_uint64), ("id", _Text)),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        *(("weights_path", _Text), ("weights", _Pointer), ("weights_bytes", _Size), ("threads", _Int)),
        *(("parallel_for", _Pointer), ("context", _Pointer)),
        *(("instruction_set", _Text), ("skips_checksum", _Int)),
    )


class _Model(ctypes.Structure):
    _fields_ = (("instruction_set", _Text), ("threads", _Int), _MESSAGE, ("internal", _Pointer * 24))


class _Call(ctypes.Structure):
    _fields_ = (
        *(("inputs", _Text), ("outputs", _Pointer), ("input_count", _Int), ("output_count", _Int)),
        *(("method", _Int), ("ignores_padding", _Int), ("memory", _Pointer), ("memory_bytes", _Size)),
        _MESSAGE,
    )


class _Check(ctypes.Structure):
    _fields_ = (
        *(("checks", _Pointer), ("checks_bytes", _Size), ("memory", _Pointer), ("memory_bytes", _Size)),
        *(("memory_needed", _Size), ("error", ctypes.c_double), ("limit", ctypes.c_double), _MESSAGE),
    )


class _Sampling(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_double) for name in ("temperature", "top_p", "min_p", "repetition_penalty")),
        *(("seed", ctypes.c_uint64), ("top_k", _Int)),
    )


class _Session(ctypes.Structure):
    _fields_ = (("memory", _Pointer), ("memory_bytes", _Size), ("internal", ctypes.c_int64 * 16))


class _Request(ctypes.Structure):
    _fields_ = (
        *(("sampling", _Sampling), ("prompt", _Pointer), ("stops", _Pointer), ("source", _Text)),
        *((name, _Pointer) for name in ("new_tokens", "on_token", "context")),
        *((name, _Int) for name in ("prompt_count", "stop_count", "most_new_tokens", "new_count")),
        *(("reused_count", _Int), ("ending", _Int), _MESSAGE),
    )


class Port(NamedTuple):
    """An input that has a `fill` may be left out, and then holds that number in the first input's shape."""

    name: str
    dtype: str
    text: str
    fill: int | None = None
    is_state: bool = False


class _Method:
    def __init__(self, number: int, data: Mapping[str, Any]) -> None:
        self.number, self.name = number, data["name"]
        self.inputs, self.outputs = ([Port(**port) for port in data[end]] for end in ("inputs", "outputs"))
        self.names = {port.name for port in self.inputs}
        self.state: dict[str, Any] = {port.name: None for port in self.inputs if port.is_state}
        self.turns = threading.Lock() if self.state else contextlib.nullcontext()
        self.output_shapes: dict[object, list[tuple[int, ...]]] = {}


class _Library:
    """An open model. Each call holds it, so it closes only after the last of them."""

    def __init__(self, folder: Path, about: Mapping[str, Any], options: _Options) -> None:
        library = _load(folder / about["library"], about)
        names = ("open", "prepare", "run", "check", "close")
        open_model, self.prepare, self.run, self.check, close = (
            library[f"{about['name']}_{n}"] for n in names
        )
        if "generation" in about:
            self.generate, self.close_session = (
                library[f"{about['name']}_{n}"] for n in ("generate", "close_session")
            )
        self.model = _Model()
        self.handle = ctypes.byref(self.model)
        _raise_if(open_model(self.handle, ctypes.byref(options)), self.model)
        weakref.finalize(self, close, self.handle).atexit = False


class _Cache:
    """A session of the library's."""

    def __init__(self, library: _Library) -> None:
        self.handle = ctypes.byref(_Session())
        weakref.finalize(self, library.close_session, self.handle).atexit = False


class Model:
    """Threads may share one, and a forked child may use its parent's.

    `threads` is by default one for each usable core. `folder` holds the export, by default this file's.
    """

    def __init__(
        self,
        threads: int | None = None,
        folder: str | os.PathLike[str] | None = None,
        instruction_set: str | None = None,
        checksum: bool = True,
    ) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise ModelError(f"threads must be a whole number above 0, or None, not {threads!r}.")
        self.folder = Path(folder or Path(__file__).parent).resolve()
        self._arguments = threads, self.folder, instruction_set, checksum
        try:
            about = json.loads((self.folder / "model.json").read_bytes())
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.folder} is not an exported model: {error}") from None
        options = _Options(
            weights_path=os.fsencode(self.folder / about["weights"]),
            threads=min(threads or 0, 2**16),
            instruction_set=instruction_set.encode() if instruction_set else None,
            skips_checksum=not checksum,
        )
        library = _Library(self.folder, about, options)
        self._library: _Library | None = library
        self._methods = {data["name"]: _Method(n, data) for n, data in enumerate(about["methods"])}
        self.threads: int = library.model.threads
        self.instruction_set: str = library.model.instruction_set.decode()
        self.methods = list(self._methods)
        forward = self._methods["forward"]
        self.inputs = [port.name for port in forward.inputs if not port.is_state]
        self.outputs = [port.name for port in forward.outputs]
        self.packs: bool = about["methods"][forward.number].get("packs", False)
        self.generation: dict[str, Any] | None = about.get("generation")
        self._idle_caches: list[_Cache] = []

    def __call__(self, /, *args: Any, **arrays: Any) -> dict[str, Any]:
        """The outputs of `forward` by name, from its inputs in order or by name."""
        if args:
            given = dict(zip(self.inputs, args, strict=False))
            if len(args) > len(given) or not given.keys().isdisjoint(arrays):
                raise ModelError(f"The model takes each of these once: {', '.join(self.inputs)}.")
            arrays.update(given)
        return self.run(arrays)

    def run(
        self, arrays: Mapping[str, Any], method: str = "forward", ignores_padding: bool = False
    ) -> dict[str, Any]:
        """With `ignores_padding`, outputs at masked positions may be anything, which is faster.

        State that is left out is what the last call left.
        """
        if (chosen := self._methods.get(method)) is None:
            raise ModelError(f"The model has no method {method!r}. It has: {', '.join(self._methods)}.")
        if not chosen.names.issuperset(arrays):
            unknown = next(name for name in arrays if name not in chosen.names)
            known = ", ".join(port.name for port in chosen.inputs)
            raise ModelError(f"The model has no input {unknown!r}. It takes: {known}.")
        with chosen.turns:
            outputs = self._run(chosen, _inputs(chosen, arrays), ignores_padding)
            for name in chosen.state:
                chosen.state[name] = outputs[f"new_{name}"].copy()
        return outputs

    def encode(
        self,
        texts: Any,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        *,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
    ) -> Any:
        """What sentence-transformers' `encode` gives, or a reranker's `predict`. It needs tokenizers."""
        with _as_model_errors():
            options = prompt_name, prompt, batch_size, normalize_embeddings, truncate_dim
            return self._text.encode(self, texts, *options)

    def tokenize(self, texts: Any) -> dict[str, Any]:
        """The model's inputs for a text, or for a list of texts or of pairs. It needs tokenizers."""
        with _as_model_errors():
            return self._text.tokenize(self, texts)

    def generate(self, prompt: Any, max_new_tokens: int | None = 256, **options: Any) -> Any:
        """The answer: a list of the new ids for ids, and a text for a text or for messages. See `stream`."""
        pieces = self.stream(prompt, max_new_tokens, **options)
        return "".join(pieces) if _is_text(prompt) else list(pieces)

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = 256,
        *,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
        raw: bool = False,
        decoder_prompt: Sequence[int] | None = None,
    ) -> Iterator[Any]:
        """Each new id as it comes, a stop token too, or each piece of text.

        Settings default to the model's. What the prompt shares with the last text is not read again.
        A text goes through any chat template, unless it is `raw`. With an encoder, the prompt is its source.
        """
        if (about := self.generation) is None:
            raise ModelError("This export doesn't generate. If its model does, the export's notes said why.")
        if max_new_tokens is not None and not (_is_whole(max_new_tokens) and max_new_tokens > 0):
            raise ModelError(
                f"max_new_tokens must be a whole number above 0, or None, not {max_new_tokens!r}."
            )
        if decoder_prompt is not None and not about["source"]:
            raise ModelError("This model has no encoder, so it takes no decoder_prompt.")
        given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        sampling = _sampling(about, do_sample, seed, given | {"repetition_penalty": repetition_penalty})
        stops = _as_ids("stop_tokens", about["stops"] if stop_tokens is None else stop_tokens)
        request = _Request(sampling, stop_count=len(stops), most_new_tokens=1)
        if is_text := _is_text(prompt):
            with _as_model_errors():
                prompt = self._chat.ids_of(prompt, raw)
        source = None
        if about["source"]:
            port, start = (
                Port(**about["source"]),
                about["start"] if decoder_prompt is None else decoder_prompt,
            )
            source, prompt = _as_array(port, prompt), start
            source = source[None] if source.ndim == port.text.count(",") else source
        tokens = self._tokens(request, _as_ids("The prompt", prompt), stops, source, max_new_tokens)
        if not is_text:
            return tokens
        return iter(self._chat.pieces_of(token for token in tokens if token not in stops))

    def self_test(self) -> float:
        """Compare with PyTorch's stored answers, and return the error. Raises if it is over the limit."""
        try:
            checks = np.fromfile(self.folder / "checks.npz", np.uint8)
        except OSError as error:
            raise ModelError(f"Can't read the stored answers: {error}") from None
        library, check = self._opened(), _Check(checks.ctypes.data, checks.nbytes)
        _raise_if(library.check(library.handle, ctypes.byref(check)), check)
        return float(check.error)

    def close(self) -> None:
        """Let go of the weights and the memory now, or when the calls that are running end."""
        self._library = None
        self._idle_caches.clear()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        return type(self), self._arguments

    def __repr__(self) -> str:
        def listed(ports: Sequence[Port]) -> str:
            return ", ".join(f"{port.name}: {port.text}" for port in ports)

        return "\n".join(
            f"{m.name}({listed(m.inputs)}) -> {listed(m.outputs)}" for m in self._methods.values()
        )

    @functools.cached_property
    def _text(self) -> Any:
        if not (self.folder / "text.json").exists():
            raise ModelError(
                f"This model was exported with no tokenizer. Give it arrays: {', '.join(self.inputs)}."
            )
        return self._module("model_text").Text(self.folder)

    @functools.cached_property
    def _chat(self) -> Any:
        settings = self._text.settings
        return self._module("model_chat").Chat(self.folder, settings)

    def _module(self, name: str) -> Any:
        # By its path, since this folder may not be where Python looks, or may be one of several.
        beside = Path(__file__).with_name(f"{name}.py")
        spec = importlib.util.spec_from_file_location(
            name, beside if beside.exists() else self.folder / beside.name
        )
        assert spec and spec.loader
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def _tokens(
        self, request: _Request, text: Any, stops: Any, source: Any, most: int | None
    ) -> Iterator[int]:
        """One call for each token, so that Python may stop between them. The cache has all but the last."""
        library, new = self._opened(), ctypes.c_int32()
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            cache = _Cache(library)
        request.stops, request.new_tokens = stops.ctypes.data, ctypes.addressof(new)
        if source is not None:
            request.source = _tensor(Port("source", source.dtype.name, ""), source)
        try:
            for count in itertools.count(1):
                request.prompt, request.prompt_count = text.ctypes.data, len(text)
                _raise_if(library.generate(library.handle, cache.handle, ctypes.byref(request)), request)
                yield new.value
                if request.ending == _AT_MODELS_LIMIT and count != most:
                    warnings.warn(
                        f"The answer stops at the model's limit of {len(text)} tokens.", stacklevel=2
                    )
                if request.ending != _AT_MOST_NEW_TOKENS or count == most:
                    return
                request.source, text = None, np.append(text, np.int32(new.value))
        finally:
            if self._library is library:
                self._idle_caches.append(cache)

    def _opened(self) -> _Library:
        if (library := self._library) is None:
            raise ModelError("The model is closed.")
        return library

    def _run(self, method: _Method, inputs: Sequence[Any], ignores_padding: bool) -> dict[str, Any]:
        library, count = self._opened(), len(method.outputs)
        tensors = ctypes.create_string_buffer(count * _TENSOR.size)
        given = b"".join(map(_tensor, method.inputs, inputs))
        call = _Call(
            given, ctypes.addressof(tensors), len(inputs), count, method.number, bool(ignores_padding)
        )
        key = tuple(getattr(array, "shape", None) for array in inputs)
        if (shapes := method.output_shapes.get(key)) is None:
            _raise_if(library.prepare(library.handle, ctypes.byref(call), None), call)
            if len(method.output_shapes) >= _SHAPES_KEPT:
                method.output_shapes.clear()
            fields = _TENSOR.iter_unpack(tensors)
            shapes = method.output_shapes[key] = [tuple(shape[:rank]) for _, _, _, rank, *shape in fields]
        outputs = {
            port.name: np.empty(shape, port.dtype) for port, shape in zip(method.outputs, shapes, strict=True)
        }
        tensors.raw = b"".join(map(_tensor, method.outputs, outputs.values()))
        _raise_if(library.run(library.handle, ctypes.byref(call)), call)
        return outputs


def _load(path: Path, about: Mapping[str, Any]) -> ctypes.CDLL:
    # The system gives back what it once loaded under a path, so a newer library needs another spelling.
    for detours in range(256):
        try:
            library = ctypes.CDLL(f"{path.parent}{os.sep}{f'.{os.sep}' * detours}{path.name}")
            describe = library[f"{about['name']}_describe"]
        except (OSError, AttributeError) as error:
            raise ModelError(f"Can't load the library, which is for {about['target']}: {error}") from None
        describe.restype = ctypes.POINTER(_Description)
        if describe().contents.id.decode() == about["id"]:
            return library
    raise ModelError(f"{path} and model.json come from different exports. Copy the folder again.")


@contextlib.contextmanager
def _as_model_errors() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (OSError, ValueError) as error:
        raise ModelError(str(error)) from None


def _raise_if(status: int, struct: Any) -> None:
    if status:
        raise ModelError(f"{struct.message.decode(errors='replace')}.", status)


def _inputs(method: _Method, arrays: Mapping[str, Any]) -> list[Any]:
    """With None for state that is still as it was exported."""
    inputs: list[Any] = []
    for port in method.inputs:
        if (value := arrays.get(port.name)) is not None:
            inputs.append(_as_array(port, value))
        elif port.is_state:
            inputs.append(method.state[port.name])
        elif port.fill is not None and inputs:
            inputs.append(np.full(inputs[0].shape, port.fill, port.dtype))
        else:
            raise ModelError(f"The model needs the input {port.name}: {port.text}.")
    return inputs


def _as_array(port: Port, value: Any) -> Any:
    """Any numbers serve as floats. Integers and bools take only integers, and must keep their values."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ModelError(f"{port.name} must be an array, {port.text}: {error}") from None
    if array.dtype != port.dtype:
        kinds = {"f": "biuf", "c": "biufc"}.get(np.dtype(port.dtype).kind, "biu")
        if array.size and array.dtype.kind not in kinds:
            raise ModelError(f"{port.name} holds {array.dtype}, but must be {port.text}.")
        array, given = array.astype(port.dtype), array
        if "f" not in kinds and not np.array_equal(array, given):
            raise ModelError(
                f"{port.name} holds values from {given.min()} to {given.max()}, but is {port.text}."
            )
    if array.ndim > _MAX_RANK:
        raise ModelError(f"{port.name} has rank {array.ndim}, but must be {port.text}.", Status.BAD_SHAPE)
    return array if array.flags.c_contiguous and array.flags.aligned else array.copy()


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_text(prompt: Any) -> bool:
    """Or messages."""
    is_list = isinstance(prompt, list | tuple)
    return isinstance(prompt, str) or (is_list and any(isinstance(item, Mapping) for item in prompt))


def _as_ids(name: str, value: Any) -> Any:
    ids = _as_array(Port(name, "int32", "one sequence of token ids"), value)
    if ids.ndim > 2 or (ids.ndim == 2 and len(ids) != 1):
        raise ModelError(
            f"{name} has the shape {list(ids.shape)}, but must be one sequence of token ids.",
            Status.BAD_SHAPE,
        )
    return ids.flatten()


def _sampling(
    about: Mapping[str, Any], do_sample: bool | None, seed: Any, given: Mapping[str, Any]
) -> _Sampling:
    """Giving a temperature or a filter turns sampling on. The library checks the ranges."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in (given | {"seed": seed or 0}).items():
        if not (_is_whole(value) if name in ("top_k", "seed") else isinstance(value, numbers.Real)):
            raise ModelError(
                f"{name} must be a {'whole ' * (name in ('top_k', 'seed'))}number, not {value!r}."
            )
    settings = about["sampling"] | given
    if do_sample is None:
        do_sample = about["samples"] or bool(given.keys() - {"repetition_penalty"})
    # For the library, a zero turns a setting off.
    return _Sampling(
        temperature=settings["temperature"] if do_sample else 0,
        top_p=settings["top_p"] or sys.float_info.min,
        min_p=settings["min_p"],
        repetition_penalty=settings["repetition_penalty"] or math.nan,
        seed=int.from_bytes(os.urandom(8), "little") if seed is None else int(seed) % 2**63,
        top_k=max(min(settings["top_k"], about["vocabulary"]), -1),
    )


def _tensor(port: Port, array: Any) -> bytes:
    if array is None:
        return bytes(_TENSOR.size)
    shape = array.shape + (0,) * (_MAX_RANK - array.ndim)
    return _TENSOR.pack(array.ctypes.data, array.nbytes, _TYPES.index(port.dtype), array.ndim, *shape)


if __name__ == "__main__":
    try:
        model = Model()
        print(model)
        print(f"The self-test passed on {model.instruction_set}, with an error of {model.self_test():.1e}.")
    except ModelError as failure:
        sys.exit(str(failure))
