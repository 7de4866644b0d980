"""The thread pool, and the hosts that a program can run on."""

import ctypes
import math
import subprocess

import pytest
import torch
from helpers import graph_of, mlp, python

from intarsia.native import toolchain, zig
from intarsia.native.host import address, host
from intarsia.native.program import Program
from intarsia.native.targets import TARGETS, runnable_targets

several_cores = pytest.mark.skipif(host().pytorch_threads(2) < 2, reason="needs two cores")

# `check` runs loops of several sizes, and ends the process if a task is missed, repeated, or early.
CHECKS = """
#include <assert.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct { i64 count; atomic_llong finished; i64 runs[8]; } Tally;

static void tally(void *data, i64 round, i64 index) {
    Tally *t = data;
    assert(t->finished / t->count == round && t->runs[index]++ == round);
    t->finished++;
}

static void *check(void *unused) {
    for (i64 loop = 0; loop < 3000; loop++) {
        Tally t = {1 + loop % 8};
        pool_parallel_for(tally, &t, loop % 5, t.count);
        assert(t.finished == loop % 5 * t.count);
    }
    return 0;
}

// Ends only if two threads are in it at once.
static void meet(void *arrived, i64 round, i64 index) {
    for (++*(atomic_int *)arrived; *(atomic_int *)arrived < 2;) sched_yield();
}
static void needs_a_helper(void) { atomic_int arrived = 0; pool_parallel_for(meet, &arrived, 1, 2); }

static atomic_int is_frozen;
static void freeze(int signal) { for (is_frozen = 1; is_frozen;) usleep(100); }
"""
SCENARIOS = {
    "several callers at once": """
        pthread_t callers[3];
        for (int i = 0; i < 3; i++) pthread_create(callers + i, 0, check, 0);
        for (int i = 0; i < 3; i++) pthread_join(callers[i], 0);""",
    "a helper that loses its core holds nobody up": """
        signal(SIGUSR1, freeze);
        for (int i = 0; i < 5; i++) {
            needs_a_helper();
            pthread_kill(crews->seats[1].thread, SIGUSR1);
            while (!is_frozen) sched_yield();
            check(0);
            is_frozen = 0;
        }""",
    "an idle helper sleeps and wakes": """
        needs_a_helper();
        while (!crews->is_asleep[1]) usleep(100);
        needs_a_helper();""",
    "a forked child has helpers": """
        int status;
        needs_a_helper();
        if (!fork()) alarm(60), needs_a_helper(), check(0), _exit(0);
        wait(&status), assert(status == 0), needs_a_helper();""",
    "affinity is heeded": """
        cpu_set_t all, one, helpers;
        sched_getaffinity(0, sizeof all, &all); CPU_ZERO(&one); CPU_SET(sched_getcpu(), &one);
        sched_setaffinity(0, sizeof one, &one), check(0);
        assert(usable_threads(8) == 1 && !crews);
        sched_setaffinity(0, sizeof all, &all), needs_a_helper();
        pthread_setaffinity_np(crews->seats[1].thread, sizeof one, &one), crews->affinity = one;
        needs_a_helper(), pthread_getaffinity_np(crews->seats[1].thread, sizeof helpers, &helpers);
        assert(CPU_EQUAL(&helpers, &all));""",
    "the quota is heeded": """
        quota = 1, check(0);
        assert(usable_threads(8) == 1 && !crews);""",
}


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    cases = "".join(
        f'if (!strcmp(names[1], "{name}")) {{ {code} return 0; }}\n' for name, code in SCENARIOS.items()
    )
    main = f"int main(int count, char **names) {{ alarm(120); {cases} return 1; }}"
    source = TARGETS["portable"].defines + toolchain.c_source("pool.c") + CHECKS + main
    path = tmp_path_factory.mktemp("pool") / "scenarios"
    triple = zig.this_machine()
    toolchain.link([toolchain.compile_object(source, triple)], triple, path, "-lpthread")
    return path


@several_cores
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_pool(scenarios, name):
    done = subprocess.run([scenarios, name], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "250000 100000", "a/cpu.max": "max 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "100000 50000"}, 2),
        ("0::/on/the/host", {"cpu.max": "50000 100000"}, 1),
        (
            "2:cpu,cpuacct:/a\n0::/",
            {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("2:cpuset:/a", {"cpu/a/cpu.cfs_quota_us": "400000", "cpu/a/cpu.cfs_period_us": "100000"}, None),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("nonsense", {}, None),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    unlimited = host().quota_in_cores(bytes(tmp_path / "missing"), bytes(tmp_path))
    assert host().quota_in_cores(bytes(tmp_path / "membership"), bytes(tmp_path)) == (cores or unlimited)


TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


@several_cores
def test_every_host_gives_the_same_bits(monkeypatch):
    counts = []

    @ctypes.CFUNCTYPE(None, TASK, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    def backwards_on_one_thread(task, data, rounds, count):
        counts.append(count)
        for round in range(rounds):
            for index in reversed(range(count)):
                task(data, round, index)

    model, x = mlp(256, 512), torch.randn(100, 256)
    program = Program(graph_of(model, x), {}, runnable_targets()[0])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    torch.testing.assert_close(expected := program([x], {})[0], model(x))
    hosts = [address(host(), name) for name in ("pool_parallel_for", "openmp_parallel_for")]
    for program._parallel_for in (*hosts, backwards_on_one_thread):
        assert torch.equal(program([x], {})[0], expected)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert torch.equal(program([x], {})[0], expected)
    assert counts == [2]


@pytest.mark.parametrize("precision", ["fp32", "int16", "int8"])
@pytest.mark.parametrize("rows", [16, 128])
def test_products_divide_among_many_threads_and_give_the_same_bits(precision, rows):
    graph = graph_of(mlp(384, 1536), x := torch.randn(rows, 384))
    program = Program(graph, {node.name: precision for node in graph.nodes}, runnable_targets()[0])
    kernels = [step.kernel.name for step, _ in program.time_steps([x], {})]
    for threads in (3, 16, 64):
        tasks, outputs = program.count_tasks([x], {}, threads)
        assert torch.equal(outputs[0], program([x], {})[0])
        products = [count for kernel, count in zip(kernels, tasks, strict=True) if kernel == "linear"]
        evenness = [count / threads / math.ceil(count / threads) for count in products]
        assert products and (min(evenness) >= 2 / 3 or rows < 2 * threads)


# Waits for a task to run on a thread of this kind. The pool names its threads.
WHOSE_THREADS = """
import ctypes, pathlib, signal, sys, threading, torch
from intarsia.native.host import host

signal.alarm(120)
torch.set_num_threads(2)
helpers, both = [], threading.Barrier(2)

@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
def task(data, round, index):
    both.wait()
    if threading.current_thread() is not threading.main_thread():
        name = pathlib.Path("/proc/thread-self/comm").read_text().strip()
        helpers.append("pool" if name == "intarsia" else "pytorch")

while helpers[-3:] != [sys.argv[1]] * 3:
    torch.ones(2**20).sum()
    host().pytorch_parallel_for(task, None, ctypes.c_int64(1), ctypes.c_int64(host().pytorch_threads(2)))
"""


@several_cores
@pytest.mark.parametrize(
    ("setting", "threads"),
    [
        ({"OMP_WAIT_POLICY": "passive"}, "pool"),
        ({"OMP_WAIT_POLICY": "active"}, "pytorch"),
        ({"OMP_WAIT_POLICY": "passive", "OMP_PROC_BIND": "true"}, "pytorch"),
    ],
)
def test_pytorchs_threads_are_borrowed_while_they_spin_or_are_bound(setting, threads):
    done = python("-c", WHOSE_THREADS, threads, **setting)
    assert done.returncode == 0, done.stderr


UNLOADING = """
import _ctypes, ctypes, sys
library = ctypes.CDLL(sys.argv[1])
library.run()
_ctypes.dlclose(library._handle)
print(sys.argv[1] in open("/proc/self/maps").read())
"""


@several_cores
def test_a_library_with_helpers_stays_loaded_and_one_without_does_not():
    def is_loaded_after(count):
        source = f"""static void idle(void *data, i64 round, i64 index) {{}}
        void run(void) {{ pool_parallel_for(idle, 0, 1, {count}); }}"""
        path = toolchain.compile_library(toolchain.c_source("pool.c") + source, TARGETS["portable"])
        return python("-S", "-c", UNLOADING, path.resolve()).stdout.strip()

    assert (is_loaded_after(1), is_loaded_after(2)) == ("False", "True")
