"""What `intarsia optimize` itself costs: time, peak memory and the artifact's size.

    python benchmarks/cost.py [--model MODEL] [--json]    cold and warm caches, loading, and `--help`
    python benchmarks/cost.py --large [--json]            a model with over 2 GB of weights
    python benchmarks/cost.py --layers 32 [--max-kl X] [--from-python] [--json]
                                                          Llama 2's 7B in bf16, or fewer of its layers

Memory is the peak resident size of the process and its children together, sampled every 50 ms on Linux.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

INTARSIA = [sys.executable, "-m", "intarsia"]
_LOAD_AND_CALL = """
import json, re, sys, time
import torch, intarsia.api.loader
from intarsia.hf.sources import load_source

source, example = sys.argv[1:]
inputs = torch.load(example)
started = time.perf_counter()
model = intarsia.load(source) if source.endswith(".intarsia") else load_source(source).model
seconds = time.perf_counter() - started
with torch.no_grad():
    model(**inputs)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(json.dumps({"seconds": seconds, "peak_bytes": 1024 * int(peak)}))
"""
_OPTIMIZE = """
import json, os, sys
import torch, transformers, intarsia

folder, artifact, limits = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
model = transformers.AutoModelForCausalLM.from_pretrained(folder)
example, *samples = ({"input_ids": torch.randint(3, 32000, (1, length))} for length in (32, 8, 16, 24, 48))
fast = intarsia.optimize(model, kwargs=example, samples=samples, **limits)
fast.save(artifact, compact="max_kl" in limits)
print(json.dumps(fast.plan.to_dict() | {"artifact_bytes": os.path.getsize(artifact)}))
"""
_GENERATE = """
import json, sys, time
import torch, intarsia

model, ids = intarsia.load(sys.argv[1]), torch.randint(3, 32000, (1, 16))
seconds = []
for count in (1, 1, 33):
    ids, started = ids.roll(1), time.perf_counter()
    model.generate(ids, min_new_tokens=count, max_new_tokens=count, do_sample=True)
    seconds.append(time.perf_counter() - started)
print(json.dumps({"tokens_per_second": 32 / (seconds[2] - seconds[1])}))
"""
_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_language_model(folder: Path, layers: int) -> int:
    """Random weights in the shapes of Llama 2's 7B, and their bytes. Each is cut from one pool of numbers."""
    import safetensors.torch
    import tokenizers
    import torch
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers, architectures=["LlamaForCausalLM"], dtype="bfloat16"
    )
    config.save_pretrained(folder)
    # A real tokenizer's first tokens, so that texts have their usual lengths.
    parts = json.loads(transformers.AutoTokenizer.from_pretrained(_TOKENIZER).backend_tokenizer.to_str())
    vocabulary = {
        token: number for token, number in parts["model"]["vocab"].items() if number < config.vocab_size
    }
    merges = [pair for pair in parts["model"]["merges"] if {*pair, "".join(pair)} <= vocabulary.keys()]
    parts["model"] |= {"vocab": vocabulary, "merges": merges}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(parts))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in transformers.LlamaForCausalLM(config).state_dict().items()}
    torch.manual_seed(0)
    pool, shards = (config.initializer_range * torch.randn(2**24 + 1)).bfloat16(), {}
    for number, names in enumerate(zip(*[iter(shapes)] * 3, strict=True)):
        tensors = {}
        for name in names:
            count, start = shapes[name].numel(), int(torch.randint(len(pool), ()))
            values = pool.repeat(count // len(pool) + 2)[start : start + count].view(shapes[name])
            tensors[name] = torch.ones_like(values) if "norm" in name else values
        safetensors.torch.save_file(tensors, folder / f"model-{number}.safetensors")
        shards |= dict.fromkeys(names, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return 2 * sum(shape.numel() for shape in shapes.values())


def large() -> Any:
    """16 residual blocks, with 2.15 GB of weights in all."""
    import torch

    class Block(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm, self.up, self.down = (
                torch.nn.LayerNorm(2048),
                torch.nn.Linear(2048, 8192),
                torch.nn.Linear(8192, 2048),
            )

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + self.down(torch.nn.functional.gelu(self.up(self.norm(x))))

    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(16))).eval(), (torch.randn(8, 2048),)


def resident_bytes(pid: int) -> int:
    total = 0
    # A compiler's process may end at any moment.
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        total = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_bytes(int(child)) for child in children.read_text().split())
    return total


def run(command: list[str], cache: str) -> tuple[dict[str, float], str]:
    environment = os.environ | {
        "INTARSIA_CACHE_DIR": cache,
        "INTARSIA_DATA_DIR": cache,
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor",
        "TMPDIR": cache,
    }
    with tempfile.TemporaryFile("w+") as output:
        started, peak, before = time.perf_counter(), 0, os.times()
        process = subprocess.Popen(command, stdout=output, env=environment)
        while process.returncode is None:
            peak = max(peak, resident_bytes(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
        seconds = time.perf_counter() - started
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed")
        output.seek(0)
        busy = sum(os.times()[2:4]) - sum(before[2:4])
        return {"seconds": seconds, "cpu_seconds": busy, "peak_bytes": peak}, output.read()


def compare_loading(model: str, artifact: str, cache: str) -> dict[str, dict[str, float]]:
    """Each in a new process, which then makes one call. The seconds are those of the loading alone."""
    import torch

    from intarsia.api.jobs import job_from_source
    from intarsia.hf.sources import load_source

    torch.save(job_from_source(load_source(model), []).calls[0], f"{cache}/example.pt")
    steps = {}
    for name, source in (("load the artifact", artifact), ("load the eager model", model)):
        steps[name], printed = run(
            [sys.executable, "-c", _LOAD_AND_CALL, source, f"{cache}/example.pt"], cache
        )
        steps[name] |= json.loads(printed)
    return steps


def weight_bytes(model: str) -> int:
    from intarsia.hf.sources import load_source

    return sum(parameter.nbytes for parameter in load_source(model).model.parameters())


def measure_model(model: str, tolerance: str, cache: str) -> tuple[int, dict[str, Any], Any]:
    """The bytes of its weights, each step's cost, and the plan."""
    # This also downloads the model, which is not part of the cost.
    weights, steps, artifact = weight_bytes(model), {}, f"{cache}/model.intarsia"
    optimize = [*INTARSIA, "optimize", model, "-o", artifact, "--tolerance", tolerance, "--json"]
    steps["optimize, cold cache"], printed = run(optimize, cache)
    steps["optimize, warm cache"], _ = run(optimize, cache)
    steps |= compare_loading(model, artifact, cache)
    steps["--help"], _ = run([*INTARSIA, "--help"], cache)
    return weights, steps, json.loads(printed)


def measure_language_model(options: argparse.Namespace, cache: str) -> tuple[int, dict[str, Any], Any]:
    """With a budget of KL, the artifact is compact."""
    folder, artifact, steps = f"{cache}/model", f"{cache}/model.intarsia", {}
    weights = write_language_model(Path(folder), options.layers)
    limits = {"max_kl": options.max_kl} if options.max_kl else {"tolerance": float(options.tolerance)}
    flags = (
        [f"--max-kl={options.max_kl}", "--compact"] if options.max_kl else ["--tolerance", options.tolerance]
    )
    optimize = [*INTARSIA, "optimize", folder, "-o", artifact, "--device", "cpu", "--json", *flags]
    if options.from_python:
        optimize = [sys.executable, "-c", _OPTIMIZE, folder, artifact, json.dumps(limits)]
    steps["optimize, cold cache"], plan = run(optimize, cache)
    shutil.rmtree(folder)
    if not options.from_python:
        steps["run"], _ = run(
            [*INTARSIA, "run", artifact, "Once upon a time", "--max-new-tokens", "32"], cache
        )
    steps["load and generate"], printed = run([sys.executable, "-c", _GENERATE, artifact], cache)
    steps["load and generate"] |= json.loads(printed)
    return weights, steps, json.loads(plan)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--tolerance", default="1e-3")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--max-kl", type=float)
    parser.add_argument("--from-python", action="store_true")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    model = f"{__file__}:large" if options.large else options.model
    with tempfile.TemporaryDirectory() as cache:
        if options.layers:
            model = f"{options.layers} of Llama 2's 32 layers"
            weights, steps, plan = measure_language_model(options, cache)
        else:
            weights, steps, plan = measure_model(model, options.tolerance, cache)
    if options.json:
        print(json.dumps({"model": model, "weight_bytes": weights, "steps": steps, "plan": plan}, indent=2))
        return
    print(f"{model}: {weights / 1e9:.3f} GB of weights, measured on {plan['machine']}")
    for name, step in steps.items():
        peak = step["peak_bytes"]
        print(f"  {name:<22} {step['seconds']:7.2f} s  {peak / 1e9:5.2f} GB  {peak / weights:5.2f} x weights")
    if options.layers:
        print(f"  optimizing took {steps['optimize, cold cache']['cpu_seconds']:.0f} s of processor time")
        read, rate = plan["generation"]["weight_bytes"], steps["load and generate"]["tokens_per_second"]
        print(f"  a step reads {read / 1e9:.3f} GB of packed weights, at {rate:.1f} tokens a second")
    print(f"  the artifact is {plan['artifact_bytes'] / weights:.3f} times the weights")
    print(
        f"  the plan takes {plan['latency_ms']:.1f} ms with error {plan['error']:.1e}; "
        f"eager takes {plan['baselines_ms']['eager']:.1f} ms"
    )


if __name__ == "__main__":
    main()
