"""`intarsia run` on many inputs: each gets the answer that it has alone, in its own place."""

import contextlib
import io
import json
import logging
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import assert_same, in_process, tiny_bert, word_tokenizer
from PIL import Image

import intarsia
from intarsia import IntarsiaError, cli, progress
from intarsia.api import predictions
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.results import json_line
from intarsia.cli.run import run
from intarsia.hf.processor import Processor
from intarsia.inputs.arrays import to_array, to_tensor
from intarsia.inputs.items import Item
from intarsia.inputs.tensor_files import read_tensors, write_tensors

WORDS = np.array(["one", "two", "three"])
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, 1 + n * 7 % 11)) for n in range(100)]
QUICK = ("--backends", "eager", "--budget", 1000)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """It has an output for each token, and fails on the word "query", which lies beyond its table."""
    folder = tmp_path_factory.mktemp("bert")
    model, tokenizer = tiny_bert(layers=1, vocab_size=8, initializer_range=0.3), word_tokenizer()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    (folder / "pairs.csv").write_text("a,b\none,two three\ntwo two,one\nthree,one\n")
    samples = "--samples", folder / "pairs.csv", "--column", "a", "--column", "b"
    in_process("optimize", folder, "-o", folder / "m", *samples, *QUICK)
    return folder / "m", lambda *texts: dict(model(**tokenizer(*texts, return_tensors="pt")))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tensors_of(prediction):
    return {name: to_tensor(array) for name, array in prediction.tensors.items()}


def arrays_of(tensors):
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def outputs_of(result):
    return {name: torch.tensor(values) for name, values in result["outputs"].items()}


@pytest.mark.parametrize("pads", [True, False])
def test_inputs_run_in_batches_and_are_read_only_a_window_ahead(bert, monkeypatch, pads):
    monkeypatch.setattr(predictions, "_WINDOW_ITEMS", 64)
    monkeypatch.setattr(Processor, "pads", pads)
    fast, items = intarsia.load(bert[0]), iter([Item(text, "text", text) for text in TEXTS])
    outcomes = predictions.predict(ModuleRunner(fast), items)
    for count, (text, prediction) in enumerate(zip(TEXTS, outcomes, strict=True)):
        assert_same(tensors_of(prediction), bert[1](text), 1e-5)
        assert len(TEXTS) - items.__length_hint__() <= count + 64
    assert fast.stats["optimized_calls"] <= (5 if pads else 23)


def test_large_results_make_the_window_small(bert, monkeypatch):
    monkeypatch.setattr(predictions, "_WINDOW_BYTES", 10_000)
    items = iter([Item(text, "text", text) for text in TEXTS])
    for count, _ in enumerate(predictions.predict(ModuleRunner(intarsia.load(bert[0])), items)):
        assert len(TEXTS) - items.__length_hint__() <= count + 12


def test_progress_gives_the_count_and_the_rate(monkeypatch, caplog):
    monkeypatch.setattr(progress, "time", Mock(monotonic=Mock(side_effect=[100, 100, 101, 104])))
    with caplog.at_level(logging.INFO, "intarsia"):
        meter = progress.Meter("inputs")
        for count in (1, 2000, 2000):
            meter.add(count)
    assert caplog.messages == ["4,001 inputs done, 1,000 a second"]


def test_pairs_from_the_pipe_become_json_lines(bert, tmp_path, monkeypatch):
    pairs = [*zip(TEXTS[:9], TEXTS[9:], strict=False), ("one\u2028", "two " * 99)]
    piped = "\n".join(json.dumps({"b": second, "a": first}) for first, second in pairs)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    report = in_process("run", bert[0], "-", "--column", "a", "--column", "b", "-o", tmp_path / "out.jsonl")
    results = lines_of(tmp_path / "out.jsonl")
    assert (report["inputs"], [tuple(result["input"]) for result in results]) == (10, pairs)
    assert_same(list(map(outputs_of, results[:9])), [bert[1](*pair) for pair in pairs[:9]], 1e-5)
    assert results[9]["shapes"]["last_hidden_state"] == [1, 64, 32]


def test_bad_rows_are_named_and_lose_no_other(bert, tmp_path, monkeypatch, capsys):
    lines = [json.dumps({"text": text}) for text in TEXTS[:40]]
    lines[0], lines[17] = "{broken", json.dumps({"text": "one query"})
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    good = [number for number in range(40) if number not in (0, 17)]
    expected = [bert[1](TEXTS[number]) for number in good]

    with pytest.raises(IntarsiaError, match=r"2 of 40 inputs failed.*out\.jsonl.*line 1: this is not JSON"):
        in_process("run", bert[0], source, "-o", tmp_path / "out.jsonl")
    results, said = lines_of(tmp_path / "out.jsonl"), capsys.readouterr().err
    assert [number for number, result in enumerate(results) if "error" not in result] == good
    assert_same([outputs_of(results[number]) for number in good], expected, 1e-5)
    assert "line 18" in results[17]["error"] and all(results[n]["error"] in said for n in (0, 17))

    arguments = "run", bert[0], source, "-o", tmp_path / "out.npz", "--json"
    monkeypatch.setattr(sys, "argv", ["intarsia", *map(str, arguments)])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    logging.disable(logging.NOTSET)
    report, arrays = json.loads(capsys.readouterr().out), read_tensors(tmp_path / "out.partial.npz")
    assert (len(report["results"]), report["failed"], (tmp_path / "out.npz").exists()) == (40, 2, False)
    assert arrays["pooler_output"][[0, 17]].isnan().all() and "last_hidden_state.17" not in arrays
    assert_same(arrays["pooler_output"][good], torch.cat([row["pooler_output"] for row in expected]), 1e-5)
    assert_same(arrays["last_hidden_state.39"], expected[-1]["last_hidden_state"], 1e-5)


@pytest.mark.parametrize("name", ["out.jsonl", "out.npz"])
def test_an_earlier_output_outlives_a_run_that_is_interrupted_or_fails_whole(
    bert, tmp_path, monkeypatch, name
):
    (output := tmp_path / name).write_text("earlier")
    with pytest.raises(IntarsiaError, match="All 2 inputs failed"):
        in_process("run", bert[0], "query", "query one", "-o", output)
    batches = iter([predictions.Predictor._run, Mock(side_effect=KeyboardInterrupt)])
    monkeypatch.setattr(predictions.Predictor, "_run", lambda *arguments: next(batches)(*arguments))
    with contextlib.suppress(json.JSONDecodeError, KeyboardInterrupt):
        in_process("run", bert[0], "one", "two", "-o", output)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "earlier")]


def test_results_never_replace_their_inputs(bert, tmp_path, monkeypatch):
    (path := tmp_path / "in.jsonl").write_text('{"text": "one"}')
    (tmp_path / "cat.0.png").touch()
    np.save(tmp_path / "ids.npy", [[2, 5, 3]])
    for arguments in (
        [path, "-o", path],
        [tmp_path, "--column", "text", "-o", path],
        [tmp_path, "-o", tmp_path / "cat.png"],
        ["-", "-o", path],
        [tmp_path / "ids.npy", "-o", tmp_path / "ids.npy"],
    ):
        with path.open() as stdin, pytest.raises(IntarsiaError, match="is an input"):
            monkeypatch.setattr(sys, "stdin", stdin)
            in_process("run", bert[0], *arguments)


def test_a_partial_result_replaces_no_file(bert, tmp_path):
    (tmp_path / "out.partial.npy").write_text("earlier")
    with pytest.raises(IntarsiaError, match=r"results are in \S+out\.partial\.2\.npy"):
        in_process("run", bert[0], "one", "query", "-o", tmp_path / "out.npy")
    assert (tmp_path / "out.partial.npy").read_text() == "earlier"
    assert np.isnan(np.load(tmp_path / "out.partial.2.npy")).all((1, 2)).tolist() == [False, True]


def test_a_word_that_names_a_folder_is_a_text_with_a_warning(bert, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one").mkdir()
    (tmp_path / "one" / "a.txt").write_text("two")
    for argument, text in (("one", "one"), ("one/", "two")):
        assert [result["input"] for result in in_process("run", bert[0], argument)["results"]] == [text]
        assert ("For the folder of that name, write one/." in capsys.readouterr().err) == (text == "one")


def test_a_picture_for_a_model_of_texts_is_called_one(bert, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "p.png")
    with pytest.raises(IntarsiaError, match=r"takes texts, but '\S+p\.png' is a picture\.$"):
        in_process("run", bert[0], tmp_path / "p.png")


def test_the_file_is_written_even_if_the_reader_of_stdout_leaves(bert, tmp_path):
    closed = Mock(write=Mock(side_effect=BrokenPipeError), isatty=lambda: False)
    with contextlib.redirect_stdout(closed), pytest.raises(BrokenPipeError):
        run(bert[0], TEXTS[:3], tmp_path / "out.npz")
    logging.disable(logging.NOTSET)
    assert len(read_tensors(tmp_path / "out.npz")["pooler_output"]) == 3


def test_a_tensor_files_outputs_keep_all_their_rows():
    outputs = {"embedding": torch.arange(6.0).view(3, 2), "norm": torch.ones(3)}
    line = json_line(
        predictions.Prediction(Item("x.npy", "tensors", ()), arrays_of(outputs), {}, False), True
    )
    assert_same(outputs_of(json.loads(line)), outputs)


def test_texts_are_not_padded_if_their_tokenizer_gives_no_mask(bert):
    predictor = predictions.Predictor(runner := ModuleRunner(intarsia.load(bert[0])))
    runner.processor.tokenizer.model_input_names = ["input_ids", "token_type_ids"]
    outcomes = predictor.run_window([Item(text, "text", text) for text in TEXTS[:5]], progress.Meter("texts"))
    assert_same(list(map(tensors_of, outcomes)), list(map(bert[1], TEXTS[:5])), 1e-5)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt"])
def test_streamed_tensors_are_what_the_libraries_read(tmp_path, suffix):
    def result(n):
        flags, halves = torch.full((n, 3), n % 2 == 0), torch.arange(2.0 * n).view(2, n).T.bfloat16()
        return {"flags": flags, "halves": halves, "count": torch.tensor(n), "none": torch.ones(n, 0)}

    results = [result(n) for n in (1, 300_000, 2)]
    expected = {name: torch.cat([torch.atleast_1d(row[name]) for row in results]) for name in results[0]}
    if suffix in (".npy", ".npz"):
        expected["halves"] = expected["halves"].float()
    found = read_tensors(write_tensors(tmp_path / f"out{suffix}", map(arrays_of, results)))
    assert_same(
        *(
            (found, (expected["flags"],))
            if suffix == ".npy"
            else (sorted(found.items()), sorted(expected.items()))
        )
    )
