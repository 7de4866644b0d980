"""The generator's pass rate on PyTorch's own OpInfo samples, in fp32.

    python benchmarks/opinfo.py [--samples 6] [--backend] [OPERATOR ...]

Each sample is captured, generated with the default schedule, compiled and judged by the float64 oracle.
With `--backend` it runs as a program of `native`, and otherwise as a kernel of `evolve`.
"""

import argparse
import itertools
import warnings
from collections import Counter
from contextlib import closing
from dataclasses import replace

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

from intarsia.errors import CaptureError, summarize
from intarsia.evolve.oracle import Answer
from intarsia.evolve.runner import tensors_in
from intarsia.graph.capture import trace
from intarsia.graph.cleanup import tidy
from intarsia.graph.signature import Signature
from intarsia.native import c_kernel
from intarsia.native.codegen.source import write_c
from intarsia.native.host_target import instruction_sets
from intarsia.native.ir.values import UnsupportedError
from intarsia.native.lowering import lower_to_nests
from intarsia.native.program import Program
from intarsia.processes.child import Death, run_isolated

PLAIN = """
    abs acos add addcdiv addcmul addmm all amax amin aminmax any argmax argmin asin atan atan2 baddbmm bmm cat
    ceil clamp clamp_max clamp_min cos cosh count_nonzero cumprod cumsum diagonal div dot eq erf erfc exp exp2
    expand expm1 flip floor fmax fmod frac gather ge gt hypot index_select isfinite isnan lerp
    linalg.vector_norm log log10 log1p log2 log_softmax logaddexp logsumexp lt masked_fill matmul max maximum
    mean min minimum mm movedim mul nan_to_num nansum neg permute pow prod reciprocal repeat roll round rsqrt
    rsub sigmoid sign sin sinh softmax sqrt square stack std sub sum tan tanh tril triu trunc unfold var
    var_mean where xlogy
"""
LAYERS = """
    adaptive_avg_pool2d avg_pool1d avg_pool2d avg_pool3d batch_norm celu conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cosine_similarity cross_entropy elu embedding embedding_bag gelu glu
    group_norm hardshrink hardsigmoid hardswish hardtanh huber_loss instance_norm kl_div layer_norm leaky_relu
    linear logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss normalize pad pixel_shuffle prelu relu
    relu6 rms_norm scaled_dot_product_attention selu silu smooth_l1_loss softplus softshrink softsign
    threshold
"""
OPERATORS = [*PLAIN.split(), *(f"nn.functional.{name}" for name in LAYERS.split())]


class Call(torch.nn.Module):
    def __init__(self, info, sample):
        super().__init__()
        leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = lambda: tensors_in(leaves)

        def call(tensors):
            remaining = iter(tensors)
            first, args, kwargs = tree_unflatten(
                [next(remaining) if torch.is_tensor(own) else own for own in leaves], spec
            )
            return tensors_in(info.op(first, *args, **kwargs))

        self.call = call

    def forward(self, tensors):
        return self.call(tensors)


def as_program(graph):
    program = Program(graph, {}, instruction_sets()[0])
    return lambda *inputs: program(inputs, {})


def as_kernel(graph):
    target = instruction_sets()[0]
    arguments, results = (
        [c_kernel.Parameter(f"{prefix}{n}", graph.types[name]) for n, name in enumerate(names)]
        for prefix, names in (("x", graph.inputs), ("y", graph.outputs))
    )
    interface = c_kernel.Interface(arguments, results, ())
    source = write_c(lower_to_nests(graph, [], target), interface, {}, target.lanes, 1)
    return c_kernel.CKernel(source, c_kernel.header(), interface.to_dict(), target.name)


def outcome(info, sample, build):
    model = Call(info, sample)
    inputs, signature = [own.contiguous() for own in model.tensors()], Signature.of(model)
    try:
        entry = trace(model, signature, [{"tensors": [own.clone() for own in inputs]}], None).reference.entry
        graph = replace(entry.graph, outputs=entry.graph.outputs[: len(entry.result_dtypes)])
        run = build(tidy(graph))
    except (CaptureError, UnsupportedError) as error:
        return "refused", str(error)

    def wide(mode):
        given = [mode.given(own) for own in inputs]
        with mode:
            return model(given)

    answer = Answer(model([own.clone() for own in inputs]), wide, torch.float32, "nan")
    got = run(*inputs)
    fault = answer.fault(got) if [(own.dtype, own.shape) for own in got] == answer.kinds else "another type"
    return ("wrong", fault) if fault else ("passed", "")


def outcomes(name, count, build):
    """Of samples that are spread evenly over all of the operator's variants."""
    torch.set_num_threads(1)
    infos = [info for info in op_db if info.name == name and torch.float32 in info.supported_dtypes("cpu")]
    samples = [(info, sample) for info in infos for sample in info.sample_inputs("cpu", torch.float32)]
    found = []
    for info, sample in itertools.islice(samples, 0, None, -(-len(samples) // count)):
        try:
            found.append(outcome(info, sample, build))
        except Exception as error:
            found.append(("wrong", f"{summarize(error)} on {sample.summary()}"))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=OPERATORS)
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--backend", action="store_true")
    given = parser.parse_args()
    build = as_program if given.backend else as_kernel
    warnings.simplefilter("ignore")
    names, total = given.operators, Counter()
    with closing(
        run_isolated(lambda index: outcomes(names[index], given.samples, build), len(names), 600)
    ) as results:
        for name, found in zip(names, results, strict=True):
            found = [("wrong", found.detail)] if isinstance(found, Death) else found
            total += (counts := Counter(kind for kind, _ in found))
            reasons = "; ".join(dict.fromkeys(f"{kind}: {why}" for kind, why in found if why))
            print(f"{name:<45} {counts['passed']}/{len(found)}  {reasons}", flush=True)
    print(f"{len(names)} operators, {total.total()} samples: {dict(total)}")


if __name__ == "__main__":
    main()
