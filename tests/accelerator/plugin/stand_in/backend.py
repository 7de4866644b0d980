"""Building the stand-in's library, and registering it with PyTorch."""

import ctypes
import fcntl
import hashlib
import subprocess
import types
from pathlib import Path

import torch

from stand_in import NAME, graphs, limit_memory

HERE = Path(__file__).resolve().parent
BUILT = HERE.parents[3] / "build" / "stand-in"
_AUTOCAST = {
    None: "mm bmm addmm baddbmm matmul linear conv1d conv2d conv3d einsum scaled_dot_product_attention",
    torch.float32: "layer_norm group_norm softmax.int log_softmax.int cross_entropy_loss rsqrt exp log",
}


def register():
    library = ctypes.CDLL(str(_build()))
    library.counts.restype = ctypes.POINTER(ctypes.c_int64)
    library.random_state.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
    library.is_dead.restype = ctypes.c_bool
    library.install()
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module(library.random_state().contents))
    library.kernels = torch.library.Library("aten", "IMPL")
    for dtype, names in _AUTOCAST.items():
        for name in names.split():
            library.kernels.impl(name, _casting(name, dtype), "AutocastPrivateUse1")
    library.kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    library.kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    library.kernels.impl("mm.dtype", _mm_into, "PrivateUse1")
    library.kernels.impl("histc", _histogram, "PrivateUse1")
    # Until its first use, PyTorch skips a device's synchronisations.
    torch.accelerator.current_stream()
    return library


def _build():
    sources = b"".join(path.read_bytes() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")]))
    built = BUILT / f"{hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]}.so"
    if built.exists():
        return built
    BUILT.mkdir(parents=True, exist_ok=True)
    with (BUILT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            root, partial = Path(torch.__file__).parent, built.with_suffix(".partial")
            compiler = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{root}/include"]
            libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, HERE / "kernels.cpp", *libraries, "-o", partial], check=True)
            partial.rename(built)
    return built


def _casting(name, dtype):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def cast(value):
        if isinstance(value, list):
            return [cast(element) for element in value]
        if torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(dtype or torch.get_autocast_dtype(NAME))
        return value

    def kernel(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)):
            return operator(*map(cast, args), **kwargs)

    return kernel


def _mm_into(left, right, out_dtype):
    if left.dtype != right.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError("out_dtype must be the inputs' dtype, or fp32 for half inputs")
    return left.to(out_dtype) @ right.to(out_dtype)


def _histogram(values, bins=100, min=0, max=0):
    """CUDA's takes integers too."""
    counts = values.new_empty(0, dtype=torch.float64)
    return torch.histc(values.double(), bins, min, max, out=counts).to(values.dtype)


def _lstm_cell(of_input, of_hidden, cell, input_bias=None, hidden_bias=None):
    """PyTorch asks every accelerator for the fused cells, and has none for the CPU."""
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    admit, keep, fresh, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * fresh.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(of_input, of_hidden, hidden, input_bias=None, hidden_bias=None):
    now, past = _biased(of_input, input_bias).chunk(3, 1), _biased(of_hidden, hidden_bias).chunk(3, 1)
    fresh = (now[2] + (now[0] + past[0]).sigmoid() * past[2]).tanh()
    return torch.lerp(fresh, hidden, (now[1] + past[1]).sigmoid()), fresh


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _device_module(random_state):
    """What `torch.cuda` is to CUDA."""
    accelerator = torch.accelerator

    def manual_seed(seed):
        random_state[:] = [seed, 0]

    def set_rng_state(state, device=None):
        torch.Generator(NAME).set_state(state)  # Refuses what is no state of this device.
        ctypes.memmove(random_state, state.numpy().tobytes(), ctypes.sizeof(random_state))

    def set_per_process_memory_fraction(fraction, device=None):
        limit_memory(int(fraction * accelerator.get_memory_info()[1]) - accelerator.memory_allocated())

    def get_device_properties(device=None):
        return types.SimpleNamespace(name="Stand-in", total_memory=accelerator.get_memory_info()[1])

    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _lazy_init=lambda: None,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: accelerator.device_index(0),
        set_device=accelerator.set_device_index,
        get_device_properties=get_device_properties,
        set_per_process_memory_fraction=set_per_process_memory_fraction,
        get_device_name=lambda device=None: "Stand-in",
        is_bf16_supported=lambda including_emulation=True: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=manual_seed,
        manual_seed_all=manual_seed,
        get_rng_state=lambda device=None: torch.tensor(
            list(bytes(random_state)), dtype=torch.uint8, device="cpu"
        ),
        set_rng_state=set_rng_state,
        STANDINGraph=graphs.Graph,
        is_current_stream_capturing=graphs.is_capturing,
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream,
        set_stream=accelerator.set_stream,
        current_stream=accelerator.current_stream,
        default_stream=lambda device=None: torch.Stream(0, 0, accelerator.current_stream().device_type),
        synchronize=accelerator.synchronize,
        empty_cache=accelerator.empty_cache,
    )
    return module
