"""Rerankers, sparse encoders and question answering, against their libraries' own answers."""

import itertools

import pytest
import torch
import transformers
from families import optimized, results
from helpers import assert_same, optimize, reloaded, tiny_bert, word_tokenizer
from sentence_transformers import CrossEncoder, SparseEncoder

import intarsia
from intarsia import cli
from intarsia.hf.answers import find_answer
from intarsia.hf.processor import Processor

DOCUMENTS = ["two", "one two three two one query", "three " * 40]
PAIRS = [("one query", document) for document in DOCUMENTS]


def folder_of(model, folder):
    for part in (model, word_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def ranker_in(folder, **options):
    model = tiny_bert("BertForSequenceClassification", 1, num_labels=1, initializer_range=0.3)
    return CrossEncoder(folder_of(model, folder), local_files_only=True, **options)


def test_a_cross_encoder_predicts_and_ranks_as_before(tmp_path):
    ranker = ranker_in(tmp_path / "bare")
    fast = optimize(ranker, PAIRS[1], samples=[list(PAIRS[0])], on="eager")
    expected = ranker.predict(PAIRS, convert_to_tensor=True)
    for each in (fast, reloaded(fast, tmp_path, model=ranker)):
        assert_same(each.predict(PAIRS, convert_to_tensor=True), expected, 1e-5)
        ranked = each.rank("one query", DOCUMENTS)
        assert [row["corpus_id"] for row in ranked] == expected.argsort(descending=True).tolist()
        assert isinstance(each, CrossEncoder) and each.stats == {"optimized_calls": 2, "fallbacks": 0}
    found = results(tmp_path / "model.intarsia", "one query", *DOCUMENTS)
    assert [row["score"] for row in found] == pytest.approx(expected.tolist(), abs=1e-5)
    with pytest.raises(intarsia.IntarsiaError, match="takes pairs"):
        optimize(ranker, samples=DOCUMENTS)


def test_a_reranker_keeps_its_activation_and_takes_pairs_in_each_form(tmp_path):
    ranker = ranker_in(tmp_path / "bare", activation_fn=torch.nn.Tanh())
    ranker.save(str(tmp_path / "ranker"), create_model_card=False)
    (lines := tmp_path / "pairs.txt").write_text("".join(f"{q}\t{d}\n" for q, d in PAIRS))
    (table := tmp_path / "pairs.tsv").write_text(f"q\td\n{lines.read_text()}")
    (documents := tmp_path / "documents.txt").write_text("\n".join(DOCUMENTS))
    columns = ["--column", "q", "--column", "d"]
    path = optimized(tmp_path / "ranker", flags=["--samples", table, *columns])
    for arguments in ([lines], [table, *columns], ["one query", documents]):
        scores = [row["score"] for row in results(path, *arguments)]
        assert scores == pytest.approx(ranker.predict(PAIRS).tolist(), abs=1e-5)
    with pytest.raises(intarsia.IntarsiaError, match="takes pairs"):
        results(path, "one query")


def test_a_sparse_encoder_encodes_as_before(tmp_path):
    folder = folder_of(tiny_bert("BertForMaskedLM", 1), tmp_path / "bare")
    encoder = SparseEncoder(folder, local_files_only=True)
    fast, texts = optimize(encoder, samples=DOCUMENTS[:2], on="eager"), [*DOCUMENTS, *["one"] * 20]
    for each in (fast, reloaded(fast, tmp_path, model=encoder)):
        assert_same(each.encode_document(texts).to_dense(), encoder.encode(texts).to_dense(), 1e-5)
        assert each.stats == {"optimized_calls": 1, "fallbacks": 0}


def test_an_answer_is_the_best_span_of_any_window(tmp_path, capsys):
    model, tokenizer = tiny_bert("BertForQuestionAnswering", 1, initializer_range=0.3), word_tokenizer()
    path = optimized(tmp_path / "reader", model, tokenizer)

    @torch.no_grad()
    def best(words):
        output = model(**tokenizer("query", " ".join(words), return_tensors="pt"))
        starts, ends = output.start_logits[0], output.end_logits[0]
        spans = itertools.combinations_with_replacement(range(3, 3 + len(words)), 2)
        logit, first, last = max((float(starts[a] + ends[b]), a, b) for a, b in spans if b - a < 30)
        counted = [0, *range(3, 3 + len(words))]
        score = starts[counted].softmax(0)[first - 2] * ends[counted].softmax(0)[last - 2]
        return logit, " ".join(words[first - 3 : last - 2]), float(score)

    # 60 words fit beside the question, and the windows overlap by half.
    short, long = DOCUMENTS[1].split(), ["one"] * 60 + DOCUMENTS[1].split() * 5
    expected = [best(short), max(best(long[:60]), best(long[30:]))]
    assert expected[1] != best(long[:60])
    found = results(path, "query", " ".join(short), " ".join(long))
    for row, (_, text, score) in zip(found, expected, strict=True):
        assert (row["answer"], row["score"]) == (text, pytest.approx(score, rel=1e-4))
        assert row["input"][1][row["start"] : row["end"]] == text
    assert "longer than" not in capsys.readouterr().err
    cli.app(["run", str(path), "query", " ".join(short)], standalone_mode=False)
    assert f"{expected[0][2]:.4f}  {expected[0][1]!r}" in capsys.readouterr().out


def test_no_answer_counts_in_the_score_if_its_token_has_the_id_0():
    words = ["[CLS]", "[PAD]", "[UNK]", "[SEP]", "[MASK]", "one"]
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)})
    outputs = dict.fromkeys(("start_logits", "end_logits"), torch.zeros(1, 5).numpy())
    processor = Processor("text", tokenizer, tokenizer, {"max_length": 64})
    assert find_answer(processor, ("one", "one"), outputs, None)["score"] == pytest.approx(1 / 4)
