"""Latency of Intarsia's plans on an accelerator, against `torch.compile(mode="reduce-overhead")`.

    python benchmarks/gpu.py [CASE ...] [--small] [--together] [--json]

The models come from configs, with random weights, so nothing is downloaded. Each contender lives in a process
of its own and takes turns with the others. There are two questions. For an fp32 model and a tolerance of
1e-3, the peer to beat is the fastest that meets it on inputs that no plan was chosen on. For a bf16 model and
no tolerance, it is that model compiled.
"""

import argparse
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import workloads  # isort: skip
import torch
from arena import Arena

import intarsia
from intarsia.hardware.accelerators import choose_device, device_key, fp32_products
from intarsia.timing import Race, finished

TOLERANCE, TURN_S, SAMPLES, UNSEEN = 1e-3, 0.03, 9, 4
OURS, OURS_BF16, THEIRS_BF16 = "intarsia", "intarsia, bf16 model", "compile bf16"
Run = Callable[..., Any]

_QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
_HEADS = {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
_MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
# The class, its family, its config, and its input's shape.
CASES: dict[str, tuple[str, str, dict[str, Any], tuple[int, ...]]] = {
    "minilm-1x128": ("AutoModel", "bert", _MINILM, (1, 128)),
    "bert-base-32x128": ("AutoModel", "bert", {}, (32, 128)),
    "resnet-50-8": ("AutoModelForImageClassification", "resnet", {"num_labels": 1000}, (8, 3, 224, 224)),
    "vit-base-8": ("AutoModelForImageClassification", "vit", {"num_labels": 1000}, (8, 3, 224, 224)),
    "gpt2-1x256": ("AutoModelForCausalLM", "gpt2", {}, (1, 256)),
    "qwen2-0.5b-1x512": ("AutoModelForCausalLM", "qwen2", _QWEN | _HEADS, (1, 512)),
}
SMALL = {
    "encoder": ("AutoModel", "bert", _TINY, (2, 16)),
    "vision": ("AutoModel", "resnet", {"depths": [1], "hidden_sizes": [32]}, (1, 3, 32, 32)),
    "decoder": (
        "AutoModelForCausalLM",
        "qwen2",
        _TINY | {"num_key_value_heads": 1, "vocab_size": 128, "max_position_embeddings": 64},
        (1, 16),
    ),
}


def load(case: str, dtype: torch.dtype) -> workloads.Workload:
    import transformers

    (kind, family, settings, shape), device = (CASES | SMALL)[case], choose_device(None)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **settings)
    torch.manual_seed(0)
    with device:
        model = getattr(transformers, kind).from_config(config).eval()
    # As `from_pretrained` does, this leaves buffers such as rotary frequencies in fp32.
    for tensor in model.parameters() if len(shape) == 2 else model.state_dict(keep_vars=True).values():
        tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data

    def inputs() -> workloads.Inputs:
        if len(shape) == 4:
            return {"pixel_values": torch.randn(shape).to(device, dtype)}
        lengths = torch.randint(shape[1] // 2, shape[1], (shape[0], 1)).index_fill(
            0, torch.tensor(0), shape[1]
        )
        mask = {"attention_mask": (torch.arange(shape[1]) < lengths).long().to(device)}
        return {"input_ids": torch.randint(config.vocab_size, shape).to(device)} | mask

    return workloads.Workload(model, [inputs() for _ in range(SAMPLES)], [inputs() for _ in range(UNSEEN)])


def ours(work: workloads.Workload, **options: float) -> Run:
    first, *samples = work.samples
    fast = intarsia.optimize(work.model, (), first, samples=samples, **options)
    print(fast.plan, file=sys.stderr)
    return fast


def compiled(work: workloads.Workload, precision: str, **how: str) -> Run:
    """An fp32 model in one of the ways that users speed it up. A half model is left as it is."""
    model, device = work.model, choose_device(None)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "fp32"
    torch.backends.cudnn.benchmark = True
    if precision == "fp16":
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.data = tensor.data.half() if tensor.is_floating_point() else tensor.data
    if precision == "autocast fp16":
        model.forward = torch.autocast(device.type, torch.float16)(model.forward)
    return torch.compile(model, **how) if how else model


def onnx_runtime(work: workloads.Workload) -> Run:
    """Its CUDA provider, whose default is TF32, on inputs and outputs that stay on the card."""
    import onnxruntime

    example = work.samples[0]
    names, folder = list(work.model(**example)), tempfile.mkdtemp()
    torch.onnx.export(work.model, (), f"{folder}/model.onnx", kwargs=example, output_names=names, dynamo=True)
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx", providers=["CUDAExecutionProvider"])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("its CUDA provider did not start")

    def run(**inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        binding = session.io_binding()
        for name, x in inputs.items():
            kind = str(x.dtype).removeprefix("torch.")
            binding.bind_input(name, "cuda", x.device.index, kind, x.shape, x.data_ptr())
        for name in names:
            binding.bind_output(name, "cuda")
        session.run_with_iobinding(binding)
        return dict(zip(names, map(torch.from_dlpack, binding.get_outputs()), strict=True))

    return run


def contenders(options: argparse.Namespace) -> dict[str, tuple[torch.dtype, Callable[..., Run]]]:
    import onnxruntime

    is_cuda = torch.cuda.is_available()
    how = {"mode": options.mode} if is_cuda else {}
    found = {
        OURS: partial(ours, tolerance=TOLERANCE, budget_s=options.budget),
        OURS_BF16: partial(ours, budget_s=options.budget),
        THEIRS_BF16: partial(compiled, precision="bf16", **how),
    }
    for precision in ("fp32", "tf32", "autocast fp16", "fp16") if is_cuda else ("fp32",):
        found[f"compile {precision}"] = partial(compiled, precision=precision, **how)
    if is_cuda and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        found["onnxruntime"] = onnx_runtime
    if is_cuda and importlib.util.find_spec("torch_tensorrt"):
        for precision in ("tf32", "fp16"):
            found[f"tensorrt {precision}"] = partial(compiled, precision=precision, backend="tensorrt")
    return {name: (torch.bfloat16 if "bf16" in name else torch.float32, own) for name, own in found.items()}


def prepare(case: str, dtype: torch.dtype, build: Callable[..., Run]) -> tuple[Any, dict[str, Any]]:
    """One contender's call, and how far its answers are from those of the same weights in true fp32."""
    work, device = load(case, dtype), choose_device(None)
    with fp32_products(device):
        exact = load(case, dtype).model.float()
        answers = [dict(exact(**_floats_in(torch.float32, inputs))) for inputs in work.unseen]
    del exact
    started = time.monotonic()
    run = build(work)
    unseen = [_floats_in(next(work.model.parameters()).dtype, inputs) for inputs in work.unseen]
    error = _worst_error(run, unseen, answers)
    facts: dict[str, Any] = {"error": error, "build_s": time.monotonic() - started}
    if hasattr(run, "plan"):
        winner = next(trial.name for trial in run.plan.trials if trial.outcome == "chosen")
        facts |= {"plan": winner, "tolerance": run.plan.tolerance}
        if dtype != torch.float32:
            # It is allowed the model's own error and a tenth, which differs from one input to the next.
            facts["tolerance"] = max(run.plan.tolerance, 1.1 * _worst_error(work.model, unseen, answers))
    torch.accelerator.empty_cache()
    return finished(partial(run, **unseen[0]), device), facts


def _worst_error(run: Run, unseen: list[workloads.Inputs], answers: list[workloads.Inputs]) -> float:
    error = 0.0
    for inputs, wanted in zip(unseen, answers, strict=True):
        for name, got in dict(run(**inputs)).items():
            got, want = got.double(), wanted[name].double()
            if name == "logits":
                got, want = got - got.mean(-1, keepdim=True), want - want.mean(-1, keepdim=True)
            error = max(error, float(((got - want).norm() / want.norm()).nan_to_num(1, 1)))
    return error


def _floats_in(dtype: torch.dtype, inputs: workloads.Inputs) -> workloads.Inputs:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def measure(cases: list[str], options: argparse.Namespace) -> list[dict[str, Any]]:
    field = contenders(options)
    builds = {(case, name): partial(prepare, case, *field[name]) for name in field for case in cases}
    with Arena(TURN_S) as arena:
        for key in [key for key in builds if key[1].startswith(OURS) and not options.together]:
            arena.enter(key, builds.pop(key))
        arena.enter_together(dict(reversed(builds.items())))
        race = arena.race(options.rounds)
    results = []
    for case in cases:
        rows = {
            name: {"latency_ms": vars(race.latency_ms((case, name))), **facts}
            for name in field
            if (facts := arena.facts.get((case, name)))
        }
        peers = [name for name in rows if not name.startswith(OURS) and name != THEIRS_BF16]
        rivals = {
            OURS: [name for name in peers if rows[name]["error"] <= TOLERANCE],
            OURS_BF16: [THEIRS_BF16],
        }
        verdicts = {name: _verdict(case, name, own, rows, race) for name, own in rivals.items()}
        failures = {name: failure for (own, name), failure in arena.failures.items() if own == case}
        results.append({"case": case, "contenders": rows, "failures": failures, "verdicts": verdicts})
    return results


def _verdict(
    case: str, name: str, rivals: list[str], rows: dict[str, Any], race: Race
) -> dict[str, Any] | None:
    if name not in rows or not (rivals := [rival for rival in rivals if rival in rows]):
        return None
    speedups = {rival: race.speedup((case, name), over=(case, rival)) for rival in rivals}
    best = min(speedups, key=lambda rival: speedups[rival].median)
    is_within = rows[name]["error"] <= rows[name]["tolerance"]
    return {"fastest_peer": best, "speedup": vars(speedups[best]), "within_tolerance": is_within}


def show(case: dict[str, Any]) -> None:
    print(f"\n{case['case']:<24} {'ms (95% interval)':>26}  {'error':>7}  built in")
    for name, row in case["contenders"].items():
        latency = "{median:.3f} ({low:.3f} to {high:.3f})".format(**row["latency_ms"])
        print(
            f"  {name:<22} {latency:>26}  {row['error']:.1e}  {row['build_s']:6.0f} s  {row.get('plan', '')}"
        )
    for name, failure in case["failures"].items():
        print(f"  {name:<22} failed: {failure}")
    for name, verdict in case["verdicts"].items():
        if verdict:
            speedup = "{median:.2f} ({low:.2f} to {high:.2f})".format(**verdict["speedup"])
            note = "" if verdict["within_tolerance"] else ", but OVER THE TOLERANCE"
            print(f"  {name}: {speedup} times {verdict['fastest_peer']}{note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--small", action="store_true", help="tiny models, to see that everything runs")
    parser.add_argument("--budget", type=float, default=120, help="seconds for each of Intarsia's plans")
    parser.add_argument("--mode", default="reduce-overhead", help="for torch.compile")
    parser.add_argument(
        "--together", action="store_true", help="build all at once, which disturbs the search"
    )
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    options, results = parser.parse_args(), []
    cases = options.cases or list(SMALL if options.small else CASES)
    for group in [cases] if options.together else [[case] for case in cases]:
        for result in measure(group, options):
            results.append(result)
            if not options.json:
                show(result)
    verdicts = {name: [result["verdicts"][name] for result in results] for name in (OURS, OURS_BF16)}
    speedups = {name: [v["speedup"]["median"] for v in own if v] for name, own in verdicts.items()}
    summary = {
        name: {"geometric_mean": statistics.geometric_mean(own), "least": min(own)}
        for name, own in speedups.items()
        if own
    }
    machine = device_key(choose_device(None))
    if options.json:
        print(json.dumps({"machine": machine, "figures": "measured", "summary": summary, "cases": results}))
    else:
        print(f"\nSpeed-up over the fastest peer, measured on {machine}")
        for name, row in summary.items():
            print("  {}: geometric mean {geometric_mean:.2f}, least {least:.2f}".format(name, **row))
    if not all(verdict and verdict["within_tolerance"] for own in verdicts.values() for verdict in own):
        sys.exit("A plan failed or passed its tolerance, or had no peer to race.")


if __name__ == "__main__":
    main()
