"""Intarsia's generated C, in fp32, norm-scaled int16 and int8."""

import logging
import math
from collections.abc import Mapping, Sequence

import torch

from intarsia.backends.base import Backend, Compiled
from intarsia.graph.ir import Graph, Node
from intarsia.graph.precisions import FP32, INT8, INT8_ATTENTION, INT16, INT16_COARSE, INT16_WINOGRAD, named
from intarsia.native import lowering, toolchain
from intarsia.native.host_target import host_target
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.packing import packed_graph, with_tokens
from intarsia.native.program import Program
from intarsia.native.targets import TARGETS

_LOG = logging.getLogger("intarsia")


class Native(Backend):
    checks_indices = checks_divisors = limits_threads = times_nodes = True
    needs_export = False

    def operand_error(self, precision: str) -> float:
        # Rounding moves each operand's block of 256 by at most 8 steps, or 10 for weights, against a norm of
        # at least so many. int8's inputs have twice that norm. None is derived for Winograd or attention.
        # A crossed block has half the values, and half that norm.
        int16 = (8 + 10) / 32_632 * (math.sqrt(2) if host_target().crosses else 1)
        unbounded = dict.fromkeys((INT16_WINOGRAD, INT16_COARSE, INT8_ATTENTION), math.inf)
        return {INT16: int16, INT8: 2 * 8 / 89, **unbounded}.get(named(precision), 0)

    def version(self) -> str:
        kernels = f"{self.instruction_set()} kernels {toolchain.generator_digest()}"
        return f"{kernels}, {toolchain.compiler_version()}"

    def instruction_set(self) -> str:
        return host_target().name

    def extends(self, instruction_set: str) -> bool:
        here, other = host_target(), TARGETS.get(instruction_set)
        return other is not None and other.flags == here.flags and other.features < here.features

    def refusal(self, node: Node, graph: Graph) -> str | None:
        if reason := super().refusal(node, graph):
            return reason
        try:
            lowering.lower(graph.region([node]), {}, host_target())
        except UnsupportedError as error:
            return str(error)
        return None

    def precisions(self, node: Node, graph: Graph) -> Sequence[str]:
        return [
            precision.name for precision in (FP32, *lowering.reduced_precisions(node, graph, host_target()))
        ]

    def compile_seconds(self, region: Graph) -> float:
        return 0.2 + region.weight_bytes / 1e9

    def compile(self, region: Graph, precisions: Mapping[str, str]) -> Compiled:
        rounds = any(named(precision).rounds for precision in precisions.values())
        return Program(region, precisions, host_target(rounds))

    def time_nodes(
        self, compiled: Compiled, inputs: Sequence[torch.Tensor], sizes: Mapping[str, int]
    ) -> Mapping[str, float]:
        assert isinstance(compiled, Program)
        times: dict[str, float] = {}
        for step, seconds in compiled.time_steps(inputs, sizes):
            times[step.node] = times.get(step.node, 0) + 1e3 * seconds
        return times

    def compile_packed(
        self, graph: Graph, precisions: Mapping[str, str], mask: int, compiled: Compiled
    ) -> Compiled | None:
        # Anything else has guards around it.
        if not isinstance(compiled, Program):
            return None
        try:
            program = Program(packed_graph(graph, mask), precisions, compiled.target, twin=compiled)
        except UnsupportedError as error:
            _LOG.info("Rows are not packed end to end, because %s", error)
            return None
        return lambda inputs, sizes: program(inputs, with_tokens(sizes, inputs[mask]))
