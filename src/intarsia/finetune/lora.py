"""Low-rank adapters on the blocks' linear layers, saved as PEFT saves them."""

import json
import math
from pathlib import Path

import torch
from torch import nn

from intarsia import files
from intarsia.errors import InputError
from intarsia.hf.models import is_transposed_linear
from intarsia.training.pretrained import is_weights_file
from intarsia.training.stack import LayerStack
from intarsia.training.tensors import Fill, Spec, write_tensors

_PREFIX = "base_model.model."


class Adapters:
    def __init__(self, stack: LayerStack, rank: int, alpha: float) -> None:
        self._stack, self._rank, self._alpha = stack, rank, alpha
        inside = {module for block in stack.blocks for module in block.modules()}
        self._targets = {
            name: module
            for name, module in stack.model.named_modules()
            if module in inside and (type(module) is nn.Linear or is_transposed_linear(module))
        }
        if not self._targets:
            raise InputError(f"The blocks of {stack.source.name} have no linear layers for LoRA to adapt.")
        self._is_transposed = any(map(is_transposed_linear, self._targets.values()))
        stack.model.requires_grad_(False)
        self._seeds: dict[str, int] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for name, module in self._targets.items():
            outputs, inputs = module.weight.shape[:: -1 if is_transposed_linear(module) else 1]
            for letter, shape in {"A": (rank, inputs), "B": (outputs, rank)}.items():
                matrix = nn.Linear(shape[1], shape[0], bias=False, device="meta")
                matrix.weight = nn.Parameter(stack.hollow(shape))
                module.add_module(f"lora_{letter}", matrix)
                key = f"{name}.lora_{letter}.weight"
                self._seeds[key], self._shapes[key] = int(torch.randint(2**62, ())), shape
            module.register_forward_hook(self._adapt)

    def fill(self, name: str, start: int, out: torch.Tensor) -> None:
        """First values. B is zero, so that training starts from the model as it is."""
        if name not in self._seeds:
            self._stack.source.fill(name, start, out)
        elif name.endswith("lora_B.weight"):
            out.zero_()
        else:
            generator, shape = torch.Generator().manual_seed(self._seeds[name]), self._shapes[name]
            values = (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])
            out.copy_(values.flatten()[start : start + len(out)])

    def saved_bytes(self) -> int:
        return 4 * sum(map(math.prod, self._shapes.values()))

    def save(self, folder: Path, fill: Fill, dtype: torch.dtype) -> None:
        source = self._stack.source
        source.check_destination(folder)
        if (folder / "config.json").exists():
            raise InputError(f"{folder} holds a whole model. Save the adapter in a folder of its own.")
        is_local = Path(source.name).expanduser().is_dir()
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(source.folder) if is_local else source.name,
            "r": self._rank,
            "lora_alpha": self._alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": self._is_transposed,
            "target_modules": list(self._targets),
            "inference_mode": True,
        }
        with files.atomic_files(folder, last="adapter_config.json", replacing=is_weights_file) as scratch:
            write_tensors(
                scratch / "adapter_model.safetensors",
                {_PREFIX + name: Spec(dtype, shape) for name, shape in self._shapes.items()},
                lambda key, start, out: fill(key.removeprefix(_PREFIX), start, out),
            )
            (scratch / "adapter_config.json").write_text(json.dumps(config, indent=2))
            source.copy_companions(scratch)

    def _adapt(self, module: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
        down, up = module.get_submodule("lora_A"), module.get_submodule("lora_B")
        return output + up(down(inputs[0])) * (self._alpha / self._rank)
