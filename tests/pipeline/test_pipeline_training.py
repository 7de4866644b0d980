"""Pipelines on real ranks give the gradients of one process."""

import json
import os
import socket
import subprocess
import sys

import pipeline_ranks
import pytest
import torch
from helpers import in_process
from pipelines import LOOPBACK, torchrun
from training import assert_same_change, load, saved_lm

import intarsia

RUN = (
    "--steps",
    30,
    "--length",
    24,
    "--lr",
    1e-3,
    "--max-grad-norm",
    1,
    "--eval-fraction",
    0.1,
    "--checkpoint-every",
    2,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    saved_lm(folder / "llama", num_hidden_layers=4, tie_word_embeddings=True)
    saved_lm(folder / "gpt2", "gpt2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    saved_lm(folder / "gemma2", "gemma2", head_dim=8, sliding_window=5, final_logit_softcapping=3.0)
    saved_lm(folder / "mixtral", "mixtral", num_local_experts=4)
    saved_lm(folder / "mamba", "mamba", state_size=4)
    rows = [{"prompt": f"{n} twice:", "completion": f" {2 * n}"} for n in range(0, 3000, 37)]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture(scope="module", params=[2, 4])
def job(request, folder):
    return torchrun(request.param, pipeline_ranks.__file__, folder)


@pytest.mark.parametrize("check", [own.__name__ for own in pipeline_ranks.CHECKS])
def test_on_every_rank(job, check):
    assert f"passed {check}" in job.stdout, job.stderr[-6000:]


@pytest.fixture(scope="module")
def plan(folder):
    options = "--length", 24, "--budget", 0.2, "-o", folder / "profile.csv"
    rows = in_process("pipeline", "profile", folder / "llama", *options)["layers"]
    assert [row["layer"] for row in rows] == ["embedding", *(f"block_{n}" for n in range(4)), "head"]
    assert rows[1]["state_bytes"] == 16 * sum(
        own.numel() for own in load(folder / "llama").model.layers[0].parameters()
    )
    assert (
        rows[1]["output_bytes"]
        == 2 * 24 * 32 * 4
        < rows[1]["activation_bytes"]
        < rows[-1]["activation_bytes"]
    )
    options = "--ranks", 2, "--microbatches", 3, "--budget", 0.3, "-o", folder / "plan.json"
    assert all(in_process("pipeline", "plan", folder / "profile.csv", *options)["order"])
    return folder / "plan.json"


def test_a_dead_rank_ends_the_job_and_a_resumed_one_matches_finetune(folder, plan, tmp_path):
    line = "-m", "intarsia", "pipeline", "train", folder / "llama", folder / "data.jsonl", "--plan", plan
    line += ("-o", tmp_path / "out", *RUN)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    # Without torchrun, which would end the other rank itself.
    first, second = (
        subprocess.Popen(
            [sys.executable, *map(str, line), "--steps", "10000"],
            env=os.environ | LOOPBACK | meeting | {"RANK": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    )
    with first, second:
        try:
            next(said for said in first.stderr if "Step 3 of" in said)
            second.kill()
            said = first.stderr.read()
            assert first.wait() == 1 and "has died or stalled" in said and "Traceback" not in said, said
        finally:
            first.kill(), second.kill()
    done = torchrun(2, *line, "--resume", "--json", "--report", tmp_path / "run.html")
    assert done.returncode == 0 and "Resuming from" in done.stderr, done.stderr
    options = "-o", tmp_path / "alone", *RUN, "--accumulate", 3, "--memory", "8GiB"
    alone = in_process("finetune", folder / "llama", folder / "data.jsonl", *options)
    assert json.loads(done.stdout)["losses"] == pytest.approx(alone["losses"], rel=1e-4)
    assert_same_change(load(tmp_path / "out"), load(tmp_path / "alone"), load(folder / "llama"))
    assert "held out" in (tmp_path / "run.html").read_text()


def test_a_trainer_on_one_rank_outlives_a_bad_batch_and_refuses_a_lossy_checkpoint(tmp_path):
    plan = {"stages": [{"layers": [0, 1], "device": 0}], "order": [["0F0", "0B0"]]}
    layers, x = [torch.nn.Linear(8, 8).double()], torch.randn(4, 8).double()
    with intarsia.PipelineTrainer(layers, plan, loss_fn=torch.nn.functional.mse_loss) as trainer:
        with pytest.raises(RuntimeError, match="shapes"):
            trainer.step([(x[:, :5], x)])
        wanted = torch.nn.functional.mse_loss(layers[0](x), x).item()
        assert trainer.step([(x, x)]) == pytest.approx(wanted)
        with pytest.raises(intarsia.IntarsiaError, match="holds weights in fp32"):
            trainer.save_checkpoint(tmp_path)


def test_a_sequence_of_modules_is_profiled(tmp_path):
    (tmp_path / "chain.py").write_text(
        "import torch\ndef make():\n"
        "    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh()), (torch.ones(4, 8),)\n"
    )
    linear, tanh = in_process("pipeline", "profile", f"{tmp_path}/chain.py:make", "--budget", 0)["layers"]
    assert (linear["activation_bytes"], linear["state_bytes"], tanh["state_bytes"]) == (
        4 * 8 * 4,
        16 * 9 * 16,
        0,
    )


def test_a_pipeline_takes_examples_whole_or_refuses_them(tmp_path):
    model = saved_lm(tmp_path / "model", max_position_embeddings=800)
    rows = "".join(f"{name},1,1,1\n" for name in ("embedding", "block_0", "block_1", "head"))
    (profile := tmp_path / "profile.csv").write_text(f"layer,f_ms,input_grad_ms,weight_grad_ms\n{rows}")
    planning = "pipeline", "plan", profile, "--ranks", 1, "--microbatches", 1, "--budget", 0.1
    with pytest.raises(intarsia.IntarsiaError, match="are one file"):
        in_process(*planning, "-o", tmp_path / "plan.json", "--trace", tmp_path / "plan.json")
    in_process(*planning, "-o", tmp_path / "plan.json")
    data = tmp_path / "a.jsonl"
    line = "pipeline", "train", model, data, "--plan", tmp_path / "plan.json"
    data.write_text(json.dumps({"prompt": "p" * 900, "completion": "ok"}))
    with pytest.raises(intarsia.IntarsiaError, match="line 1 is 903 tokens long"):
        in_process(*line, "-o", tmp_path / "out")
    data.write_text(json.dumps({"prompt": "p" * 697, "completion": "ok"}))
    facts = in_process(*line, "-o", tmp_path / "out")
    alone = in_process("finetune", model, data, "-o", tmp_path / "alone", "--memory", "8GiB")
    assert facts["length"] == 700 and facts["losses"] == pytest.approx(alone["losses"], rel=1e-4)
    assert "profile had --length 700" in facts["notes"][0]
