"""`run` and `chat` on a language model, against transformers' own answers."""

import inspect
import io
import json
import logging
import os
import pty
import random
import re
import select
import subprocess
import sys
import threading
from dataclasses import replace

import jsonschema
import pytest
import tokenizers
import torch
import transformers
from helpers import in_process, mlp, optimize
from talkers import TEMPLATE, Talker, byte_tokenizer

import intarsia
from intarsia import cli
from intarsia.generate.engine import Engine
from intarsia.hf.plain_tokenizer import PLAIN_CLASSES, PlainTokenizer, processor_for_chat
from intarsia.runtime.text_stream import TextStream

SHORT = "--max-new-tokens", 9
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["å", "船", None]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return Talker(tmp_path_factory.mktemp("talker"), "native")


@pytest.fixture(scope="module")
def loaded(talker):
    return intarsia.load(talker.artifact)


@pytest.fixture
def variant(loaded, tmp_path, monkeypatch):
    """Saves the artifact with other settings in its generation config, or another tokenizer."""

    def save(tokenizer=None, **settings):
        with monkeypatch.context() as patch:
            for name, value in settings.items():
                patch.setattr(loaded.generation_config, name, value)
            if tokenizer:
                tokenizer.save_pretrained(tmp_path / "tokenizer")
                files = {path.name: path.read_bytes() for path in (tmp_path / "tokenizer").iterdir()}
                files["intarsia.json"] = loaded._identity.processor_files["intarsia.json"]
                patch.setattr(loaded, "_identity", replace(loaded._identity, processor_files=files))
            loaded.save(tmp_path / "variant.intarsia")
        return tmp_path / "variant.intarsia"

    return save


@pytest.fixture
def engines(monkeypatch):
    """Those that the commands make."""
    made, init = [], Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda self, *args: made.append(self) or init(self, *args))
    return made


def invoke(*arguments):
    try:
        cli.app(list(map(str, arguments)), standalone_mode=False)
    finally:
        logging.disable(logging.NOTSET)


def printed(capsys, *arguments):
    capsys.readouterr()
    invoke(*arguments)
    return capsys.readouterr()


def texts(*arguments):
    return [result["text"] for result in in_process("run", *arguments)["results"]]


def shown(text):
    return "".join(
        c if c in "\n\t" or not re.match("[\0-\x1f\x7f-\x9f]", c) else json.dumps(c)[1:-1] for c in text
    )


def schema_file(folder, schema):
    (folder / "schema.json").write_text(json.dumps(schema))
    return folder / "schema.json"


def test_run_streams_the_answers_to_chat_messages_without_control_codes(talker, capsys):
    answers = [talker.answer(f"Q: {prompt}\nA:", 60) for prompt in ("Why?", "船?")]
    assert shown("".join(answers)) != "".join(answers)
    done = printed(capsys, "run", talker.artifact, "Why?", "船?", "--max-new-tokens", 60)
    assert done.out == "".join(f"{shown(answer)}\n" for answer in answers)


@pytest.mark.parametrize(("flags", "prompt"), [([], "Q: Why?\nA:"), (["--raw"], "Why?")])
def test_a_result_also_tells_of_the_prompts_own_logits(talker, flags, prompt):
    (result,) = in_process("run", talker.artifact, "Why?", *SHORT, *flags)["results"]
    logits = talker.model(**talker.tokenizer("Why?", return_tensors="pt")).logits
    best = logits[0, -1].softmax(0).topk(5)
    assert list(result) == ["input", "text", "new_tokens", "next_tokens", "shapes"]
    assert (result["text"], result["new_tokens"]) == (talker.answer(prompt), 9)
    assert [row["score"] for row in result["next_tokens"]] == pytest.approx(best.values.tolist(), rel=1e-2)
    assert result["shapes"] == {"logits": list(logits.shape)}


def test_many_prompts_share_steps_and_keep_their_order(talker, tmp_path, engines, capsys):
    prompts = [f"{n}" * (1 + n % 5) for n in range(40)]
    prompts[3], prompts[7] = "Why not?" * 200, "?" * 252
    (tmp_path / "in.txt").write_text("\n".join(prompts))
    with pytest.raises(intarsia.IntarsiaError, match=r"1 of 40 inputs failed.*line 4.*no room to answer"):
        in_process("run", talker.artifact, tmp_path / "in.txt", *SHORT, "--raw", "-o", tmp_path / "out.jsonl")
    results = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert [result["input"] for result in results] == prompts
    for n in (0, 7, 8, 31, 32, 39):
        assert results[n]["text"] == talker.answer(prompts[n], 4 if n == 7 else 9)
    assert "stops after 4 tokens, at the model's limit" in capsys.readouterr().err
    assert engines[0].steps < 30


def test_a_seed_gives_each_prompt_the_answer_that_it_has_alone(talker):
    flags = *SHORT, "--temperature", 1
    together = texts(talker.artifact, "Why?", "How?", *flags, "--seed", 1)
    assert together[1:] == texts(talker.artifact, "How?", *flags, "--seed", 1)
    assert together[1:] != texts(talker.artifact, "How?", *flags, "--seed", 2)
    assert len(set(texts(talker.artifact, "How?", "How?", *flags))) == 2


def test_sampling_has_transformers_default_of_the_best_fifty(talker, variant):
    artifact = variant(do_sample=True, temperature=50.0)
    best = talker.model(**talker.tokenizer("Why?", return_tensors="pt")).logits[0, -1].topk(50).indices
    likely = {talker.tokenizer.decode([token], skip_special_tokens=True) for token in best}
    drawn = set(texts(artifact, *["Why?"] * 60, "--raw", "--max-new-tokens", 1))
    assert len(drawn) > 5
    assert drawn <= likely
    assert texts(artifact, "Why?", "--raw", *SHORT, "--temperature", 0) == [talker.answer("Why?")]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0, "eos_token_id": list(range(100, 110))},
        {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(150)), "forced_eos_token_id": 240},
        {"min_new_tokens": 12, "eos_token_id": list(range(200)), "sequence_bias": [[[250], 2.0]]},
        {"do_sample": True, "typical_p": 1e-6, "top_k": 9, "temperature": 0.7},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_generation_config_is_obeyed(talker, variant, settings):
    expected = talker.answer("Why?", 30, **settings)
    assert expected != talker.answer("Why?", 30)
    assert texts(variant(**settings), "Why?", "--raw", "--max-new-tokens", 30) == [expected]


def test_a_stop_string_ends_the_answer(talker, variant):
    whole = talker.answer("Why?", 60)
    stop = re.search("[ -~]{2}", whole[3:])[0]
    (text,) = texts(variant(stop_strings=[stop]), "Why?", "--raw", "--max-new-tokens", 60)
    assert text == talker.answer("Why?", 60, stop_strings=[stop], tokenizer=talker.tokenizer) != whole


def test_run_warns_of_a_limit_that_nobody_asked_for(variant, capsys):
    endless = variant(min_new_tokens=200)
    assert "1 answer reached 128 tokens" in printed(capsys, "run", endless, "Why?").err
    assert "reached" not in printed(capsys, "run", endless, "Why?", *SHORT).err


def test_generate_takes_stop_strings(talker, loaded):
    stop = re.search("[ -~]{2}", talker.answer("Why?", 60)[3:])[0]
    ids = talker.tokenizer("Why?", return_tensors="pt")["input_ids"]
    settings = {"max_new_tokens": 60, "stop_strings": [stop], "tokenizer": talker.tokenizer}
    assert torch.equal(loaded.generate(ids, **settings), talker.model.generate(ids, **settings))


def test_a_draft_saves_steps_and_changes_nothing(talker, variant, engines):
    flags = "Why?", "--raw", "--max-new-tokens", 30
    assert texts(talker.artifact, *flags, "--draft", talker.artifact) == [talker.answer("Why?", 30)]
    assert engines[0].steps < 20
    with pytest.raises(intarsia.IntarsiaError, match=r"^\S+ can't draft.*another tokenizer"):
        texts(talker.artifact, *flags, "--draft", variant(byte_tokenizer("Quite other words, and more")))


def test_answers_are_valid_under_the_schema(talker, variant, tmp_path, capsys):
    # Of these stops, one may stand in a string, and the tokenizer lacks another.
    artifact = variant(eos_token_id=[2, talker.tokenizer.convert_tokens_to_ids("z"), 320], min_new_tokens=200)
    flags = "--json-schema", schema_file(tmp_path, PERSON), "--temperature", 2, "--seed", 0
    answers = texts(artifact, *map(str, range(12)), *flags)
    for answer in answers:
        jsonschema.validate(json.loads(answer), PERSON)
    assert len(set(answers)) == 12
    assert json.loads(printed(capsys, "run", artifact, "0", *flags).out) == json.loads(answers[0])


def test_neither_digits_nor_whitespace_run_away(talker, variant, tmp_path):
    tokens = talker.tokenizer.convert_tokens_to_ids(["Ġ", "Ċ", "7"])
    artifact = variant(
        sequence_bias=[[[token], bias] for token, bias in zip(tokens, (99.0, 99.0, 50.0), strict=True)]
    )
    parts = [{"const": '"'}, {"type": "string", "pattern": "^7{1,25}$"}, {"type": "integer"}]
    schema = {"type": "array", "prefixItems": parts, "minItems": 3, "maxItems": 3}
    (text,) = texts(artifact, "Why?", "--json-schema", schema_file(tmp_path, schema))
    assert text == json.dumps(['"', "7" * 25, int("7" * 20)])


@pytest.mark.parametrize("schema", [PERSON, {"type": "integer", "minimum": 100}])
def test_json_that_is_cut_short_is_a_failure(talker, tmp_path, schema):
    flags = "--json-schema", schema_file(tmp_path, schema), "--max-new-tokens", 3
    with pytest.raises(intarsia.IntarsiaError, match="stops after 3 tokens, before its JSON is whole"):
        texts(talker.artifact, "Why?", *flags)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strng"}, "strng"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "greater than maximum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ([1], "no JSON schema"),
        ({"verdict": "good", "stars": 3}, "any JSON would pass"),
        ({"name": "person", "strict": True, "schema": PERSON}, "any JSON would pass"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_read(tmp_path, schema, message):
    with pytest.raises(intarsia.IntarsiaError, match=f"schema.json .*{message}"):
        texts(tmp_path / "missing.intarsia", "Why?", "--json-schema", schema_file(tmp_path, schema))


@pytest.fixture
def piped(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_chat_takes_a_turn_from_each_line_of_a_pipe(talker, piped, encoding):
    piped("Why?\r\n\r\nAnd the café?\r\n/clear\r\nHow?\r\n/exit\r\nUnread".encode(encoding))
    results = in_process("chat", talker.artifact, *SHORT, "--system", "Be brief.")["results"]
    first = talker.answer("S: Be brief.\nQ: Why?\nA:")
    second = talker.answer(f"S: Be brief.\nQ: Why?\nA: {first}\nQ: And the café?\nA:")
    assert [each["text"] for each in results] == [first, second, talker.answer("S: Be brief.\nQ: How?\nA:")]


def test_chat_answers_a_pipe_before_it_reads_on(talker, monkeypatch):
    (heard, said), (read, written), answers = os.pipe(), os.pipe(), []

    def converse():
        with os.fdopen(said, "wb", 0) as messages:
            for message in ("船?\n", "Why?\n"):
                messages.write(message.encode())
                answers.append(read_until(read, b"\n", seconds=60))

    (other := threading.Thread(target=converse)).start()
    with os.fdopen(heard) as stdin, os.fdopen(written, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", stdout)
        invoke("chat", talker.artifact, *SHORT)
    other.join()
    os.close(read)
    assert (len(answers), answers[0]) == (2, shown(talker.answer("Q: 船?\nA:")) + "\n")


def test_the_oldest_turns_go_and_a_message_that_is_too_long_costs_none(talker, piped, capsys):
    messages = [f"{n}" * 30 for n in range(7)]
    piped("\n".join([*messages[:2], "?" * 300, *messages[2:]]).encode())
    with pytest.raises(intarsia.IntarsiaError, match=r"1 of 8 messages failed.*no room"):
        printed(capsys, "chat", talker.artifact, *SHORT, "--system", "Hi", "--json")
    out, err = capsys.readouterr()
    results, turns = [each for each in json.loads(out)["results"] if "text" in each], []
    for result in results:
        turns = [*turns[result["dropped_turns"] :], f"Q: {result['input']}\nA:"]
        assert result["text"] == talker.answer("S: Hi\n" + "".join(turns))
        turns[-1] += f" {result['text']}\n"
    assert [each["dropped_turns"] for each in results[:3]] == [0, 0, 0]
    assert 1 < len(turns) < 7
    assert "forgets its oldest" in err


def test_chat_with_other_templates_or_none(talker, variant, piped, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    piped(b"Once\nThen")
    done = printed(capsys, "chat", variant(tokenizer), *SHORT)
    first = talker.answer("Once")
    assert done.out == shown("\n".join([first, talker.answer(f"Once{first}\nThen"), ""]))
    assert "no chat template" in done.err
    refusing = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    for tokenizer.chat_template in (refusing + TEMPLATE, "{{ messages[-1].content }}"):
        piped(b"Why?")
        with pytest.raises(intarsia.IntarsiaError, match=r"chat template.*Leave out --system"):
            in_process("chat", variant(tokenizer), "--system", "Be brief.")


def test_chat_refuses_a_model_that_does_not_generate(tmp_path, piped):
    optimize(mlp(), (torch.ones(1, 16),), on="eager").save(tmp_path / "mlp.intarsia")
    piped(b"Why?")
    with pytest.raises(intarsia.IntarsiaError, match=r"Sequential.*`intarsia run`"):
        in_process("chat", tmp_path / "mlp.intarsia")


def read_until(descriptor, ending, seconds=180):
    """The limit is there only so that a failure doesn't hang."""
    data = b""
    while not data.endswith(ending):
        assert select.select([descriptor], [], [], seconds)[0], data
        data += os.read(descriptor, 1)
    return data.decode()


# A small model would be done before any key, so its first answer waits for Ctrl-C after two tokens.
ON_A_TERMINAL = """
import fcntl, signal, sys, termios, time
from intarsia import cli
from intarsia.generate.replies import Reply

def wait(self, wait=Reply.wait):
    if len(self.tokens) == 2:
        Reply.wait, pressed, handle = wait, [], signal.getsignal(signal.SIGINT)
        signal.signal(signal.SIGINT, lambda *given: pressed.append(handle(*given)))
        print("(held)", end="", file=sys.stderr, flush=True)
        while not pressed:
            time.sleep(0.01)
    wait(self)

fcntl.ioctl(0, termios.TIOCSCTTY)
Reply.wait = wait
try:
    cli.main()
finally:
    print("Large:", sys.modules.keys() & {"torch._dynamo", "transformers.generation.utils"}, ".")
"""


def test_chat_on_a_terminal(talker):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", ON_A_TERMINAL, "chat", talker.artifact, *map(str, SHORT)]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command, **streams, start_new_session=True, env=os.environ | {"TERM": "dumb"})
    os.close(theirs)

    def after(keys, ending=b"\n> "):
        os.write(ours, keys)
        return read_until(ours, ending).replace("\r\n", "\n")

    try:
        assert "/exit" in after(b"")
        # The left arrow goes back over the question mark.
        after(b"Wh?\x1b[Dy\r", b"(held)")
        after(b"\x03")
        cut = talker.answer("Q: Why?\nA:", 3)
        assert shown(talker.answer(f"Q: Why?\nA: {cut}\nQ: How?\nA:")) in after(b"How?\r")
        assert "no command /help" in after(b"/help\r")
        assert "starts again" in after(b"/clear\r")
        assert shown(talker.answer("Q: How?\nA:")) in after(b"How?\r")
        assert "Large: set() ." in after(b"\x04", b" .")
        assert process.wait(60) == 0
    finally:
        process.kill()
        os.close(ours)


def test_a_pipeline_generates_with_a_loaded_module(talker):
    loaded = intarsia.load(talker.artifact)
    pipeline = transformers.pipeline("text-generation", model=loaded, tokenizer=talker.tokenizer)
    (answer,) = pipeline("Once upon", max_new_tokens=9, do_sample=False, return_full_text=False)
    assert answer["generated_text"] == talker.answer("Once upon")
    assert loaded.stats == {"optimized_calls": 9, "fallbacks": 0}


@pytest.mark.parametrize("name", PLAIN_CLASSES)
def test_a_plain_tokenizer_gives_what_transformers_does(name, tmp_path):
    kind, base = getattr(transformers, name), transformers.PreTrainedTokenizerFast
    assert kind is base or {key for key, x in vars(kind).items() if inspect.isfunction(x)} == {"__init__"}
    model = json.loads(byte_tokenizer().backend_tokenizer.to_str())["model"]
    vocabulary = {**model["vocab"], "▁": 300, "<unk>": 301}
    parts = {"vocab": vocabulary, "merges": list(map(tuple, model["merges"])), "bos_token": "<s>"}
    theirs = byte_tokenizer() if kind is base else kind(**parts, add_bos_token=True)
    theirs.chat_template = "{{ bos_token }}" + TEMPLATE + "{{ eos_token }}"
    theirs.save_pretrained(tmp_path)
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()} | {"intarsia.json": b"{}"}
    ours, theirs = processor_for_chat(files).tokenizer, transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert isinstance(ours, PlainTokenizer)
    assert (ours.get_added_vocab(), ours.eos_token_id) == (theirs.get_added_vocab(), theirs.eos_token_id)
    for text in (" It waits . <s>\n\t船", "Why"):
        assert (ids := ours(text)["input_ids"]) == theirs(text)["input_ids"]
        assert ours.decode(ids, True) == theirs.decode(ids, skip_special_tokens=True)
        messages = [{"role": "user", "content": text}]
        assert (
            ours.apply_chat_template(messages)["input_ids"]
            == theirs.apply_chat_template(messages)["input_ids"]
        )


def test_a_tokenizer_with_steps_in_python_is_transformers_own(talker, variant):
    tokenizer = byte_tokenizer()
    tokenizer.init_kwargs["split_special_tokens"] = tokenizer.split_special_tokens = True
    ids = tokenizer("Q: </s>\nA:", return_tensors="pt")["input_ids"]
    expected = talker.model.generate(ids, max_new_tokens=9)[0, ids.shape[1] :]
    assert 2 not in ids
    assert texts(variant(tokenizer), "</s>", *SHORT) == [tokenizer.decode(expected, skip_special_tokens=True)]


def pieces_of(decode, tokens):
    """And the most tokens that were decoded at once."""
    lengths = []
    stream = TextStream(lambda some: lengths.append(len(some)) or decode(some))
    return [*map(stream.add, tokens), stream.flush()], max(lengths)


def test_a_stream_of_any_bytes_gives_the_whole_text_in_steady_time():
    tokenizer = byte_tokenizer().backend_tokenizer
    lead, emoji = tokenizer.encode("😀").ids[0], tokenizer.encode("é😀船 ").ids
    for tokens in (random.Random(0).choices(range(330), k=2000), [lead] * 99 + emoji + [2] * 99 + emoji[:-2]):
        pieces, most = pieces_of(tokenizer.decode, tokens)
        assert "".join(pieces) == tokenizer.decode(tokens)
        assert most <= 32


def test_a_stream_keeps_the_spaces_and_the_bytes_of_sentencepiece():
    words = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in "😀é".encode())]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.add_special_tokens(["<s>"])
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokens = [0, 1, 2, 0, 2, 1, 1, 3, 4, 5, 6, 7, 8, 9, 2]
    pieces, _ = pieces_of(tokenizer.decode, tokens)
    assert list(filter(None, pieces)) == [" a", " a", " ", " ", "b", "😀", "é", " a"]
    assert "".join(pieces) == tokenizer.decode(tokens)
