import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from clocks import Priced
from torch import nn
from torch.utils import _pytree

import intarsia
from intarsia import cli
from intarsia.graph.capture import capture
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.signature import Signature
from intarsia.native.targets import runnable_targets
from intarsia.timing import timed_by

BACKENDS = ["eager", "native", "onnxruntime", "openvino", "inductor", "executorch"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def distinct_targets():
    """The best one, and the others but for those whose vector layer and products each occur elsewhere."""
    best, *others = runnable_targets()
    return [best, *(target for target in others if target.name not in ("avx512", "avx2_vnni"))]


class Function(nn.Module):
    """A function of the module and its inputs, with some layers or weights."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(width=16, hidden=32):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)).eval()


def tiny_bert(kind="BertModel", layers=2, **settings):
    import transformers

    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    }
    config = transformers.BertConfig(**sizes, max_position_embeddings=64, **{"vocab_size": 100, **settings})
    return getattr(transformers, kind)(config).eval()


def word_tokenizer():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three", "query"]
    return transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}, do_lower_case=False)


def tiny_lm(family="llama", **settings):
    """Its weights are large enough for the next token to depend on the context."""
    import transformers

    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
    }
    sizes |= {"intermediate_size": 64, "num_key_value_heads": 2} if family != "gpt2" else {}
    tokens = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(family, **sizes | tokens | settings, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def optimize(model, args=(), kwargs=None, on="native", clock=None, **options):
    """Forced onto one backend. Unless `clock` says otherwise, the coarsest arithmetic that passes wins."""
    with timed_by(clock or Priced()):
        return intarsia.optimize(model, args, kwargs, **{"backends": [on], "budget_s": 5, **options})


def reloaded(fast, folder, **options):
    fast.save(folder / "model.intarsia")
    return intarsia.load(folder / "model.intarsia", **options)


def graph_of(model, *inputs, dynamic_shapes=None):
    signature = Signature.of(model)
    return fold_constants(capture(model, signature, [signature.name(inputs, {})], dynamic_shapes).entry.graph)


def relative_error(actual, expected):
    return float(
        (actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm()
    )


def assert_same(actual, expected, tolerance=1e-3):
    (got, got_layout), (want, want_layout) = _pytree.tree_flatten(actual), _pytree.tree_flatten(expected)
    assert got_layout == want_layout
    for a, b in zip(got, want, strict=True):
        if isinstance(b, torch.Tensor):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            assert torch.equal(a, b) or (b.is_floating_point() and relative_error(a, b) <= tolerance)
        else:
            assert a == b


def nodes_on(fast, backend):
    return [
        node
        for piece in fast.plan.to_dict()["pieces"]
        if piece["backend"] == backend
        for node in piece["nodes"]
    ]


def precisions(fast):
    return {piece["precision"] for piece in fast.plan.to_dict()["pieces"]}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, check=False)


def command(*arguments, **environment):
    return python("-m", "intarsia", *arguments, **environment)


def command_json(*arguments):
    done = command(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def eventually(condition, seconds=120):
    """Its first true value. The limit is there only so that a failure doesn't hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


def has_ended(pid):
    def is_gone():
        try:
            return ") Z " in Path(f"/proc/{pid}/stat").read_text()
        except (FileNotFoundError, ProcessLookupError):
            return True

    return eventually(is_gone)


def in_process(*arguments):
    """A command's JSON, without the seconds that a new process takes to import torch."""
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            cli.app([*map(str, arguments), "--json"], standalone_mode=False)
    finally:
        logging.disable(logging.NOTSET)
    return json.loads(printed.getvalue())
