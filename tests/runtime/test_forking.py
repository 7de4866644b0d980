"""A module that was loaded, and has run, keeps working in a forked child."""

import torch
from helpers import mlp, optimize, python

SERVER = """
import os, signal, sys, torch, intarsia

torch.set_num_threads(2)
modules = [intarsia.load(path) for path in sys.argv[1:]]
x = torch.randn(256, 256)
answers = [module(x) for module in modules]
for _ in range(2):
    if not (child := os.fork()):
        signal.alarm(60)
        for module, answer in zip(modules, answers):
            torch.testing.assert_close(module(x), answer)
            assert module.stats["fallbacks"] == 0
        # Its own operators use PyTorch's threads too, and then it leaves as a worker does.
        assert (x @ x).isfinite().all()
        del module, modules
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    for module, answer in zip(modules, answers):
        torch.testing.assert_close(module(x), answer)
"""


def test_workers_that_are_forked_after_loading_answer_and_exit(tmp_path):
    model, x = mlp(256, 512), torch.randn(256, 256)
    paths = [tmp_path / backend for backend in ("native", "eager", "onnxruntime", "openvino")]
    for path in paths:
        optimize(model, (x,), on=path.name, budget_s=1).save(path)
    done = python("-c", SERVER, *paths)
    assert done.returncode == 0, done.stderr
