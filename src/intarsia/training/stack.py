"""A causal language model as a stem, blocks, a tail and a head, which run one at a time.

Each is transformers' own code. Parameters are hollow unless they are `bound` to values.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from intarsia.errors import InputError, IntarsiaError, summarize
from intarsia.hf.hollow import build_hollow, is_causal_config
from intarsia.training.anatomy import Call, Unsupported, dissect, run_stem
from intarsia.training.pretrained import Pretrained


@dataclass(frozen=True)
class Inputs:
    """One microbatch. `targets` has the token that each position must predict, or a negative number."""

    input_ids: torch.Tensor
    targets: torch.Tensor
    extras: Mapping[str, torch.Tensor]

    def rows(self, start: int, end: int) -> "Inputs":
        extras = {key: value[start:end] for key, value in self.extras.items()}
        return Inputs(self.input_ids[start:end], self.targets[start:end], extras)

    def to(self, device: torch.device) -> "Inputs":
        extras = {key: value.to(device) for key, value in self.extras.items()}
        return Inputs(self.input_ids.to(device), self.targets.to(device), extras)


class LayerStack:
    """The stem is all between the embedding's lookup and the blocks; the tail, between them and the head."""

    def __init__(self, source: Pretrained, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.device, self.dtype = source, device, dtype
        try:
            with torch.random.fork_rng([]), torch.enable_grad():
                if not is_causal_config(source.config):
                    raise Unsupported("it is not a causal language model")
                self.model = build_hollow(source.config, dtype)
                source.match(self.model)
                self._hollow_out(torch.device("cpu"))
                self.anatomy = dissect(self.model)
        except IntarsiaError:
            raise
        except Exception as error:
            reason = str(error) if isinstance(error, Unsupported) else summarize(error)
            raise InputError(
                f"{source.name} ({source.config.model_type}) can't be run a layer at a time: {reason}."
            ) from error
        self._hollow_out(device)
        for name, buffer in self.model.named_buffers():
            if name in source:
                source.fill(name, 0, buffer.view(-1))
            buffer.data = buffer.to(device)
        self.blocks = self.anatomy.blocks
        self.embedding, self.head = self.model.get_input_embeddings(), self.model.get_output_embeddings()

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model was made for."""
        config = self.source.config.get_text_config()
        return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)

    @property
    def max_length(self) -> int | None:
        """A learned table of positions ends, and rotary positions go on."""
        parameters = self.parameters
        return self.context_length if any(parameters[name].dim() == 2 for name in self.anatomy.stem) else None

    def names(self, parameters: Iterable[nn.Parameter]) -> list[str]:
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        return [names[id(parameter)] for parameter in parameters]

    def hollow(self, shape: Iterable[int], device: torch.device | None = None) -> torch.Tensor:
        """It takes no memory, and whatever is computed from it by mistake is NaN."""
        return torch.full((), torch.nan, dtype=self.dtype, device=device or self.device).expand(*shape)

    @contextlib.contextmanager
    def bound(self, values: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
        hollows = {parameter: parameter.data for parameter in values}
        for parameter, value in values.items():
            parameter.data = value
        try:
            yield
        finally:
            for parameter, hollow in hollows.items():
                parameter.data, parameter.grad = hollow, None

    def private_randomness(self) -> contextlib.AbstractContextManager[None]:
        """For work that must not shift the dropout of later steps."""
        devices = [] if self.device.type == "cpu" else [self.device]
        return torch.random.fork_rng(devices, device_type=self.device.type)

    def stem(self, inputs: Inputs, rows: torch.Tensor) -> tuple[torch.Tensor, list[Call]]:
        """The first block's input, from the tokens' embedding rows, and each block's other arguments."""
        return run_stem(self.model, self.anatomy, {"input_ids": inputs.input_ids, **inputs.extras}, rows)

    def block(self, index: int, hidden: torch.Tensor, call: Call) -> torch.Tensor:
        output = self.blocks[index](hidden, *call.args, **call.kwargs)
        return output[0] if self.anatomy.returns_tuples else output

    def tail(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.anatomy.run_tail(hidden)

    def _hollow_out(self, device: torch.device) -> None:
        hollows = {
            id(parameter): nn.Parameter(self.hollow([*parameter.shape] or [1], device).view(parameter.shape))
            for parameter in self.model.parameters()
        }
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, hollows[id(parameter)])
