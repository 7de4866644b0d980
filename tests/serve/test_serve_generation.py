"""Language models and Whisper behind `intarsia serve`, against transformers."""

import io
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pydantic
import pytest
import soundfile
import torch
import transformers
from generate import seq2seq_models
from helpers import eventually, optimize
from huggingface_hub import InferenceClient
from servers import SMOLLM, Served, real_model
from talkers import Talker

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
TEMPLATE = (
    "{% for t in tools or () %}T: {{ t.function.name }}\n{% endfor %}{% for m in messages %}{{ m.role[0] }}: "
    "{{ m.content }}{% for c in m.tool_calls or () %}{{ '\n' if not loop.first }}<s> "
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}<pad>'
    "{% endfor %}</s>\n{% endfor %}{% if add_generation_prompt %}a: {% endif %}"
)
QUESTION = [{"role": "user", "content": "Why does the ferry wait?"}]


class Berth(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    name: str = pydantic.Field(max_length=4)
    depth: int = pydantic.Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Berth), {"type": "function", "function": {"name": "wait"}}]


CHAIN = {"$ref": "#/$defs/0", "$defs": {n: {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(5000)}}


def sound(seconds):
    time = np.arange(int(16_000 * seconds)) / 16_000
    return (np.sin(900 * time * np.sin(seconds * time)) * np.cos(2 * time) ** 2).astype(np.float32)


def wav(seconds):
    soundfile.write(file := io.BytesIO(), sound(seconds), 16_000, "FLOAT", format="WAV")
    return file.getvalue()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generation")
    model, tokenizer, extractor = seq2seq_models.whisper()
    whisper = transformers.pipeline(
        "automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor, device="cpu"
    )
    optimize(whisper, samples=[sound(3)], tolerance=2e-5).save(folder / "whisper.intarsia")
    return SimpleNamespace(folder=folder, talker=Talker(folder, "native", TEMPLATE), whisper=whisper)


@pytest.fixture(scope="module")
def server(made):
    with Served(made.talker.artifact, made.folder / "whisper.intarsia", "--max-audio-s", 20) as served:
        yield served


@pytest.fixture
def chat(server):
    def create(messages=QUESTION, **options):
        options = {"temperature": 0, "max_tokens": 24} | options
        return server.openai.chat.completions.create(model="talker", messages=messages, **options)

    return create


def prompt_of(talker, messages=QUESTION, **variables):
    return talker.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, **variables
    )


def text_of(chunks, index=0):
    return "".join(x.delta.content or "" for chunk in chunks for x in chunk.choices if x.index == index)


def test_a_chat_is_transformers_own_whole_and_as_a_stream(made, server, chat):
    prompt = prompt_of(made.talker)
    expected, count = made.talker.answer(prompt, 24), len(made.talker.tokenizer(prompt)["input_ids"])
    whole, chunks = chat(), list(chat(stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == text_of(chunks) == expected
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert chunks[0].choices[0].delta.role == "assistant" and not chunks[-1].choices
    for usage in (whole.usage, chunks[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (count, 24, count + 24)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == count - 1
    client, options = InferenceClient(base_url=server.url), {"max_tokens": 24, "temperature": 0}
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert client.chat_completion(parts, **options).choices[0].message.content == expected
    assert text_of(client.chat_completion(QUESTION, stream=True, **options)) == expected


def test_a_stream_never_splits_a_character(made, chat):
    """It writes the three bytes of one character at random, and at times in order."""
    ids = [made.talker.tokenizer.convert_tokens_to_ids(x) for x in "âĤ¬"]
    bias = dict.fromkeys(map(str, ids), 100)
    chunks = list(chat(stream=True, logit_bias=bias, temperature=2, seed=1, max_tokens=200))
    whole = chat(logit_bias=bias, temperature=2, seed=1, max_tokens=200, logprobs=True).choices[0]
    written = bytes(byte for entry in whole.logprobs.content for byte in entry.bytes)
    assert "€" in text_of(chunks) == whole.message.content == written.decode(errors="replace")


def test_a_stop_ends_the_text_before_it_wherever_it_lies(made, chat):
    full = made.talker.answer(prompt_of(made.talker), 24)
    for stop in {full[at : at + 3] for at in range(0, len(full) - 3, 2)}:
        stops, expected = [stop, f"{full[:4]}never"], full[: full.index(stop)]
        choice = chat(stop=stops).choices[0]
        assert (choice.message.content, choice.finish_reason) == (expected, "stop")
        assert text_of(chat(stop=stops, stream=True)) == expected
    assert text_of(chat(stop=f"{full[-2:]}never", stream=True)) == full


def test_a_seed_repeats_its_choices_whatever_else_runs(server, chat):
    def texts(**options):
        return [x.message.content for x in chat(temperature=1, **options).choices]

    first = texts(n=3, seed=5)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda seed: texts(n=3, seed=seed), (6, 5, None, 5)))
    assert len({*first}) == 3 and runs[1] == runs[3] == first != runs[0] and texts(seed=5) == first[:1]
    chunks = list(chat(temperature=1, n=3, seed=5, stream=True))
    assert [text_of(chunks, index) for index in range(3)] == first
    options = {"model": "talker", "messages": QUESTION, "n": 2, "seed": 5, "logprobs": True, "max_tokens": 5}
    with server.openai.chat.completions.stream(**options) as stream:
        both = (
            stream.until_done().current_completion_snapshot,
            server.openai.chat.completions.create(**options),
        )
    streamed, whole = (
        [[x.bytes for x in choice.logprobs.content] for choice in each.choices] for each in both
    )
    assert streamed == whole


@torch.no_grad()
def test_penalties_and_scores_follow_a_plain_loop(made, server):
    talker, prompt = made.talker, "It waits for the"
    ids, new, rows = talker.tokenizer(prompt)["input_ids"], [], []
    for _ in range(20):
        logits = talker.model(torch.tensor([ids + new])).logits[0, -1]
        rows.append(logits.log_softmax(-1))
        logits[40] += 6
        for token, count in Counter(new).items():
            logits[token] -= 0.5 + 0.7 * count
        new.append(int(logits.argmax()))
    assert max(Counter(new).values()) > 1
    options = {"presence_penalty": 0.5, "frequency_penalty": 0.7, "logit_bias": {"40": 6}, "temperature": 0}
    options |= {"model": "talker", "max_tokens": 20}
    answer = server.openai.completions.create(prompt=[prompt, prompt], n=2, logprobs=3, **options)
    assert [x.index for x in answer.choices] == [0, 1, 2, 3] and answer.usage.prompt_tokens == 2 * len(ids)
    for choice in answer.choices:
        scores = choice.logprobs
        assert choice.text == talker.tokenizer.decode(new, skip_special_tokens=True)
        assert scores.token_logprobs == pytest.approx(
            [float(x[n]) for x, n in zip(rows, new, strict=True)], abs=1e-3
        )
        assert max(scores.top_logprobs[0].values()) == pytest.approx(float(rows[0].max()), abs=1e-3)
    echoed = server.openai.completions.create(prompt=ids, echo=True, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in echoed) == prompt + choice.text


def test_an_answer_keeps_to_its_schema_from_either_client(server, chat):
    options = {"model": "talker", "messages": QUESTION, "n": 4, "seed": 1}
    choices = server.openai.chat.completions.parse(**options, response_format=Berth).choices
    assert all(isinstance(x.message.parsed, Berth) and x.finish_reason == "stop" for x in choices)
    form = {"type": "json_schema", "json_schema": {"name": "berth", "schema": Berth.model_json_schema()}}
    answer = InferenceClient(base_url=server.url).chat_completion(QUESTION, response_format=form)
    Berth.model_validate_json(answer.choices[0].message.content)
    cut = chat(response_format={"type": "json_object"}, max_tokens=1).choices[0]
    assert cut.finish_reason == "length" and cut.message.content.startswith("{")


def test_tools_are_called_as_the_template_writes_calls(made, server, chat):
    named = {"type": "function", "function": {"name": "Berth"}}
    choice = chat(tools=TOOLS, tool_choice=named, max_tokens=200).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Berth")
    arguments = Berth.model_validate_json(call.function.arguments).model_dump()
    # This model starts a call by itself only with help.
    options = {
        "logit_bias": {"1": 5, "2": 3},
        "parallel_tool_calls": False,
        "n": 6,
        "seed": 1,
        "tools": TOOLS,
    }
    options |= {"model": "talker", "messages": QUESTION}
    whole = server.openai.chat.completions.create(**options).choices
    chunks = list(server.openai.chat.completions.create(**options, stream=True))
    assert any(x.message.content and x.message.tool_calls for x in whole)
    for each in whole:
        deltas = [x.delta for chunk in chunks for x in chunk.choices if x.index == each.index]
        streamed = [x.function.model_dump() for delta in deltas for x in delta.tool_calls or ()]
        assert streamed == [x.function.model_dump() for x in each.message.tool_calls or ()]
        assert text_of(chunks, each.index) == (each.message.content or "")
        assert "<s>" not in text_of(chunks, each.index)
        assert all(x["arguments"] == "{}" or Berth.model_validate_json(x["arguments"]) for x in streamed)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Free."}
    made_call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "Berth", "arguments": arguments}}],
    }
    expected = made.talker.answer(prompt_of(made.talker, [*QUESTION, made_call, result]), 24)
    answer = chat([*QUESTION, choice.message, result], tools=TOOLS, tool_choice="none")
    assert answer.choices[0].message.content == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 250}, "maximum context length is 256"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, "maximum context length"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]},
            "only parts",
        ),
        ({"messages": [{"role": "user"}]}, "no `content`"),
        ({"messages": []}, "at least 1"),
        ({"response_format": {"type": "json_object", "schema": CHAIN}}, "too many definitions"),
        ({"messages": [{"role": "user", "content": "x y" * 300_000}]}, "900,008 characters"),
        ({"store": True}, "doesn't honour `store`"),
        ({"reasoning_effort": "low"}, "doesn't honour"),
        ({"temperature": 3}, "`temperature` should be"),
        ({"top_logprobs": 2}, "needs `logprobs`"),
        ({"logit_bias": {"330": 1}}, "no token id"),
        ({"tool_choice": "required"}, "`tool_choice` must"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "doesn't honour"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"not": {"type": "null"}}},
                }
            },
            "enforced",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, options, message):
    answer = server.post("/v1/chat/completions", **{"messages": QUESTION, "stream": True} | options)
    assert (answer.status_code, message in answer.json()["error"]["message"]) == (400, True), answer.text


def test_whisper_transcribes_in_every_form(made, server):
    whisper = made.whisper

    def transcribe(seconds, **options):
        return server.openai.audio.transcriptions.create(
            model="whisper", file=("a.wav", wav(seconds)), **options
        )

    def expected(seconds, **options):
        whole = {"truncation": False, "padding": "longest"} if seconds > 2 else {}
        inputs = whisper.feature_extractor(sound(seconds), sampling_rate=16_000, return_tensors="pt", **whole)
        result = whisper.model.generate(**inputs, **options, return_segments=True)
        return whisper.tokenizer.decode(result["sequences"][0], skip_special_tokens=True).strip()

    assert transcribe(1.3).text == transcribe(1.3, response_format="text").strip() == expected(1.3)
    assert transcribe(1.3, language="de").text == expected(1.3, language="de")
    prompt = whisper.tokenizer.get_prompt_ids("tide", "pt")
    assert transcribe(1.3, prompt="tide").text == expected(1.3, prompt_ids=prompt) != expected(1.3)
    assert InferenceClient(server.url).automatic_speech_recognition(wav(1.3)).text == expected(1.3)
    long, text = transcribe(7, response_format="verbose_json"), expected(7, return_timestamps=True)
    assert long.text == "".join(x.text for x in long.segments).strip() == text and long.duration == 7
    *deltas, done = transcribe(7, stream=True)
    assert len(deltas) > 1 and "".join(x.delta for x in deltas) == done.text == text
    assert transcribe(7, response_format="srt").count(" --> ") == sum(
        bool(x.text.strip()) for x in long.segments
    )
    for seconds, options, message in [
        (21, {}, "lasts over 20 s"),
        (1, {"language": "Klingon"}, "no language"),
        (1, {"timestamp_granularities": ["word"]}, "should be 'segment'"),
        (1, {"prompt": "<|en|>"}, "can't be used"),
        (1, {"chunking_strategy": "auto"}, "doesn't honour"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            transcribe(seconds, **options)
    for body in (b"", b"#EXTM3U\n#EXTINF:1,\nother.wav\n"):
        with pytest.raises(openai.BadRequestError, match="can't be read as audio"):
            server.openai.audio.transcriptions.create(model="whisper", file=("a.m3u8", body))


def test_a_real_model_by_its_id_under_load_and_at_sigterm():
    """It is slow enough for its streams to be caught under way."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
    with real_model() as served:

        def chat(**options):
            options = {"model": SMOLLM, "messages": QUESTION, "temperature": 0} | options
            return served.openai.chat.completions.create(**options)

        assert chat(max_tokens=8).choices[0].message.content == tokenizer.decode(new)
        with pytest.raises(openai.BadRequestError, match="no place for tools"):
            chat(tools=TOOLS)
        endless = {"logit_bias": {str(tokenizer.eos_token_id): -100}, "stream": True}
        running = chat(**endless, max_tokens=5000)
        body = {"messages": QUESTION, "n": 128, "max_tokens": 5000, "logit_bias": endless["logit_bias"]}
        with served.sent("/v1/chat/completions", body), served.sent("/v1/chat/completions", body):
            eventually(
                lambda: (
                    served.metric("waiting_requests", model=SMOLLM) == 1
                    and served.metric("running_requests", model=SMOLLM) == 2
                )
            )
            refused = served.post("/v1/chat/completions", **body)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            running.close()
        eventually(lambda: served.metric("requests_total", model=SMOLLM, outcome="cancelled") == 3)
        last = chat(**endless, max_tokens=60, stream_options={"include_usage": True})
        served.process.terminate()
        assert list(last)[-1].usage.completion_tokens == 60 and served.process.wait(120) == 0
