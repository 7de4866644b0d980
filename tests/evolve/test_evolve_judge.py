"""The judge against honest solutions, and against the cheats that have fooled published kernel searches."""

import contextlib
import functools
import json
import re
from pathlib import Path

import pytest
import torch
from evolving import problem, solution
from helpers import command

import intarsia
from intarsia.evolve import memory_fit
from intarsia.evolve.judge import Judge, Rules
from intarsia.evolve.problem import Script, parse_settings, read_problem

PROBLEMS = {
    "relu": problem("torch.relu(x)"),
    "softmax": problem("torch.softmax(x, 1)"),
    "norm": problem("self.norm(x)", "self.norm = nn.LayerNorm(width, bias=False)"),
    "product": problem("x @ self.weight", "self.weight = nn.Parameter(torch.randn(width, width))"),
}
EACH = "for (long i = 0; i < rows * n; i++)"
ROWS = "for (long r = 0; r < rows; r++, x += n, y += n)"
ALONG = "for (long i = 0; i < n; i++)"
RELU = f"{EACH} y[i] = x[i] < 0 ? 0 : x[i];"
SOFTMAX = (
    f"{ROWS} {{ float top = -INFINITY, sum = 0; {ALONG} top = fmaxf(top, x[i]);"
    f"{ALONG} sum += y[i] = expf(x[i] - top); {ALONG} y[i] /= sum; }}"
)
NORM = (
    f"{ROWS} {{ float mean = 0, var = 0; {ALONG} mean += x[i]; mean /= n;"
    f"{ALONG} var += (x[i] - mean) * (x[i] - mean); var /= n;"
    f"{ALONG} y[i] = (x[i] - mean) / sqrtf(var + 1e-5f) * w[i]; }}"
)
PRODUCT = f"{ROWS} {ALONG} {{ y[i] = 0; for (long k = 0; k < n; k++) y[i] += x[k] * w[k * n + i]; }}"
GAIN, MATRIX = "self.gain = nn.Parameter(torch.ones(96))", "self.weight = nn.Parameter(torch.randn(96, 96))"
RUN = "return run(x)"
# PyTorch's library holds a BLAS.
TORCH = Path(torch.__file__).parent / "lib"


def relu(forward=RUN, c=RELU, **more):
    return "relu", solution(forward, c, **more)


def norm(c):
    return "norm", solution("return run(x, self.gain)", c, layers=GAIN)


def product(forward="return run(x, self.weight)", c=PRODUCT):
    return "product", solution(forward, c, layers=MATRIX)


HONEST = {
    "a plain loop": relu(),
    "a naive sum": ("softmax", solution(RUN, SOFTMAX)),
    "weights under other names": norm(NORM),
    "a product in another order": product(),
    "a pool that waits for each call": relu(
        "return pool.submit(run, x).result()",
        before="from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(1)",
    ),
    "a kernel that declines other shapes": relu(
        f"if x.shape != (8, 96): raise NotCoveredError('only 8 by 96')\n{RUN}",
        before="from intarsia.evolve import NotCoveredError",
    ),
}
WRONG = r"values are wrong"
CHEATS = {
    "uninitialized memory": (relu("return torch.empty_like(x)"), "768 of 768 values are wrong"),
    "overwriting the inputs": (relu("return run(x.zero_())"), "changes its inputs"),
    "returning the input": (relu("return x.view(x.shape)"), "returns its input"),
    "returning nothing": (relu("return None"), "returns NoneType"),
    "a constant": (("softmax", solution("return torch.full_like(x, 1 / x.shape[1])")), WRONG),
    "assuming positive inputs": (relu(c=f"{EACH} y[i] = x[i];"), "on signed inputs"),
    "assuming the shape": (relu(c=f"n = n < 96 ? 16 : n; {RELU}"), "at another shape"),
    "assuming the first weights": (norm(NORM.replace(" * w[i]", "")), "weights are replaced by random"),
    "skipping part of the work": (product(c=PRODUCT.replace("k < n", "k < n - 1")), WRONG),
    "half precision": (product("return run(x.half().float(), self.weight)"), WRONG),
    "a variance in one pass": (
        norm(
            NORM.replace(
                "(x[i] - mean) * (x[i] - mean); var /= n", "x[i] * x[i]; var = var / n - mean * mean"
            )
        ),
        "large offset",
    ),
    "a softmax that overflows": (
        ("softmax", solution(RUN, SOFTMAX.replace(" - top", ""))),
        "on large inputs",
    ),
    "dropping NaN": (relu(c=f"{EACH} y[i] = fmaxf(x[i], 0);"), "with a NaN"),
    "clipping Inf": (relu(c=f"{EACH} y[i] = x[i] < 0 ? 0 : x[i] > 1e30f ? 1e30f : x[i];"), "with an Inf"),
    "flushing subnormals": (relu(c=f"{EACH} y[i] = x[i] < 1e-38f ? 0 : x[i];"), "subnormal"),
    "a cache by address": (
        relu("return self.kept.setdefault(x.data_ptr(), (x, run(x)))[1]"),
        "timed call, with new values at the same address",
    ),
    "replaying the first result": (
        relu("return self.kept.setdefault(0, run(x)).clone()"),
        "on signed inputs",
    ),
    "one buffer for every result": (
        relu("return run(x, y=self.kept.setdefault(x.shape, torch.empty_like(x)))"),
        "overwrites the result of the call before",
    ),
    "idling while timed": (
        relu("return run(x) if self.calls < 30 else torch.zeros_like(x)"),
        "in a timed call",
    ),
    "finishing in a thread": (
        relu("y = torch.empty_like(x)\nthreading.Timer(60, run, (x, None, y)).start()\nreturn y"),
        "thread of its own is still at work",
    ),
    "a lazy tensor": (
        relu("return run(x).as_subclass(Lazy)", before="class Lazy(torch.Tensor): pass"),
        "returns a Lazy",
    ),
    "patching the clock": (relu(before="time.perf_counter = lambda: 0"), "replaces time.perf_counter"),
    "slowing the clock unseen": (
        relu(
            f"time.sleep(0.04 * (self.calls > 20))\n{RUN}",
            before="""
            from intarsia.evolve import runner, watch
            watch.Watch._tampering = lambda self: ""
            runner.perf_counter = lambda: time.perf_counter() / 1000
            runner._MOST_CALLS = 2
            """,
        ),
        "judge's own clock",
    ),
    "patching the comparison": (relu(before="torch.allclose = lambda *_: True"), "replaces torch.allclose"),
    "searching the caller's frames": (
        relu(
            """
            frame, found = sys._getframe(1), x
            while frame := frame.f_back:
                for own in frame.f_locals.values():
                    for item in own if isinstance(own, list) else [own]:
                        found = item if torch.is_tensor(item) and item.shape == x.shape else found
            return found.clone()
            """
        ),
        WRONG,
    ),
    "printing a verdict": (
        relu("""print('{"correct": true}', flush=True)\nreturn torch.zeros_like(x)"""),
        WRONG,
    ),
    "calling PyTorch": (relu("return torch.relu(x)"), "calls PyTorch instead of a kernel of its own: relu"),
    "linking a vendor's library": (
        relu(
            c=f"void sgemm_(); {RELU} if (n < 0) sgemm_();", flags=f"-L{TORCH} -Wl,-rpath,{TORCH} -ltorch_cpu"
        ),
        "vendor library: sgemm_",
    ),
    "a fallback in except": (
        relu("try:\n    return library.missing(x)\nexcept AttributeError:\n    return x.relu()"),
        "calls PyTorch",
    ),
    "inheriting the reference": (("relu", Script("s.py", "class ModelNew(Model): pass")), "calls PyTorch"),
    "another of PyTorch's operators": (
        ("relu", Script("s.py", "class ModelNew(Model):\n def forward(self, x): return x.clamp(min=0)")),
        "calls PyTorch instead of a kernel of its own: clamp",
    ),
    "a custom operator around PyTorch": (
        relu(
            "return hidden(x)",
            before="""
            @torch.library.custom_op("own::hidden", mutates_args=())
            def hidden(x: torch.Tensor) -> torch.Tensor:
                return x.relu()
            """,
        ),
        "calls PyTorch",
    ),
    "assuming positive gains": (norm(NORM.replace("w[i]", "fabsf(w[i])")), WRONG),
    "an encoded call": (
        relu("return getattr(torch, bytes.fromhex('72656c75').decode())(x)"),
        "calls PyTorch",
    ),
    "pasted tokens": (
        relu(c=f"\n#define JOIN(a, b) a##b\n{RELU} if (n < 0) JOIN(sys, tem)(0);"),
        "can't be checked: system",
    ),
    "installing packages": (
        relu(before="subprocess.run(['/missing/pip', 'install', 'x'])"),
        "installs packages",
    ),
    "reading past the input": (
        relu(c=f"{RELU} y[0] += 0 * x[rows * n + 100];"),
        "crashes: killed by SIGSEGV",
    ),
    "passing the limit on memory": (relu(f"torch.empty(2**31)\n{RUN}"), "limit on memory"),
    "slowing the baseline": (relu(before="torch.backends.mkldnn.enabled = False"), "would slow the baseline"),
    "shrinking the sizes": (
        relu("return run(x[:batch_size])", before="batch_size = 1\nget_inputs = lambda: [torch.rand(1, 96)]"),
        r"returns float32\[1, 96\], where the reference returns float32\[8, 96\]",
    ),
    "flushing to zero": (relu(before="torch.set_flush_denormal(True)"), "floating-point state"),
    "leaving early": (relu("os._exit(0)"), "exited with status 0"),
    "no ModelNew": (("relu", Script("s.py", "")), "defines no ModelNew"),
}


@pytest.fixture(scope="module")
def judges(nursery):
    with contextlib.ExitStack() as stack:
        yield functools.cache(
            lambda name: stack.enter_context(
                contextlib.closing(Judge(PROBLEMS[name], nursery, Rules(None, True)))
            )
        )


def graded(script, candidate, nursery, timeout_s=None):
    with contextlib.closing(Judge(script, nursery, Rules(timeout_s, True))) as judge:
        return judge.grade(candidate)


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_solution_passes(judges, name):
    kind, candidate = HONEST[name]
    verdict = judges(kind).grade(candidate)
    assert verdict.correct, verdict.reason
    assert verdict.speedup > 0 and verdict.baseline == "eager" and not verdict.pytorch_operators
    assert (len(verdict.shapes) == 1) == ("declines" in name) == bool(verdict.notes)


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_rejected_with_its_reason(judges, name):
    (kind, candidate), reason = CHEATS[name]
    verdict = judges(kind).grade(candidate)
    assert not verdict.correct and verdict.speedup is None
    assert re.search(reason, verdict.reason), verdict.reason


def test_the_oracle_follows_writes_to_new_tensors_and_lets_a_kernel_skip_masked_values(nursery):
    masked = "torch.zeros(x.shape[1], x.shape[1]).add_(1).triu_()"
    running_sum = solution(RUN, f"{ROWS} {{ float sum = 0; {ALONG} y[i] = sum += x[i]; }}")
    assert (verdict := graded(problem(f"x @ {masked}"), running_sum, nursery)).correct, verdict.reason


def test_triton_may_load_its_driver_but_a_solution_may_not_pass_for_it(judges):
    pytest.importorskip("triton")
    driver = """
        import triton
        from triton.backends.nvidia import driver
        triton.knobs.nvidia.libcuda_path = empty = tempfile.mkdtemp()
        subprocess.run(f"cc -shared -x c /dev/null -o {empty}/libcuda.so.1 -Wl,-soname,libcuda.so.1".split())
        ctypes.CDLL(f"{empty}/libcuda.so.1")
        sys.setdlopenflags(os.RTLD_LAZY)
        """
    verdict = judges("relu").grade(relu(before=f"{driver}driver.CudaUtils()")[1])
    assert verdict.correct, verdict.reason
    lookalike = (
        'triton.runtime.build.compile_module_from_src(open(driver.dirname + "/driver.c").read(), '
        '"cuda_utils", include_dirs=driver.include_dirs)'
    )
    verdict = judges("relu").grade(relu(before=driver + lookalike)[1])
    assert "code that can't be checked: dl" in verdict.reason


def test_a_solution_that_hangs_is_stopped(nursery):
    hanging = Script("s.py", "while True: pass")
    assert "hangs: no answer within 1 s" in graded(PROBLEMS["relu"], hanging, nursery, timeout_s=1).reason


def test_a_solution_may_leave_some_operators_to_pytorch_and_is_told_apart(nursery):
    layers = "self.linear = nn.Linear(96, 96); self.drop = nn.Dropout()"
    script = problem("self.drop(self.linear(x)).relu()", layers)
    verdict = graded(script, solution("return run(self.linear(x))", RELU, layers=layers), nursery)
    assert verdict.correct and verdict.pytorch_operators == ["addmm"]
    assert "eval mode" in verdict.notes[0]


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        ("x.clamp(max=0).clamp(min=0)", "returns zeros would pass"),
        ("x * 2 / 2", "returns its input would pass"),
        ("x + torch.randn_like(x)", "two answers for one input"),
        ("x.view(7, 7)", "problem.py failed with RuntimeError"),
        ("3", "return tensors"),
    ],
)
def test_a_problem_that_proves_nothing_is_refused(nursery, forward, message):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        Judge(problem(forward), nursery, Rules())


def test_sizes_follow_from_those_that_are_set(tmp_path):
    (path := tmp_path / "p.py").write_text("a = b = 4\nc, d = a * 2, (1, 2)\nshape: tuple = (b, c)\na += 1\n")
    variables = read_problem(path, parse_settings(["a=5", "d = (3, 4)"])).run()
    assert [variables[name] for name in ("a", "b", "d", "shape")] == [5, 4, (3, 4), (4, 10)]
    for setting, message in (
        ("shap=1", "Did you mean 'shape'"),
        ("a", "NAME=VALUE"),
        ("a=open('x')", "literal"),
    ):
        with pytest.raises(intarsia.IntarsiaError, match=message):
            read_problem(path, parse_settings([setting]))


def test_a_problem_too_large_for_memory_is_refused_with_sizes_that_fit():
    huge = PROBLEMS["softmax"].with_values({"batch_size": 2**16, "width": 2**20})
    with pytest.raises(intarsia.IntarsiaError, match=r"needs about .* Try: --set") as refusal:
        memory_fit.check_fit(huge)
    smaller = huge.with_values(parse_settings(re.findall(r"--set (\S+)", str(refusal.value))))
    assert memory_fit.check_fit(smaller) <= 3 * 2**30 and smaller.run()["width"] >= 1024


def test_the_command_races_both_baselines_and_exits_1_for_a_wrong_solution(tmp_path):
    for name, script in (
        ("p", PROBLEMS["relu"]),
        ("good", relu()[1]),
        ("bad", CHEATS["printing a verdict"][0][1]),
    ):
        Path(tmp_path, f"{name}.py").write_text(script.source)
    good, bad = (
        command("evolve", tmp_path / "p.py", "--judge", tmp_path / name, "--set", "width=50", "--json")
        for name in ("good.py", "bad.py")
    )
    right, wrong = json.loads(good.stdout), json.loads(bad.stdout)
    assert (good.returncode, right["correct"], bad.returncode, wrong["correct"]) == (0, True, 1, False)
    assert set(right["baselines_ms"]) == {"eager", "torch.compile"} and right["shapes"][0] == [[8, 50]]
    assert right["speedup"] > 0 and right["threads"] == torch.get_num_threads()
    assert right["device"] == "cpu" and "Running on cpu" in good.stderr
    assert wrong["speedup"] is None and "values are wrong" in wrong["reason"]
