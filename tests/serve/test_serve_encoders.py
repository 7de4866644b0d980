"""Embedding models, rerankers and classifiers behind `intarsia serve`, against their libraries' answers."""

import asyncio
import base64
import json
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import numpy as np
import openai
import pytest
import torch
import transformers
from clocks import Priced
from helpers import command, eventually, in_process, tiny_bert, word_tokenizer
from huggingface_hub import InferenceClient
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from servers import Served

from intarsia.api.quick_start import open_runner
from intarsia.errors import InputError
from intarsia.serve.encoder import Encoder
from intarsia.serve.models import kept_artifact
from intarsia.serve.readers import LibraryReader
from intarsia.timing import timed_by

WORDS = ["one", "two", "three", "query", "潮"]


def text(length, seed=0):
    return " ".join(random.Random(f"{seed} {length}").choices(WORDS, k=length))


TEXTS, LONG = [text(length) for length in (1, 9, 3, 62, 20)], text(150)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The embedding model has a build in the cache, and the others run as loaded modules."""
    folder = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    sure = {"initializer_range": 0.3}
    bare = {
        "body": tiny_bert(layers=1, **sure),
        "ranker": tiny_bert("BertForSequenceClassification", 1, num_labels=1, **sure),
        "moods": tiny_bert("BertForSequenceClassification", 1, id2label=dict(enumerate("abc")), **sure),
    }
    for name, model in bare.items():
        for part in (model, word_tokenizer()):
            part.save_pretrained(folder / name)
    parts = (
        modules.Transformer(str(folder / "body")),
        modules.Pooling(32, include_prompt=False),
        modules.Normalize(),
    )
    embedder = SentenceTransformer(modules=parts, prompts={"query": "query two "})
    ranker = CrossEncoder(str(folder / "ranker"), local_files_only=True, activation_fn=torch.nn.Identity())
    embedder.save(str(folder / "embedder"), create_model_card=False)
    ranker.save(str(folder / "ranker"), create_model_card=False)
    (samples := folder / "samples.txt").write_text("\n".join(TEXTS))
    with timed_by(Priced()):
        for name, backend in (("embedder", "native"), ("ranker", "eager"), ("moods", "eager")):
            options = ["--backends", backend, "--tolerance", 1e-5, "--budget", 600]
            options += [] if name == "ranker" else ["--samples", samples]
            in_process("optimize", folder / name, "-o", folder / f"{name}.intarsia", *options)
    moods = transformers.pipeline("text-classification", str(folder / "moods"), device="cpu", top_k=None)
    return SimpleNamespace(folder=folder, embedder=embedder, ranker=ranker, moods=moods)


@pytest.fixture(scope="module")
def server(made):
    paths = [made.folder / f"{name}.intarsia" for name in ("embedder", "moods", "ranker")]
    with Served(*paths, "--max-batch", 300, "--max-body-bytes", "200kB") as served:
        yield served


def assert_close(actual, expected):
    np.testing.assert_allclose(np.array(actual, np.float32), expected, atol=1e-4)


def test_openais_client_gets_the_librarys_embeddings_in_every_form(made, server):
    def embed(inputs, **options):
        answer = server.openai.embeddings.create(model="embedder", input=inputs, **options)
        assert [row.index for row in answer.data] == list(range(len(answer.data)))
        return [row.embedding for row in answer.data], answer.usage.prompt_tokens

    expected, ids = made.embedder.encode(TEXTS), made.embedder.tokenizer(TEXTS)["input_ids"]
    for inputs, options in [(TEXTS, {}), (TEXTS, {"encoding_format": "float"}), (ids, {})]:
        vectors, tokens = embed(inputs, **options)
        assert_close(vectors, expected)
        assert tokens == sum(map(len, ids))
    (packed,), _ = embed(ids[1], encoding_format="base64")
    assert_close(np.frombuffer(base64.b64decode(packed), "<f4"), expected[1])
    shorter = made.embedder.encode(TEXTS[:1], truncate_dim=5, normalize_embeddings=True)
    assert_close(embed(TEXTS[0], dimensions=5)[0], shorter)
    assert [model.id for model in server.openai.models.list()] == ["embedder", "moods", "ranker"]
    assert openai.OpenAI(base_url=server.url, api_key="none").models.retrieve("moods").id == "moods"
    with pytest.raises(openai.BadRequestError, match="Input 1 has 152 tokens") as refusal:
        embed(["one", LONG])
    assert refusal.value.code == "context_length_exceeded"


def test_the_hubs_client_embeds_compares_and_classifies(made, server):
    for url in (server.url, f"{server.url}/embed"):
        assert_close(InferenceClient(url).feature_extraction(TEXTS), made.embedder.encode(TEXTS))
    client = InferenceClient(base_url=server.url)
    asked = made.embedder.encode(TEXTS[:3], prompt_name="query")
    assert_close(client.feature_extraction(TEXTS[:3], prompt_name="query"), asked)
    assert_close(client.feature_extraction(LONG, truncate=True), made.embedder.encode([LONG]))
    end = made.embedder.encode([" ".join(LONG.split()[-62:])])
    assert_close(client.feature_extraction(LONG, truncate=True, truncation_direction="left"), end)
    end = made.embedder.encode([" ".join(LONG.split()[-60:])], prompt_name="query")
    options = {"truncate": True, "truncation_direction": "left", "prompt_name": "query"}
    assert_close(client.feature_extraction(LONG, **options), end)
    unnormalized = SentenceTransformer(modules=list(made.embedder)[:2]).encode(TEXTS)
    assert_close(client.feature_extraction(TEXTS, normalize=False, dimensions=7), unnormalized[:, :7])
    vectors = made.embedder.encode(TEXTS)
    assert_close(client.sentence_similarity(TEXTS[0], TEXTS[1:]), vectors[1:] @ vectors[0])
    for url in (server.url, f"{server.url}/predict"):
        found, (expected,) = InferenceClient(url).text_classification(TEXTS[1]), made.moods([TEXTS[1]])
        assert [x.label for x in found] == [x["label"] for x in expected]
        assert_close([x.score for x in found], [x["score"] for x in expected])


def test_predict_takes_a_text_a_pair_or_a_batch(made, server):
    one, pair = TEXTS[1], TEXTS[1:3]
    expected = [made.moods([one])[0], made.moods([{"text": pair[0], "text_pair": pair[1]}])[0]]
    apart = [server.post("/predict", inputs=inputs).json() for inputs in (one, pair)]
    for answer in (apart, server.post("/predict", inputs=[[one], pair]).json()):
        for found, wanted in zip(answer, expected, strict=True):
            assert found == [
                {"label": x["label"], "score": pytest.approx(x["score"], abs=1e-4)} for x in wanted
            ]
    for inputs, wanted in ((pair, made.moods(pair)), ({"text": pair[0], "text_pair": pair[1]}, expected[1:])):
        found = server.http.post("/?model=moods", content=json.dumps({"inputs": inputs})).json()
        assert_close([row[0]["score"] for row in found], [row[0]["score"] for row in wanted])
    facts = server.http.get("/info?model=moods").json()
    assert facts["model_type"]["classifier"]["label2id"] == {"a": 0, "b": 1, "c": 2}
    facts = server.http.get("/info").json()
    assert (facts["model_type"], facts["max_input_length"]) == ({"embedding": {"pooling": "mean"}}, 64)


@pytest.mark.parametrize("query", [text(3), text(31), text(40), text(90)])
def test_rerank_cuts_pairs_as_the_library_does_and_only_if_asked(made, server, query):
    documents = [*TEXTS, LONG, text(30), text(31, 1), text(40, 1)]
    logits = made.ranker.predict([(query, document) for document in documents])
    assert server.post("/rerank", query=query, texts=documents).status_code == 422
    for is_raw, scores in ((True, logits), (False, 1 / (1 + np.exp(-logits)))):
        options = {"truncate": True, "raw_scores": is_raw, "return_text": True}
        ranks = server.post("/rerank", query=query, texts=documents, **options).json()
        assert_close([rank["score"] for rank in ranks], np.sort(scores)[::-1])
        assert_close([rank["score"] for rank in ranks], scores[[rank["index"] for rank in ranks]])
        assert [rank["text"] for rank in ranks] == [documents[rank["index"]] for rank in ranks]


def test_coheres_rerank_scores_a_long_document_as_its_best_part(made, server):
    def score(*documents):
        return made.ranker.predict([("query", x) for x in documents], activation_fn=torch.nn.Sigmoid()).max()

    parts = [" ".join(LONG.split()[start : start + 60]) for start in (0, 60, 120)]
    documents, ask = [TEXTS[1], {"text": LONG, "id": 7}, TEXTS[0]], {"model": "ranker", "query": "query"}
    answer = server.post("/v1/rerank", **ask, documents=documents, top_n=2, return_documents=True).json()
    scores = np.array([score(TEXTS[1]), score(*parts), score(TEXTS[0])])
    assert [row["index"] for row in answer["results"]] == np.argsort(-scores)[:2].tolist()
    assert_close([row["relevance_score"] for row in answer["results"]], np.sort(scores)[::-1][:2])
    shown = [{"text": TEXTS[1]}, documents[1], {"text": TEXTS[0]}]
    assert all(row["document"] == shown[row["index"]] for row in answer["results"])
    assert "warnings" not in answer["meta"]
    for path, limit in (
        ("/v1/rerank", {"max_chunks_per_doc": 1}),
        ("/v2/rerank", {"max_tokens_per_doc": 60}),
    ):
        answer = server.post(path, **ask, documents=[LONG], **limit).json()
        assert_close(answer["results"][0]["relevance_score"], score(parts[0]))
        assert "left out: 0" in answer["meta"]["warnings"][0]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", b'{"input": "a"', 400, "not valid JSON"),
        ("/v1/embeddings", b'{"input": "\\ud800"}', 400, "not valid JSON"),
        ("/v1/embeddings", b"[" * 5000, 400, "not valid JSON"),
        ("/v1/embeddings", b"[1]", 400, "JSON object"),
        ("/v1/embeddings", b" " * 200_001, 413, "over 200000 bytes"),
        ("/v1/embeddings", {}, 400, "`input` is missing"),
        ("/v1/embeddings", {"input": ["a", ""]}, 400, "Input 1 is empty"),
        ("/v1/embeddings", {"input": [1, "a"]}, 400, "must be a text"),
        ("/v1/embeddings", {"input": [[2, -1]]}, 400, "outside 0 to 8"),
        ("/v1/embeddings", {"input": ["a"] * 301}, 400, "limit is 300"),
        ("/v1/embeddings", {"input": "a", "dimension": 3}, 400, "Did you mean 'dimensions'"),
        ("/v1/embeddings", {"input": "a", "dimensions": 33}, 400, "the model has 32"),
        ("/v1/embeddings", {"input": "a", "dimensions": True}, 400, "valid integer"),
        ("/v1/embeddings", {"input": "a", "model": "embeder"}, 404, "Did you mean 'embedder'"),
        ("/v1/embeddings", {"input": "a", "model": "moods"}, 400, "moods is a classifier"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, 400, "none is served"),
        ("/embed", {"inputs": []}, 400, "Empty"),
        ("/embed", {"inputs": ["a"] * 301}, 413, "limit is 300"),
        ("/embed", {"inputs": "a" * 20_000}, 422, "20,000 characters"),
        ("/embed", {"inputs": "a", "prompt_name": "qery"}, 422, "Did you mean 'query'"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "a batch as"),
        ("/rerank", {"query": "a", "texts": ["b"], "model": "moods"}, 424, "needs a reranker"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "a text in `text`"),
        ("/v1/embedding", {}, 404, "/v1/embeddings, "),
        ("/embed?truncate=true", {"inputs": "a"}, 422, "Put options in the body"),
        ("/info", {}, 405, "takes GET"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_what_is_wrong(server, path, body, status, message):
    answer = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert (answer.status_code, message in answer.text) == (status, True), answer.text


def test_many_clients_at_once_each_get_their_own_answer(made, server):
    inputs = [[text(1 + (7 * n + row) % 62, n) for row in range(1 if n % 10 else 120)] for n in range(100)]
    inputs[33].append(LONG)
    before = server.metric("requests_total", model="embedder", outcome="200")
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda texts: server.post("/embed", inputs=texts), inputs))
    assert answers.pop(33).status_code == 422 and inputs.pop(33)
    expected = made.embedder.encode([x for texts in inputs for x in texts], batch_size=256)
    assert_close([row for answer in answers for row in answer.json()], expected)
    assert server.metric("requests_total", model="embedder", outcome="200") == before + 99


def test_the_libraries_own_path_gives_the_same_and_a_failing_row_fails_alone(made):
    encoder, sizes = Encoder("embedder", open_runner(made.folder / "embedder.intarsia", None, None)), []
    loaded = encoder.reader._runner._loaded()
    encoder.reader = reader = LibraryReader(loaded, loaded.processor)

    def run(rows):
        sizes.append(len(rows))
        if any(len(row) == 5 for row in rows):
            raise InputError("no")
        return LibraryReader.run(reader, rows)

    async def ask():
        reader.run = run
        rows = [[reader.row(x, "right")] for x in (*TEXTS, LONG)]
        tasks = [asyncio.create_task(encoder.vectors_of(each)) for each in rows]
        await asyncio.sleep(0)
        with encoder.working(10):
            return await asyncio.gather(*tasks, return_exceptions=True)

    answers = asyncio.run(ask())
    assert sizes[0] == 6 and isinstance(answers.pop(2), InputError)
    unnormalized = SentenceTransformer(modules=list(made.embedder)[:2])
    assert_close(np.concatenate(answers), unnormalized.encode([*TEXTS[:2], *TEXTS[3:], LONG]))


def test_keys_guard_it_and_sigterm_finishes_a_request_that_is_still_arriving(made):
    path = made.folder / "embedder.intarsia"
    with Served(path, INTARSIA_API_KEYS="other,secret") as served:
        assert httpx.post(f"{served.url}/embed", json={"inputs": "one"}).status_code == 401
        assert httpx.get(f"{served.url}/health").is_success
        address, body = ("127.0.0.1", httpx.URL(served.url).port), b'{"inputs": "one"}'
        with socket.create_connection(address) as slow:
            head = (
                b"POST /embed HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer secret\r\nExpect: 100-continue\r\n"
            )
            slow.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body))
            assert b"100" in slow.recv(99) and served.post("/embed", inputs="one").is_success
            served.process.terminate()
            eventually(lambda: served.http.get("/health").status_code == 503)
            slow.sendall(body)
            answer = b"".join(iter(lambda: slow.recv(9999), b""))
        assert_close(json.loads(answer.partition(b"\r\n\r\n")[2]), made.embedder.encode(["one"]))
        assert served.process.wait(120) == 0
    (masked := made.folder / "masked").mkdir()
    (masked / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    for arguments, message in [
        ((masked, "--port", 0), "since it is a BertForMaskedLM"),
        ((path, "--host", "0.0.0.0"), "needs an API key"),
        ((path, path), "Two models are named 'embedder'"),
        (("none.intarsia",), "There is no file"),
        ((made.folder, "--port", 0), "has no config.json"),
    ]:
        done = command("serve", *arguments, "--json", INTARSIA_API_KEYS="")
        assert done.returncode == 2 and message in json.loads(done.stdout)["error"]
        assert done.stderr.count("error:") == 1


def test_sigterm_waits_for_a_client_that_reads_a_large_answer_late(made):
    body = {"input": ["one"] * 20_000}
    with Served(made.folder / "embedder.intarsia", "--max-batch", 20_000) as served:
        with served.sent("/v1/embeddings", body) as connection:
            answer = connection.getresponse()
            served.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                served.process.wait(2.5)
            assert len(json.load(answer)["data"]) == 20_000
        assert served.process.wait(120) == 0


def test_without_a_key_another_sites_page_is_refused(server):
    assert server.http.get("/v1/models", headers={"Origin": "http://elsewhere.invalid"}).status_code == 403


def test_a_model_is_optimized_again_only_if_it_or_the_flags_change(tmp_path):
    made = []

    def kept(*flags):
        return kept_artifact(str(tmp_path), flags, lambda path: made.append(path) or path.touch())

    (tmp_path / "model.safetensors").write_text("old")
    first = kept()
    (tmp_path / "server.log").write_text("started")
    assert kept() == first != (other := kept("--max-kl=0.1"))
    (tmp_path / "model.safetensors").write_text("newer")
    assert [first, other, kept()] == made and [path.exists() for path in made] == [False, True, True]
