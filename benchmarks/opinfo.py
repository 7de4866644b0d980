"""How much of PyTorch's core ATen set runs natively, on PyTorch's own OpInfo samples.

    python benchmarks/opinfo.py [--samples 8] [--only-floats] [--share 1] [--evolve] [--json] [OPERATOR ...]

The set is every overload that is tagged `core`. An operator's samples are the calls of it that its OpInfo
makes: a seeded draw of `--samples` in fp32, and of a quarter as many in each integer dtype and in bool. They
run as a program of `native`, or with `--evolve` as a kernel of `evolve`, and are compared with PyTorch.

An operator has passed only if all its samples have. One that is refused even once counts as refused.
"""

import argparse
import json
import random
import sys
import warnings
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from intarsia.backends.native import Native
from intarsia.errors import CaptureError, summarize
from intarsia.graph import operators
from intarsia.graph.capture import trace
from intarsia.graph.cleanup import tidy
from intarsia.graph.ir import Graph, Node, Ref, TensorType, map_leaves
from intarsia.graph.signature import Signature
from intarsia.native import c_kernel
from intarsia.native.codegen.source import write_c
from intarsia.native.host_target import host_target
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.lowering import lower_to_nests
from intarsia.processes.child import Death, run_isolated

aten = torch.ops.aten
KINDS = ("passed", "refused", "wrong")
DTYPES = (torch.float32, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
TOLERANCE = 1e-4
# A model has these arguments as constants, which take other kernels. So has every second sample.
WEIGHTS = ("weight", "bias", "mat2", "running_mean", "running_var")
# The OpInfos that reach an operator, where they have other names.
REACHED_BY = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d",
    "_cdist_forward": "cdist",
    "_fft_c2r": "irfft irfft2",
    "_fft_r2c": "rfft rfft2",
    "_local_scalar_dense": "item",
    "_pdist_forward": "pdist",
    "_to_copy": "to bool byte char short int long float double",
    "avg_pool2d_backward": "avg_pool2d",
    "col2im": "unfold",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "convolution_backward": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "embedding_dense_backward": "embedding",
    "grid_sampler_2d": "grid_sampler_2d grid_sample",
    "im2col": "unfold",
    "index": "__getitem__",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool2d_with_indices_backward": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "native_group_norm": "group_norm",
    "native_group_norm_backward": "group_norm",
    "native_layer_norm_backward": "layer_norm",
    **{f"{kind}_pad{rank}d": "pad" for kind in ("reflection", "replication") for rank in (1, 2, 3)},
    **dict.fromkeys(["upsample_bilinear2d", "upsample_nearest2d"], "interpolate"),
}


def batch_norm_in_inference(x, weight, bias, *rest):
    if len(rest) == 5:
        aten._native_batch_norm_legit_no_training(x, weight, bias, *rest[:2], *rest[3:])


# No OpInfo reaches these. Each borrows the samples of another, and makes its own call from them.
BORROWED = {
    "_native_batch_norm_legit_no_training.default": ("_native_batch_norm_legit", batch_norm_in_inference),
    "alias.default": ("alias_copy", aten.alias),
    "atan2.out": ("atan2", lambda y, x: torch.atan2(y, x, out=torch.atan2(y, x).zero_())),
    "clamp.default": ("hardtanh", lambda x, min_val=-1, max_val=1: x.clamp(min_val, max_val)),
    "copy.default": ("expand_as", lambda x, other: aten.copy(other, x)),
    "native_dropout.default": (
        "dropout",
        lambda x, p=0.5, training=True: aten.native_dropout(x, p, training),
    ),
    "rand.default": ("randn", lambda shape, **kind: torch.rand(shape, **kind)),
    "randperm.default": ("eye", lambda count, *_, **__: torch.randperm(count)),
}
# These give a number without being dispatched. Their arguments follow the tensor.
QUESTIONS = {
    "sym_is_contiguous": (),
    "sym_numel": (),
    "sym_size": (0,),
    "sym_storage_offset": (),
    "sym_stride": (0,),
}


def overloads():
    names = (
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"
    )
    found = (getattr(getattr(aten, name), overload or "default") for name, _, overload in names)
    return {str(op).removeprefix("aten."): op for op in sorted(found, key=str)}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


@dataclass
class Sample:
    op: Any
    arguments: dict[str, Any]

    def call(self, tensors):
        """With these in the place of its own. A number that it gives becomes a tensor."""
        remaining = (x.clone() if self.op._schema.is_mutable else x for x in tensors)
        result = self.op(**tree_map_only(torch.Tensor, lambda _: next(remaining), self.arguments))
        return [torch.full((), result)] if isinstance(result, int | float) else tensors_in(result)

    @cached_property
    def expected(self):
        return self.call(tensors_in(self.arguments))

    @property
    def is_one_node(self):
        """Whether capture would give just this call. Making its graph by hand saves the export."""
        tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(self.op.tags)
        name = self.op.overloadpacket.__name__
        is_rewritten = name in QUESTIONS or name == "as_strided" or self.op._schema.is_mutable
        return operators.is_allowed(str(self.op)) and not tags and not is_rewritten

    def graph(self, number):
        """Its graph, in which no name is that of another `number`, and the graph's inputs."""
        if not self.is_one_node:
            return self._captured()
        inputs, weights = {}, {}

        def named(name, tensor):
            given = weights if number % 2 and name in WEIGHTS else inputs
            given[key := f"{number}.x{len(inputs) + len(weights)}"] = tensor
            return Ref(key)

        arguments = {
            name: map_leaves(lambda x, name=name: named(name, x) if torch.is_tensor(x) else x, argument)
            for name, argument in self.arguments.items()
        }
        results = {f"{number}.y{place}": tensor for place, tensor in enumerate(self.expected)}
        types = {
            name: TensorType(x.dtype, tuple(x.shape)) for name, x in (inputs | weights | results).items()
        }
        node = Node(str(number), str(self.op), arguments, tuple(results))
        return Graph((*inputs,), (node,), (*results,), types, weights, {}, torch.device("cpu")), [
            *inputs.values()
        ]

    def _captured(self):
        model, inputs = Call(self), tensors_in(self.arguments) or [torch.zeros(1)]
        entry = trace(
            model, Signature.of(model), [{"tensors": [x.clone() for x in inputs]}], None
        ).reference.entry
        return tidy(replace(entry.graph, outputs=entry.graph.outputs[: len(entry.result_dtypes)])), inputs

    def specified(self, result):
        """The values that PyTorch promises."""
        name = self.op.overloadpacket.__name__
        count = 0 if "empty" in name else self.arguments["self"].numel() if name == "resize_" else None
        return result.flatten()[:count]

    def judge(self, results):
        try:
            for got, wanted in zip(results, self.expected, strict=True):
                assert got.shape == wanted.shape, f"its shape is {got.shape}"
                limit = TOLERANCE if wanted.is_floating_point() or wanted.is_complex() else 0
                got, wanted = self.specified(got), self.specified(wanted)
                torch.testing.assert_close(got, wanted, rtol=limit, atol=limit, equal_nan=True)
        except (AssertionError, ValueError) as error:
            return self.wrong(" ".join(str(error).split()))
        return "passed", ""

    def wrong(self, why):
        shown = tree_map_only(
            torch.Tensor, lambda x: str(TensorType(x.dtype, tuple(x.shape))), self.arguments
        )
        return "wrong", f"{why} on {shown}"


class Call(torch.nn.Module):
    def __init__(self, sample):
        super().__init__()
        self.call = lambda tensors: sample.call(tensors)

    def forward(self, tensors):
        return self.call(tensors)


class Recorder(TorchDispatchMode):
    """Keeps the calls that this overload takes, whichever of the operator's overloads they went to."""

    def __init__(self, op):
        super().__init__()
        self.op, self.samples = op, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is self.op.overloadpacket:
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | (kwargs or {})
            for name in (a.name for a in self.op._schema.arguments if "number" in str(a.type)):
                if torch.is_tensor(given.get(name)) and not given[name].dim():
                    given[name] = given[name].item()
            self.keep(given)
        return func(*args, **kwargs or {})

    def keep(self, arguments):
        with torch.inference_mode(False), suppress(RuntimeError, IndexError):
            fresh = tree_map_only(
                torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x.detach()), arguments
            )
            if (sample := Sample(self.op, fresh)).expected:
                self.samples.append(sample)


def calls_in(op, function, given):
    """The calls of the operator that one of an OpInfo's samples makes."""
    recorder, name = Recorder(op), op.overloadpacket.__name__
    if name in QUESTIONS:
        recorder.keep(dict(zip(("self", "dim"), (given.input, *QUESTIONS[name]), strict=False)))
    # Inference mode shows an operator before it is taken apart, and the other mode its parts.
    for is_inference in (False,) if has_gradient(name) else (True, False):
        if not recorder.samples:
            with torch.inference_mode(is_inference), recorder, suppress(RuntimeError):
                results = tensors_in(function(given.input, *given.args, **given.kwargs))
                if has_gradient(name):
                    results[0].backward(torch.randn_like(results[0]))
    return recorder.samples[:1]


def has_gradient(name):
    return name.endswith("_backward") or name == "col2im"


def samples_of(op, count, dtypes):
    name = op.overloadpacket.__name__
    lender, function = BORROWED.get(
        str(op).removeprefix("aten."), ("clone" if name in QUESTIONS else "", None)
    )
    names = (lender or REACHED_BY.get(name, f"{name} {name.lstrip('_').removeprefix('special_')}")).split()
    infos = [
        i
        for i in op_db
        if i.name.rpartition(".")[2] in names and not i.name.startswith(("masked.", "sparse."))
    ]
    needs_gradient = has_gradient(name) or name == "_embedding_bag"
    for dtype in dtypes[:1] if needs_gradient else dtypes:
        given = [
            (function or info.op, sample)
            for info in infos
            if dtype in info.supported_dtypes("cpu")
            for sample in info.sample_inputs("cpu", dtype, requires_grad=needs_gradient)
        ]
        random.Random(str(dtype)).shuffle(given)
        left = count if dtype.is_floating_point else -(-count // 4)
        for pair in given:
            for sample in calls_in(op, *pair) if left else ():
                left -= 1
                yield dtype, sample


class Backend:
    def refusal(self, graph):
        reasons = ((node, Native().refusal(node, graph)) for node in graph.nodes)
        return next((f"{node.kind}: {reason}" for node, reason in reasons if reason), None)

    def run(self, graph, inputs):
        return Native().compile(graph, {})(inputs, {})


class Evolve:
    def refusal(self, graph):
        try:
            lower_to_nests(graph, [], host_target())
        except UnsupportedError as error:
            return str(error)

    def run(self, graph, inputs):
        target = host_target()
        arguments, results = (
            [c_kernel.Parameter(f"{prefix}{n}", graph.types[name]) for n, name in enumerate(names)]
            for prefix, names in (("x", graph.inputs), ("y", graph.outputs))
        )
        interface = c_kernel.Interface(arguments, results, ())
        source = write_c(lower_to_nests(graph, [], target), interface, {}, target.lanes, 1)
        return c_kernel.CKernel(source, c_kernel.header(), interface.to_dict(), target.name)(*inputs)


def judge_together(runner, cases):
    """One compile for all. If that fails, each half is tried apart."""
    graphs = [graph for _, graph, _ in cases]
    joined = replace(
        graphs[0],
        **{
            part: tuple(x for graph in graphs for x in getattr(graph, part))
            for part in ("inputs", "nodes", "outputs")
        },
        **{
            part: {k: v for graph in graphs for k, v in getattr(graph, part).items()}
            for part in ("types", "weights")
        },
    )
    try:
        results = iter(runner.run(joined, [x for _, _, inputs in cases for x in inputs]))
    except Exception as error:
        if len(cases) == 1:
            return [cases[0][0].wrong(summarize(error))]
        return judge_together(runner, cases[: len(cases) // 2]) + judge_together(
            runner, cases[len(cases) // 2 :]
        )
    return [sample.judge([next(results) for _ in graph.outputs]) for sample, graph, _ in cases]


def outcomes(op, count, dtypes, runner):
    """Whether each sample is in fp32, what came of it, and why."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    found, waiting = [], {}
    for number, (dtype, sample) in enumerate(samples_of(op, count, dtypes)):
        try:
            graph, inputs = sample.graph(number)
            reason = runner.refusal(graph)
        except CaptureError as error:
            reason = f"{op}: {error}"
        except Exception as error:
            found.append((dtype.is_floating_point, *sample.wrong(summarize(error))))
            continue
        if reason:
            found.append((dtype.is_floating_point, "refused", reason))
        else:
            batch = waiting.setdefault(-1 if sample.is_one_node else number, [])
            batch.append((dtype.is_floating_point, (sample, graph, inputs)))
    for batch in waiting.values():
        verdicts = judge_together(runner, [case for _, case in batch])
        found += [(is_float, *verdict) for (is_float, _), verdict in zip(batch, verdicts, strict=True)]
    return found


def worst(kinds):
    """An operator that no sample reaches has not passed."""
    return max(kinds, key=KINDS.index, default="refused")


def tally(kinds):
    return dict.fromkeys(KINDS, 0) | Counter(kinds)


def row_of(found):
    return {
        "verdict": worst(kind for _, kind, _ in found),
        "verdict_in_fp32": worst(
            [kind for is_float, kind, _ in found if is_float] or [kind for _, kind, _ in found]
        ),
        "samples": tally(kind for _, kind, _ in found),
        "reasons": list(dict.fromkeys(why for _, _, why in found if why))
        if found
        else ["no sample reaches it"],
    }


def chosen(names, share):
    known = overloads()
    core = {name: op for name, op in known.items() if torch.Tag.core in op.tags}
    if not names:
        return {
            name: core[name] for name in sorted(random.Random(0).sample([*core], round(share * len(core))))
        }
    found = {}
    for name in names:
        alike = [
            full
            for full, op in known.items()
            if name in (full, op.overloadpacket.__name__) and not op._schema.is_mutable
        ]
        if not (fulls := [full for full in core if name in (full, full.partition(".")[0])] or alike):
            sys.exit(
                f"{name!r} is not an ATen operator. Give a name such as topk, or an overload such as max.dim."
            )
        found |= {full: known[full] for full in fulls}
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("operators", nargs="*", help="ATen names or overloads, in the place of the core set")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--only-floats", action="store_true")
    parser.add_argument("--share", type=float, default=1, help="Take a seeded share of the core set")
    parser.add_argument("--evolve", action="store_true")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    ops, rows = chosen(given.operators, given.share), {}
    settings = (
        given.samples,
        DTYPES[:1] if given.only_floats else DTYPES,
        Evolve() if given.evolve else Backend(),
    )
    with closing(run_isolated(lambda n: outcomes([*ops.values()][n], *settings), len(ops), 600)) as results:
        for name, found in zip(ops, results, strict=True):
            row = rows[name] = row_of([(True, "wrong", found.detail)] if isinstance(found, Death) else found)
            line = f"{name:<45} {row['samples']['passed']}/{sum(row['samples'].values())}"
            print(
                f"{line:<53} {row['verdict']:<8} {'; '.join(row['reasons'])}",
                file=sys.stderr if given.json else None,
                flush=True,
            )
    report = {
        "operators": tally(row["verdict"] for row in rows.values()),
        "operators_in_fp32": tally(row["verdict_in_fp32"] for row in rows.values()),
        "samples": {kind: sum(row["samples"][kind] for row in rows.values()) for kind in KINDS},
    }
    if given.json:
        print(json.dumps(report | {"by_operator": rows}))
        return
    for title, counts in report.items():
        total, figures = sum(counts.values()), ", ".join(f"{count} {kind}" for kind, count in counts.items())
        print(f"{total} {title.replace('_', ' ')}: {figures} ({counts['passed'] / max(total, 1):.1%} passed)")


if __name__ == "__main__":
    main()
