"""This machine's peak arithmetic and memory bandwidth, on all cores."""

import ctypes
from functools import partial

import torch

from intarsia.native import toolchain
from intarsia.native.host import address, host
from intarsia.native.host_target import host_target
from intarsia.native.memory import allocate
from intarsia.timing import race

_ROUNDS, _CHAINS, _STREAMED_BYTES = 2_000_000, 12, 2**30
_SOURCE = f"""
typedef struct {{ const float *memory; i64 share, kind; float result; }} Job;

INLINE float spin(const int kind) {{
    floats sums[{_CHAINS}] = {{0}}, a = splat(1);
    ints counts[{_CHAINS}] = {{0}};
    for (i64 round = 0; round < {_ROUNDS}; round++)
        UNROLLED for (int i = 0; i < {_CHAINS}; i++) {{
            if (kind == 1) sums[i] = sums[i] * a + a;
            if (kind == 2) counts[i] = add_pair_products(counts[i], (ints)a, (ints)a);
            if (kind == 4) counts[i] = add_byte_products(counts[i], (ints)a, (ints)a);
            __asm__ volatile("" : "+v"(a));
        }}
    UNROLLED for (int i = 0; i < {_CHAINS}; i++) a += sums[i] + (floats)counts[i];
    return a[0];
}}

// A thread reads its share as several streams at once, which keeps more requests in flight.
static float stream(const float *x, i64 count, i64 streams) {{
    floats sum = {{0}};
    for (i64 i = 0; i < count / streams; i += 16)
        for (i64 j = 0; j < streams; j++) sum += load(x + j * (count / streams) + i);
    return sum[0];
}}

static void job(void *data, i64 round, i64 thread) {{
    Job *j = data;
    if (j->memory) j->result = stream(j->memory + thread * j->share, j->share - 4096, j->kind);
    else j->result = j->kind == 1 ? spin(1) : j->kind == 2 ? spin(2) : spin(4);
}}

void run(ParallelFor *parallel_for, const float *memory, i64 size, i64 kind, i64 threads) {{
    parallel_for(job, &(Job){{memory, size / threads, kind}}, 1, threads);
}}
"""


def _seconds(kinds: tuple[int, ...], seconds: float, memory: torch.Tensor | None = None) -> dict[int, float]:
    """The median time of each kind of job, since that is how kernels are timed too."""
    run = toolchain.build(toolchain.c_source("vector.h", "abi.h") + _SOURCE, host_target()).run
    run.argtypes = (ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)
    span = (None, 0) if memory is None else (memory.data_ptr(), len(memory) // 4)
    parallel_for = address(host(), "pytorch_parallel_for")
    result = race(
        {str(k): partial(run, parallel_for, *span, k, torch.get_num_threads()) for k in kinds}, seconds
    )
    return {kind: result.latency_ms(str(kind)).median / 1e3 for kind in kinds}


def operations_per_second() -> dict[str, float]:
    """By precision, counting a multiply-add as two."""
    words = 2 * _ROUNDS * _CHAINS * host_target().lanes * torch.get_num_threads()
    times = _seconds((1, 2, 4), 2)
    return {name: words * values / times[values] for name, values in (("fp32", 1), ("int16", 2), ("int8", 4))}


def bytes_per_second(seconds: float = 2) -> float:
    """Reading far more than the caches hold, in the fastest of several ways."""
    return _STREAMED_BYTES / min(_seconds((1, 2, 4, 8), seconds, allocate(_STREAMED_BYTES).fill_(1)).values())
