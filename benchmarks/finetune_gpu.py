"""Fine-tuning a Llama of 0.5B on the accelerator: tokens a second and peak memory, beside plain PyTorch.

`plain` has bf16 autocast and fused AdamW, and `checkpointed` also recomputes each block, as Intarsia does.
Intarsia runs `resident`, with the whole device, and `streamed`, with 8 bytes of it a parameter. They run one
after another, since each wants the device to itself. It exits with 1 if their losses differ.
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import transformers

import intarsia
from intarsia.hardware.accelerators import choose_device, model_of
from intarsia.units import format_bytes

WARM_UP, MOST_LOSS_ERROR = 2, 0.01
Run = Iterator[tuple[Callable[[dict], float], Callable[[], dict]]]


class Size(NamedTuple):
    width: int
    layers: int
    vocabulary: int
    steps: int
    batch: tuple[int, int]
    lr: float


FULL, SMALL = Size(1536, 16, 32000, 6, (8, 1024), 1e-5), Size(96, 8, 300, 3, (1, 16), 1e-3)


def plain(folder: str, device: torch.device, lr: float, recomputes: bool = False) -> Run:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train().to(device)
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0, fused=True)

    def step(batch: dict) -> float:
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**{key: ids.to(device) for key, ids in batch.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    yield step, dict


def ours(folder: str, device: torch.device, lr: float) -> Run:
    with intarsia.StreamingTrainer(folder, lr=lr, memory="24GiB", device=device, precision="bf16") as trainer:
        yield (
            trainer.step,
            lambda: {key: trainer.plan[key] for key in ("predicted_device_bytes", "state_bytes", "notes")},
        )


def measure(run: Run, batches: list[dict], device: torch.device) -> dict:
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats(device)
    losses, seconds = [], []
    for step, describe in run:
        for batch in batches:
            start = time.perf_counter()
            losses.append(step(batch))
            seconds.append(time.perf_counter() - start)
        facts = describe()
    speed = batches[0]["input_ids"].numel() / statistics.median(seconds[WARM_UP:])
    return facts | {
        "tokens_per_s": None if device.type == "standin" else speed,
        "peak_device_bytes": torch.accelerator.max_memory_allocated(device),
        "losses": losses,
    }


def save_llama(folder: str, device: torch.device, size: Size) -> int:
    config = transformers.LlamaConfig(
        hidden_size=size.width,
        intermediate_size=8 * size.width // 3,
        num_hidden_layers=size.layers,
        num_attention_heads=12,
        vocab_size=size.vocabulary,
        tie_word_embeddings=True,
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(folder)
    return model.num_parameters()


def compare(device: torch.device, size: Size) -> dict:
    torch.manual_seed(0)
    # Few of the tokens occur, so there is something to learn.
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (size.steps, *size.batch))]
    contenders = {
        "plain": plain,
        "checkpointed": partial(plain, recomputes=True),
        "resident": ours,
        "streamed": ours,
    }
    runs, start = {}, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        parameters = save_llama(folder, device, size)
        for name, contender in contenders.items():
            if name == "streamed":
                gc.collect()
                # Half of what the weights, the moments and the gradients alone would take.
                share = 8 * parameters / torch.accelerator.get_memory_info(device)[1]
                torch.get_device_module(device).set_per_process_memory_fraction(share, device)
            runs[name] = run = measure(contender(folder, device, size.lr), batches, device)
            errors = torch.tensor(run["losses"]) / torch.tensor(runs["plain"]["losses"]) - 1
            run["loss_error"] = float(errors.abs().max())
            print(f"After {time.perf_counter() - start:.0f} s, {name}: {run}", file=sys.stderr)
    return {
        "device": model_of(device),
        "parameters": parameters,
        "tokens_a_step": batches[0]["input_ids"].numel(),
        "runs": runs,
        "losses_agree": all(run["loss_error"] < MOST_LOSS_ERROR for run in runs.values()),
    }


def table(result: dict) -> str:
    lines = ["| Run | Tokens a second | Peak on the device | Loss differs by |", "|---|---|---|---|"]
    for name, run in result["runs"].items():
        speed = f"{run['tokens_per_s']:,.0f}" if run["tokens_per_s"] else "not timed"
        lines.append(
            f"| {name} | {speed} | {format_bytes(run['peak_device_bytes'])} | {run['loss_error']:.1e} |"
        )
    sizes = f"{result['parameters']:,} parameters and {result['tokens_a_step']:,} tokens a step"
    return "\n".join([*lines, "", f"{sizes}, on {result['device']}."])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--small", action="store_true", help="a tiny model, as the tests' stand-in needs")
    arguments = parser.parse_args()
    if (accelerator := choose_device(None)).type == "cpu":
        parser.error("there is no accelerator here. benchmarks/finetune.py measures the CPU.")
    if accelerator.type == "standin" and not arguments.small:
        parser.error("the stand-in is too slow for the full size. Add --small.")
    transformers.logging.disable_progress_bar()
    result = compare(accelerator, SMALL if arguments.small else FULL)
    print(json.dumps(result, indent=2) if arguments.json else table(result))
    sys.exit(not result["losses_agree"])
