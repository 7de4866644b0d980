"""`intarsia finetune`: its data, its budget, and what a kill or a full disk leaves."""

import contextlib
import json
import math
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import command, command_json, eventually, in_process
from safetensors.torch import load_file
from training import byte_tokenizer, load, make_steps, saved_lm

import intarsia
from intarsia.training.corpus import Corpus, Sampler
from intarsia.training.records import Pair, Text, read_records

DATA = Path(__file__).parents[1] / "data"
RUN = ("--steps", 40, "--length", 32, "--lr", 3e-3, "--schedule", "cosine", "--warmup", 3, "--accumulate", 2)
RUN += ("--max-grad-norm", 1, "--eval-fraction", 0.1, "--checkpoint-every", 2, "--memory", "8GiB")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """GPT-2 has dropout, which a resumed run must draw as if it had never stopped."""
    folder = tmp_path_factory.mktemp("finetune")
    torch.manual_seed(0)
    saved_lm(folder / "model", "gpt2")
    (folder / "data.txt").write_text("".join(f"{n} and {n} make {2 * n}.\n" for n in range(200)))
    return folder


def finetune(folder, output, *options):
    return "finetune", folder / "model", folder / "data.txt", "-o", output, *options


@pytest.fixture(scope="module")
def finished(folder):
    pages = "--report", folder / "run.html", "--trace", folder / "trace.json"
    return in_process(*finetune(folder, folder / "whole", *RUN, *pages))


def assert_same_run(folder, finished, facts):
    assert facts["losses"] == finished["losses"] and facts["eval_losses"] == finished["eval_losses"]
    saved = (load_file(Path(own["output"], "model.safetensors")) for own in (facts, finished))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_a_run_learns_and_reports(folder, finished):
    before, after = (own["loss"] for own in finished["eval_losses"])
    assert after < 0.6 * before and len(finished["losses"]) == 40
    ids = byte_tokenizer()("7 and 7 make 14.\n8 and 8 make", return_tensors="pt").input_ids
    assert load(folder / "whole")(ids, labels=ids).loss < 0.7 * load(folder / "model")(ids, labels=ids).loss
    assert [path.name for path in (folder / "whole").glob("checkpoint-*")] == ["checkpoint-20-step-40"]
    assert (folder / "whole/tokenizer.json").exists()
    assert all(word in (folder / "run.html").read_text() for word in ("<svg", "held out", "write-back"))
    kinds = {event.get("cat") for event in json.loads((folder / "trace.json").read_text())["traceEvents"]}
    assert kinds >= {"forward", "backward", "load", "update"}


def test_a_killed_run_resumes_as_if_nothing_had_happened(folder, finished, tmp_path):
    source = {path: path.read_bytes() for path in (folder / "model").iterdir()}
    line = [sys.executable, "-m", "intarsia", *map(str, finetune(folder, tmp_path, *RUN))]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        eventually(lambda: any(tmp_path.glob("checkpoint-*")))
        while not (tmp_path / ".unfinished-checkpoint").exists() and process.poll() is None:
            pass
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert_same_run(folder, finished, in_process(*finetune(folder, tmp_path, *RUN, "--resume")))
    assert source == {path: path.read_bytes() for path in (folder / "model").iterdir()}


def test_a_full_disk_leaves_the_last_checkpoint(folder, tmp_path):
    options = "--length", 32, "--lr", 3e-3, "--memory", "8GiB", "--resume"
    whole = in_process(*finetune(folder, tmp_path / "whole", *options, "--steps", 6))
    in_process(*finetune(folder, tmp_path / "cut", *options, "--steps", 2))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, usual[1]))
    try:
        with pytest.raises(intarsia.IntarsiaError, match="checkpoint-1-step-2 is intact"):
            in_process(*finetune(folder, tmp_path / "cut", *options, "--steps", 6))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert_same_run(folder, whole, in_process(*finetune(folder, tmp_path / "cut", *options, "--steps", 6)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ((), "holds a model or a run"),
        (("--resume", "--lr", 1), "has --lr 0.003"),
        (("--resume", "--steps", 3), "at step 40"),
        (("--resume", "--lora-rank", 2), "--lora-rank unset"),
        (("--resume", "--schedule", "cosin"), "Did you mean 'cosine'"),
    ],
)
def test_a_finished_run_is_never_overwritten_by_another(folder, finished, options, reason):
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        in_process(*finetune(folder, folder / "whole", *RUN, *options))


def test_a_disk_that_is_too_small_is_refused_before_any_work(folder, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(intarsia.IntarsiaError, match=r"has 97\.7 KiB free, and needs"):
        in_process(*finetune(folder, tmp_path / "out", *RUN))
    assert not (tmp_path / "out").exists()


def test_the_peak_keeps_to_the_budget_and_to_the_prediction(folder, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 16_000}
    saved_lm(tmp_path / "model", **sizes)
    line = (
        "finetune",
        tmp_path / "model",
        folder / "data.txt",
        "-o",
        tmp_path / "out",
        "--length",
        128,
        "--steps",
        2,
    )
    refused = command(*line, "--memory", "100MiB")
    assert refused.returncode == 1 and "Traceback" not in refused.stderr and not (tmp_path / "out").exists()
    budget = (int(refused.stderr.split("at least ")[1].split("MiB")[0]) + 100) * 2**20
    predicted = command_json(*line, "--memory", budget, "--dry-run")
    assert predicted["figures"] == "estimated" and predicted["predicted_step_s"] > 0
    assert predicted["state_bytes"]["disk"] > 2**29 and not (tmp_path / "out").exists()
    peak = command_json(*line, "--memory", budget, "--checkpoint-every", 0)["peak_bytes"]
    assert peak <= budget and 0.95 <= predicted["predicted_peak_bytes"] / peak <= 1.15


def long_pairs(path, *lengths):
    """A byte is a token, and the end token is one more."""
    path.write_text(lines(*({"prompt": "p" * (length - 3), "completion": "ok"} for length in lengths)))
    return path


def test_examples_keep_their_own_length_by_default(tmp_path):
    model = saved_lm(tmp_path / "model", max_position_embeddings=800)
    data = long_pairs(tmp_path / "a.jsonl", 700, 20)
    facts = in_process("finetune", model, data, "-o", tmp_path / "out", "--memory", "8GiB")
    assert (facts["examples"], facts["length"]) == (2, 700)
    plain, losses = load(model), []
    for length in (700, 20):
        ids = torch.tensor([[*byte_tokenizer()("p" * (length - 3) + "ok").input_ids, 2]])
        losses.append(torch.nn.functional.cross_entropy(plain(ids).logits[0, -4:-1], ids[0, -3:]).item())
    assert facts["losses"] == pytest.approx([sum(losses) / 2], rel=1e-4)
    line = "finetune", model, data, "-o", tmp_path / "out", "--memory", "8GiB", "--resume", "--steps", 2
    with pytest.raises(intarsia.IntarsiaError, match="--length unset"):
        in_process(*line, "--length", 512)
    assert in_process(*line)["length"] == 700


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_example_that_the_model_cannot_take_is_cut_only_on_request(tmp_path, family):
    short, long = long_pairs(tmp_path / "short.jsonl", 256), long_pairs(tmp_path / "long.jsonl", 20, 257)
    line = "finetune", saved_lm(tmp_path / "model", family), "-o", tmp_path / "out", "--memory", "8GiB"
    for data in ([long], [short, "--eval-data", long]):
        with pytest.raises(
            intarsia.IntarsiaError, match=r"long\.jsonl, line 3 is 257 tokens .* --length 256"
        ):
            in_process(*line, *data)
    assert not (tmp_path / "out").exists()
    assert any("Cut 1 example" in note for note in in_process(*line, long, "--length", 256)["notes"])


def test_a_run_that_cut_at_512_resumes_so_without_the_flag(tmp_path):
    model = saved_lm(tmp_path / "model", max_position_embeddings=800)
    texts = [{"text": "word " * count} for count in (130, 7, 60, 90)]
    (data := tmp_path / "a.jsonl").write_text(lines(*texts, {"prompt": "p", "completion": "c" * 600}))
    line = "finetune", model, data, "--memory", "8GiB", "--batch", 1, "--lr", 1e-3, "--resume"
    whole = in_process(*line, "-o", tmp_path / "whole", "--length", 512, "--steps", 3)
    in_process(*line, "-o", tmp_path / "cut", "--length", 512, "--steps", 1)
    assert_same_run(tmp_path, whole, in_process(*line, "-o", tmp_path / "cut", "--steps", 3))


def test_documents_stay_whole_where_the_model_takes_them(tmp_path):
    texts = ["a" * 300, "b" * 100, "c" * 300, "d" * 700, "e" * 1100]
    (path := tmp_path / "a.jsonl").write_text(lines(*({"text": text} for text in texts)))
    with contextlib.closing(Corpus(path, tokenizer := byte_tokenizer(), None, 700, 800)) as corpus:
        rows = [tokenizer.decode(corpus.batch([index])["input_ids"][0]) for index in range(len(corpus))]
    a, b, c, d, _ = ended = [f"{text}</s>" for text in texts]
    assert rows[:4] == [a + b, c, d, "e" * 512] and "".join(rows) == "".join(ended)


def test_no_weights_are_written_over(folder, tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    for options in ((), ("--resume",)):
        with pytest.raises(intarsia.IntarsiaError, match="holds a model"):
            in_process(*finetune(folder, tmp_path, *RUN, *options))
    with pytest.raises(intarsia.IntarsiaError, match="over the trained model"):
        in_process(*finetune(folder, tmp_path / "out", *RUN, "--trace", tmp_path / "out/config.json"))
    assert (tmp_path / "model.safetensors").read_text() == "mine"


def test_a_checkpoint_of_format_1_resumes():
    with intarsia.StreamingTrainer(DATA / "training_1/model", lr=1e-2) as trainer:
        trainer.load_checkpoint(DATA / "training_1")
        losses = [trainer.step(batches) for batches in make_steps(4)[trainer.steps :]]
    with intarsia.StreamingTrainer(DATA / "training_1/model", lr=1e-2) as trainer:
        assert losses == pytest.approx([trainer.step(batches) for batches in make_steps(4)][2:], rel=1e-5)


def learnt(path, text, length=200, tokenizer=None, encoding="utf-8"):
    """Each example's text, and the part of it that the loss is on."""
    path.write_bytes(text.encode(encoding))
    tokenizer = tokenizer or byte_tokenizer()
    corpus = Corpus(path, tokenizer, length, 700)
    batches = [corpus.batch([index]) for index in range(len(corpus))]
    corpus.close()
    return [
        (tokenizer.decode(own["input_ids"][0]), tokenizer.decode(own["labels"][own["labels"] >= 0]))
        for own in batches
    ]


def lines(*records):
    return "".join(f"{json.dumps(record)}\r\n\r\n" for record in records)


def chat(*turns):
    return {
        "messages": [{"role": ("user", "assistant")[n % 2], "content": own} for n, own in enumerate(turns)]
    }


def test_the_loss_is_on_the_answers(tmp_path):
    records = [
        {"Prompt": "2+2=", "completion": " vier ü", "id": 7},
        chat("Hi", "Hi", "Why?", "So."),
        chat("Alone"),
    ]
    assert learnt(tmp_path / "a.jsonl", lines(*records), encoding="utf-16") == [
        ("2+2= vier ü</s>", " vier ü</s>"),
        (
            "<s>user\nHi</s>\n<s>assistant\nHi</s>\n<s>user\nWhy?</s>\n<s>assistant\nSo.</s>\n",
            "Hi</s>So.</s>",
        ),
    ]
    *prompt, last = records[1]["messages"]
    assert learnt(tmp_path / "b.jsonl", lines({"prompt": prompt, "completion": [last]}))[0][1] == "So.</s>"


def test_answers_are_found_where_a_template_rewrites_earlier_turns(tmp_path):
    template = (
        "{% for m in messages %}<s>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}Hm. {% endif %}"
        "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )
    ((_, answers),) = learnt(
        tmp_path / "a.jsonl", lines(chat("A", "A", "B", "C")), tokenizer=byte_tokenizer(template)
    )
    assert answers == "A</s>Hm. C</s>"


def test_text_is_packed_and_nothing_of_it_is_lost(tmp_path):
    text = "".join(f"Line {n}: ünï\n\n  indented\n" for n in range(4000))
    blocks = learnt(
        tmp_path / "a.txt", text.replace("ünï", "uni").replace("\n", "\r\n"), 501, encoding="utf-8-sig"
    )
    assert "".join(own for own, _ in blocks) == text.replace("ünï", "uni") + "</s>"
    assert {len(own) for own, _ in blocks[:-1]} == {501}
    assert learnt(tmp_path / "b.json", json.dumps([{"text": "ab"}, {"text": "c"}], indent=2)) == [
        ("ab</s>c</s>",) * 2
    ]


def test_a_text_on_one_line_is_read_in_pieces(tmp_path):
    (path := tmp_path / "line.txt").write_text(text := "some words " * 400_000)
    pieces = [own.text for _, own in read_records(path)]
    assert "".join(pieces) == text and max(map(len, pieces)) < len(text) / 2


def test_cells_of_a_table_stay_as_they_are(tmp_path):
    long = "x" * 200_000
    (path := tmp_path / "a.csv").write_text(
        f'Title\n\nPROMPT;Completion\n# Heading;" a;\n""b"""\n;\n=1+1;{long}\n'
    )
    assert [own for _, own in read_records(path)] == [Pair("# Heading", ' a;\n"b"'), Pair("=1+1", long)]
    path.write_text('text\n"One, two"\nThree\n')
    assert [own for _, own in read_records(path)] == [Text("One, two"), Text("Three")]


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2: this is not JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1: expected text, or .* found 'body'"),
        ("a.jsonl", '{"text": ["a"]}', "must be text"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "role and content"),
        ("a.jsonl", json.dumps({"prompt": "p" * 300, "completion": "c"}), "within --length"),
        ("a.csv", "a,b\n1,2", "no header"),
        ("a.csv", "prompt,completion\nOne, two,three", "more cells"),
        ("a.txt", "\n\n", "nothing to learn"),
        ("a.txt", "a\nb\0", "line 2: this is not Unicode"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, name, text, reason):
    with pytest.raises(intarsia.IntarsiaError, match=reason):
        learnt(tmp_path / name, text)


def test_every_epoch_takes_each_example_once():
    taken = [index for step in range(math.lcm(7, 3) // 3) for index in Sampler(range(7), 5).take(step, 3)]
    epochs = [taken[start : start + 7] for start in (0, 7, 14)]
    assert all(sorted(own) == [*range(7)] for own in epochs) and epochs[0] != epochs[1]
