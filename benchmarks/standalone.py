"""An exported library against the live module that it came from, and its start against ONNX Runtime's.

The library runs from C, and from Python in an environment that has only numpy. Each contender has a process
of its own, and they take turns. ONNX Runtime runs from C too, in each of its promising settings.
Where npm is installed, MiniLM also races onnxruntime-web, as `standalone_wasm.py` says.

    python benchmarks/standalone.py [CASE ...] [--files FOLDER] [--json]

FOLDER keeps what is slow to make between runs. A CASE.intarsia that is already there is not optimized again.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import workloads  # isort: skip
import numpy as np
import peers
import quick_start
import standalone_wasm
import torch

import intarsia
from intarsia.timing import Estimate, alternate

CASES = ("minilm-1x128", "resnet-50", "whisper-tiny")
STARTS = ("minilm-1x128",)
UNDER_NODE = ("minilm-1x128",) if shutil.which("npm") else ()
TOLERANCE, TURN_S, MOST_UNSEEN = 1e-3, 0.1, 4
DRIVER = Path(__file__).with_suffix(".c")
# A file, and then settings. One that was optimized beforehand has its weights apart, which are then mapped.
ONNXRUNTIME = {
    "default": ("model.onnx",),
    "optimized beforehand": ("optimized.onnx", "optimized"),
    "the same, not packed": ("optimized.onnx", "optimized", "session.disable_prepacking"),
    "optimized and packed beforehand": ("packed.onnx", "optimized"),
}
# As the C program does. Its first argument says what to load.
PYTHON = """
import importlib.util, statistics, sys, time
import numpy as np
kind, folder, seconds = sys.argv[1:]
if kind == "live":
    import torch, intarsia
    torch.set_grad_enabled(False)
    model, given = intarsia.load(f"{folder}.intarsia"), torch.from_numpy
else:
    assert not importlib.util.find_spec("torch")
    sys.path.insert(0, f"{folder}/export")
    model, given = importlib.import_module("model").Model(), np.asarray
calls = np.load(f"{folder}/inputs.npz")
calls = [{name: given(x[n]) for name, x in calls.items()} for n in range(len(calls[calls.files[0]]))]
answers = [dict(model(**inputs)) for inputs in calls]
np.savez(f"{folder}/{kind}.npz", **{name: np.stack([each[name] for each in answers]) for name in answers[0]})
print("ready", flush=True)
for _ in sys.stdin:
    model(**calls[0])
    times = []
    while sum(times) < float(seconds):
        start = time.perf_counter()
        model(**calls[0])
        times.append(time.perf_counter() - start)
    print(1e3 * statistics.median(times), flush=True)
"""


@torch.no_grad()
def prepare(case: str, folder: Path, options: argparse.Namespace) -> None:
    artifact = folder.with_name(f"{case}.intarsia")
    if not (folder / "answers.npz").exists() or not artifact.exists():
        folder.mkdir(parents=True, exist_ok=True)
        work = workloads.load(case)
        if not artifact.exists():
            optimize(case, work, artifact, options.budget)
        if case in STARTS:
            write_onnx(work, folder)
        unseen = work.unseen[:MOST_UNSEEN]
        for name, calls in (("inputs", unseen), ("answers", [dict(work.model(**x)) for x in unseen])):
            np.savez(folder / f"{name}.npz", **{k: np.stack([call[k] for call in calls]) for k in calls[0]})
    intarsia.export(artifact, folder / "export")
    compile_drivers(case, folder)
    if case in UNDER_NODE and "node" not in options.skip:
        standalone_wasm.prepare(artifact, folder)


def optimize(case: str, work: workloads.Workload, artifact: Path, budget_s: float) -> None:
    """A text model as the command plans it, for any batch and length."""
    if case.startswith("minilm"):
        command = ["optimize", workloads.MINILM, "-o", artifact, "--backends", "native", "--budget", budget_s]
        subprocess.run([sys.executable, "-m", "intarsia", *map(str, command)], check=True, stdout=sys.stderr)
    else:
        first, *samples = work.samples
        settings = {"samples": samples, "backends": ["native"], "budget_s": budget_s}
        intarsia.optimize(work.model, (), first, **settings).save(artifact)


def write_onnx(work: workloads.Workload, folder: Path) -> None:
    """With its transformer fusions and fixed shapes, which both shorten its start."""
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    example, config, path = work.samples[0], work.model.config, str(folder / "model.onnx")
    names = {"input_names": list(example), "output_names": list(work.model(**example))}
    module = peers.Positional(work.model, list(example))
    torch.onnx.export(module, tuple(example.values()), path, dynamo=False, opset_version=20, **names)
    sizes = config.num_attention_heads, config.hidden_size
    optimize_model(path, "bert", *sizes, opt_level=0).save_model_to_file(path)
    for name in ("optimized", "packed"):
        settings = onnxruntime.SessionOptions()
        settings.optimized_model_filepath, settings.log_severity_level = str(folder / f"{name}.onnx"), 3
        for key, value in (
            ("optimized_model_external_initializers_file_name", f"{name}.data"),
            ("optimized_model_external_initializers_min_size_in_bytes", "1024"),
            ("save_external_prepacked_constant_initializers", str(int(name == "packed"))),
        ):
            settings.add_session_config_entry(f"session.{key}", value)
        onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])


def compile_drivers(case: str, folder: Path) -> None:
    def table(name: str, arrays: Any) -> str:
        rows = []
        for key, (x, *_) in arrays.items():
            shape = ", ".join(map(str, x.shape))
            rows.append(f'{{"{key}", {x.nbytes}, {int(x.dtype.kind == "f")}, {x.ndim}, {{{shape}}}}}')
        return f"static Tensor {name}[] = {{{', '.join(rows)}}};\n"

    tables = table("inputs", np.load(folder / "inputs.npz")) + table(
        "outputs", np.load(folder / "answers.npz")
    )
    (folder / "case.h").write_text(f"#define THREADS {torch.get_num_threads()}\n{tables}")
    export, cc = folder / "export", ["cc", "-std=gnu11", "-O2", DRIVER, "-I", folder, "-o"]
    subprocess.run(
        [*cc, folder / "ours", "-I", export, export / "libmodel.so", f"-Wl,-rpath,{export}"], check=True
    )
    if case in STARTS:
        (library,) = Path(util.find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so.*")
        (link := folder / "libonnxruntime.so.1").unlink(missing_ok=True)
        link.symlink_to(library)
        subprocess.run([*cc, folder / "theirs", "-DONNXRUNTIME", link, f"-Wl,-rpath,{folder}"], check=True)


def python_with_only_numpy(folder: Path) -> Path:
    if not folder.exists():
        venv.create(folder, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        for package in Path(np.__file__).parents[1].glob("numpy*"):
            (packages / package.name).symlink_to(package)
    return folder / "bin" / "python"


def error_of(results: Any, answers: Any) -> float:
    """The largest relative L2 difference of any output in any call. Logits are centred."""
    errors = []
    for name, wanted in answers.items():
        for got, want in zip(results[name].astype(float), wanted.astype(float), strict=False):
            if name == "logits":
                got, want = got - got.mean(-1, keepdims=True), want - want.mean(-1, keepdims=True)
            errors.append(np.linalg.norm(got - want) / np.linalg.norm(want))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def once(
    folder: Path, program: str, arguments: list[Any], call: int = 0
) -> tuple[float, int, dict[str, Any]]:
    """The ms to a new process's first answer, its peak bytes, and that answer."""
    for name, x in np.load(folder / "inputs.npz").items():
        x[call].tofile(folder / name)
    command = [folder / program, "once", folder, repr(time.monotonic()), *arguments]
    ms, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    shapes = {name: x.shape[1:] for name, x in np.load(folder / "answers.npz").items()}
    return (
        float(ms),
        int(peak),
        {n: np.fromfile(folder / n, np.float32).reshape(1, *shapes[n]) for n in shapes},
    )


@contextlib.contextmanager
def turns_of(command: list[Any]) -> Iterator[Any]:
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as child:

        def turn() -> float:
            child.stdin.write("\n")
            ms = float(child.stdout.readline())
            time.sleep(0.01)  # Its threads stop spinning.
            return ms

        if child.stdout.readline() != "ready\n":
            sys.exit(f"{command[0]} failed")
        yield turn


def measure_latency(folder: Path, rounds: int) -> dict[str, Any]:
    answers, weights = dict(np.load(folder / "answers.npz")), folder / "export" / "model.weights"
    from_c = [
        once(folder, "ours", [weights], n)[2] for n in reversed(range(len(next(iter(answers.values())))))
    ]
    commands = {
        "live": [sys.executable, "-c", PYTHON, "live", folder, str(TURN_S)],
        "numpy": [
            python_with_only_numpy(folder.parent / "only-numpy"),
            "-I",
            "-c",
            PYTHON,
            "numpy",
            folder,
            str(TURN_S),
        ],
        "c": [folder / "ours", "turns", folder, str(TURN_S), weights],
    }
    with contextlib.ExitStack() as stack:
        race = alternate(
            {name: stack.enter_context(turns_of(each)) for name, each in commands.items()}, rounds
        )
    results = {name: np.load(folder / f"{name}.npz") for name in ("live", "numpy")}
    results["c"] = {name: np.concatenate([each[name] for each in from_c[::-1]]) for name in answers}
    return {
        name: {
            "error": error_of(results[name], answers),
            "latency_ms": vars(race.latency_ms(name)),
            "share_of_live": vars(race.speedup("live", over=name)),
        }
        for name in commands
    }


def measure_start(folder: Path, rounds: int) -> dict[str, Any]:
    """The files are in the page cache."""
    weights, answers = folder / "export" / "model.weights", dict(np.load(folder / "answers.npz"))
    runs = {"intarsia": ("ours", [weights]), "intarsia, no checksum": ("ours", [weights, "unchecked"])}
    runs |= {
        f"onnxruntime, {how}": ("theirs", [folder / file, *rest])
        for how, (file, *rest) in ONNXRUNTIME.items()
    }
    errors = {name: error_of(once(folder, *run)[2], answers) for name, run in runs.items()}
    peaks: dict[str, list[int]] = {name: [] for name in runs}

    def turn(name: str) -> float:
        ms, peak, _ = once(folder, *runs[name])
        peaks[name].append(peak)
        return ms

    race = alternate({name: partial(turn, name) for name in runs}, rounds)
    return {
        name: {
            "error": errors[name],
            "first_answer_ms": vars(race.latency_ms(name)),
            "our_share_of_time": vars(race.speedup(name, over="intarsia")),
            "peak_bytes": statistics.median(peaks[name]),
            "our_share_of_memory": statistics.median(peaks["intarsia"]) / statistics.median(peaks[name]),
        }
        for name in runs
    }


def measure_under_node(folder: Path, rounds: int) -> dict[str, Any]:
    answers, commands = np.load(folder / "answers.npz"), standalone_wasm.commands(folder, TURN_S)
    with contextlib.ExitStack() as stack:
        turns = {name: stack.enter_context(turns_of(command)) for name, command in commands.items()}
        race = alternate(turns, rounds)
    results = {name: standalone_wasm.results(folder, name) for name in commands}
    return {
        name: {
            "error": error_of(results[name], {output: answers[output] for output in results[name]}),
            "latency_ms": vars(race.latency_ms(name)),
            "our_speedup": vars(race.speedup("intarsia", over=name)),
        }
        for name in commands
    }


def describe(row: dict[str, Any]) -> Iterator[str]:
    def interval(values: dict[str, float]) -> str:
        return "{0.median:.2f} ({0.low:.2f} to {0.high:.2f})".format(Estimate(**values))

    yield f"\n{row['case']}: {row['library_bytes']:,} bytes of code, {row['weights_bytes']:,} of weights"
    for name, found in row["latency"].items():
        verdict = "" if found["error"] <= TOLERANCE else ", over the tolerance"
        ms, share = found["latency_ms"]["median"], interval(found["share_of_live"])
        yield f"  {name:<6} {ms:8.2f} ms, {share} of the live module's; error {found['error']:.1e}{verdict}"
    for name, found in row.get("start", {}).items():
        yield (
            f"  {name:<45} first answer {found['first_answer_ms']['median']:6.1f} ms, ours "
            f"{interval(found['our_share_of_time'])}; peak {found['peak_bytes'] / 1e6:5.1f} MB, ours "
            f"{found['our_share_of_memory']:.2f}; error {found['error']:.1e}"
        )
    if run := row.get("run"):
        yield f"  `intarsia run` answers in {run['median_s']:.2f} s, and at most {run['slowest_s']:.2f} s"
    for name, found in row.get("node", {}).items():
        ms, speedup = found["latency_ms"]["median"], interval(found["our_speedup"])
        yield f"  Node: {name:<41} {ms:6.1f} ms, ours {speedup} times as fast; error {found['error']:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    parser.add_argument("--only", choices=("prepare", "measure"), help="do one half, with --files")
    parser.add_argument("--skip", action="append", default=[], choices=("node", "run"))
    parser.add_argument("--budget", type=float, default=60, help="seconds for each plan")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    if not shutil.which("cc"):
        parser.error("this needs a C compiler, cc")
    say = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {case: Path(options.files or scratch).absolute() / case for case in options.cases or CASES}
        for case, folder in folders.items() if options.only != "measure" else ():
            prepare(case, folder, options)
        if not UNDER_NODE:
            say("npm is missing, so WebAssembly is not measured.")
        say(f"Measured on {workloads.machine()}. Intervals are of 95%.")
        for case, folder in folders.items() if options.only != "prepare" else ():
            library, weights = (
                (folder / "export" / name).stat().st_size for name in ("libmodel.so", "model.weights")
            )
            row = {"case": case, "library_bytes": library, "weights_bytes": weights}
            row["latency"] = measure_latency(folder, options.rounds)
            if case in STARTS and "run" not in options.skip:
                row["run"] = quick_start.measure(folder.with_name(f"{case}.intarsia"))
            if case in UNDER_NODE and "node" not in options.skip:
                row["node"] = measure_under_node(folder, options.rounds)
            rows.append(row | ({"start": measure_start(folder, options.rounds)} if case in STARTS else {}))
            say("\n".join(describe(rows[-1])))
    if options.json:
        print(json.dumps({"machine": workloads.machine(), "figures": "measured", "cases": rows}, indent=2))


if __name__ == "__main__":
    main()
