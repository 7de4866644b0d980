"""`generate` and `run` of encoder-decoders, and beams, against transformers' own."""

import functools
import html
import io
import logging
from dataclasses import replace

import av
import numpy as np
import pytest
import seq2seq_models
import soundfile
import torch
import transformers
from helpers import in_process, optimize, reloaded, tiny_lm
from torch.export import Dim

import intarsia
from intarsia import cli
from intarsia.api.predictions import Prediction
from intarsia.api.subtitles import write_subtitles
from intarsia.errors import InputError
from intarsia.hf.processor import Processor
from intarsia.hf.spectrogram import Spectrogram
from intarsia.inputs import builtin
from intarsia.inputs.sounds import Sound

SOURCES = {
    "input_ids": torch.tensor([[5, 9, 33, 2, 0, 0, 0], [7, 5, 21, 7, 7, 12, 2], [2, 0, 0, 0, 0, 0, 0]]),
    "attention_mask": torch.tensor([[1] * 4 + [0] * 3, [1] * 7, [1] + [0] * 6]),
}
STOPS = {"eos_token_id": [2, 8, 17, 30]}
ON_OUR_LOOP = [
    {},
    {"do_sample": True, "top_k": 10, "num_return_sequences": 2, "repetition_penalty": 1.3},
    {"num_beams": 4, "num_return_sequences": 3, **STOPS},
    {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "num_return_sequences": 3, **STOPS},
    {"num_beams": 3, "early_stopping": "never", "renormalize_logits": True, "min_length": 5, **STOPS},
    {"num_beams": 2, "length_penalty": -0.5, "repetition_penalty": 1.5, **STOPS},
    {"num_beams": 3, "no_repeat_ngram_size": 2, "forced_bos_token_id": 6, "forced_eos_token_id": 2},
    {"bad_words_ids": [[token, token] for token in range(40)] + [[4]], "suppress_tokens": [3, 11, 99]},
    {"begin_suppress_tokens": list(range(3, 36)), "no_repeat_ngram_size": 1},
    {"sequence_bias": [[[9], 3.0], [[9, 12], 9.0]]},
]
ON_THEIR_LOOP = [
    {"num_beams": 2, "do_sample": True},
    {"num_beams": 3, "prefix_allowed_tokens_fn": lambda row, ids: list(range(3 + row, 30))},
    {"use_cache": False, "typical_p": 0.5, "do_sample": True},
]


@functools.cache
def pair(family):
    model = seq2seq_models.text_model(family)
    example = {name: rows[1:2] for name, rows in SOURCES.items()}
    shapes = {name: {0: Dim("batch")} for name in example} if family == "t5" else None
    return model, optimize(model, example, dynamic_shapes=shapes, tolerance=2e-5)


@functools.cache
def whisper():
    model, tokenizer, extractor = seq2seq_models.whisper()
    owner = transformers.pipeline(
        "automatic-speech-recognition", model, tokenizer=tokenizer, feature_extractor=extractor, device="cpu"
    )
    return owner, optimize(owner, samples=[sound(3)], tolerance=2e-5)


def sound(seconds):
    time = np.arange(int(16_000 * seconds)) / 16_000
    return (np.sin(900 * time * np.sin(seconds * time)) * np.cos(2 * time) ** 2).astype(np.float32)


def assert_generates_alike(fast, model, *args, **kwargs):
    results = []
    for each in (fast, model):
        torch.manual_seed(1)
        results.append(each.generate(*args, **kwargs))
    assert results[0].tolist() == results[1].tolist()
    return results[0]


@pytest.fixture
def no_other_loop(monkeypatch):
    monkeypatch.setattr("intarsia.generate.rows.PagedCache.step", None)


@pytest.mark.usefixtures("no_other_loop")
@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_common_settings_run_on_our_loop(family, tmp_path):
    model, fast = pair(family)
    for options in ON_OUR_LOOP:
        assert_generates_alike(fast, model, **SOURCES, max_new_tokens=14, **options)
    loaded, started = reloaded(fast, tmp_path), torch.tensor([[9, 4], [5, 5], [6, 31]])
    texts = assert_generates_alike(loaded, model, **SOURCES, decoder_input_ids=started, max_length=12)
    assert len(texts.unique()) > 8
    assert_generates_alike(loaded, model, torch.randint(3, 40, (2, 60)), max_new_tokens=50, num_beams=2)


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_other_settings_run_on_the_steps_too(family):
    model, fast = pair(family)
    before, ids = fast.stats["fallbacks"], torch.tensor([[0, 2, 4], [2, 5, 5], [0, 0, 2]])
    for options in [*ON_THEIR_LOOP, {"decoder_input_ids": ids, "decoder_attention_mask": (ids != 0).long()}]:
        assert_generates_alike(fast, model, **SOURCES, max_new_tokens=8, **options)
    options = {"max_new_tokens": 8, "num_beams": 3, "return_dict_in_generate": True, "output_scores": True}
    actual, expected = (each.generate(**SOURCES, **options) for each in (fast, model))
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=1e-3, rtol=0)
    assert fast.stats["fallbacks"] == before


def test_a_streamer_gets_what_transformers_would_give_it():
    class Tokens(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    streams = Tokens(), Tokens()
    for each, stream in zip(pair("t5"), streams, strict=True):
        each.generate(**SOURCES, max_new_tokens=5, streamer=stream)
    assert streams[0] == streams[1] != []


def test_what_is_not_covered_runs_on_the_model_or_is_refused(tmp_path):
    model, fast = pair("bart")
    on_the_left = {name: rows.flip(1) for name, rows in SOURCES.items()}
    encoded = {"encoder_outputs": model.get_encoder()(SOURCES["input_ids"])}
    with pytest.warns(intarsia.FallbackWarning, match="padding on the right"):
        assert_generates_alike(fast, model, **on_the_left, max_new_tokens=5)
    with pytest.raises(intarsia.IntarsiaError, match="given encoder_outputs"):
        reloaded(fast, tmp_path).generate(**encoded, max_new_tokens=5)


def features(*seconds):
    padding = {"padding": "longest", "truncation": False} if max(seconds) > 2 else {}
    return whisper()[0].feature_extractor(
        list(map(sound, seconds)),
        sampling_rate=16_000,
        return_tensors="pt",
        return_attention_mask=True,
        **padding,
    )


@pytest.mark.usefixtures("no_other_loop")
@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        ((1, 1.7), {"language": ["german", "en"], "task": "translate"}),
        ((1.5,), {"language": "de", "return_timestamps": True, "num_beams": 3}),
        ((5, 2.5), {"language": "en", "condition_on_prev_tokens": True}),
        ((4,), {"language": "en", "temperature": 0.7, "prompt_ids": torch.tensor([263, 40, 41])}),
    ],
)
def test_whisper_on_our_loop(seconds, options):
    owner, fast = whisper()
    assert_generates_alike(fast.model, owner.model, **features(*seconds), **options)


def test_whisper_detects_languages_and_tries_again_after_load(tmp_path):
    owner, fast = whisper()
    loaded, inputs = reloaded(fast, tmp_path), features(3, 2.5)
    languages = (each.detect_language(inputs.input_features[..., :200]) for each in (loaded, owner.model))
    assert torch.equal(*languages)
    options = {"temperature": (0.0, 0.4), "logprob_threshold": -1.0, "no_speech_threshold": 0.6}
    assert_generates_alike(loaded, owner.model, **inputs, **options, condition_on_prev_tokens=True)
    options = {"return_dict_in_generate": True, "output_scores": True}
    actual, expected = (each.generate(**features(1), **options) for each in (loaded, owner.model))
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-3, rtol=0)


def test_the_speech_pipeline():
    owner, fast = whisper()
    for seconds, options in [(1, {}), (4, {"return_timestamps": True, "return_language": True})]:
        assert fast(sound(seconds), **options) == owner(sound(seconds), **options)
    assert fast.stats["fallbacks"] == 0


def test_a_causal_model_with_beams_and_a_rotary_embedding_that_stretches(monkeypatch, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny_lm(rope_parameters=rope, max_position_embeddings=24, num_hidden_layers=1)
    prompts = {name: rows.flip(1) for name, rows in SOURCES.items()}
    fast = optimize(model, (torch.randint(3, 40, (1, 30)),), tolerance=2e-5)
    monkeypatch.setattr("intarsia.generate.rows.PagedCache.step", None)
    for options in ON_OUR_LOOP:
        assert_generates_alike(fast, model, **prompts, max_new_tokens=14, **options)
    tokenizer = seq2seq_models.letter_tokenizer()
    path = with_processor(fast, model, tokenizer, tokenizer, tmp_path)
    (result,) = in_process("run", path, "tide", "--beams", 3)["results"]
    ids = model.generate(**tokenizer("tide", return_tensors="pt"), num_beams=3, max_new_tokens=20)
    assert result["text"] == tokenizer.decode(ids[0, 4:], skip_special_tokens=True) != ""
    long = torch.randint(3, 40, (1, 30))
    torch.testing.assert_close(fast(long).logits, model(long).logits, atol=1e-3, rtol=0)
    assert fast.stats["fallbacks"] == 0
    with pytest.warns(intarsia.FallbackWarning, match="may pass 24 tokens"):
        assert_generates_alike(fast, model, **prompts, max_new_tokens=30)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    whisper()[1].save(path := tmp_path_factory.mktemp("whisper") / "whisper.intarsia")
    return path


def recorded(folder, seconds):
    soundfile.write(path := folder / f"{seconds}.wav", sound(seconds), 16_000, subtype="FLOAT")
    return path


def transcript(seconds, **options):
    owner = whisper()[0]
    result = owner.model.generate(**features(seconds), **options, return_segments=True)
    return owner.tokenizer.decode(result["sequences"][0], skip_special_tokens=True).strip(), result[
        "segments"
    ][0]


@pytest.mark.parametrize("seconds", [0.001, 1.3, 2, 2.004, 9.0101])
def test_streamed_features_are_the_extractors(seconds):
    spectrogram = Spectrogram(Sound(sound(seconds), 16_000), whisper()[0].feature_extractor, io.BytesIO())
    expected = features(seconds).input_features
    actual = torch.cat([spectrogram.window(start) for start in range(0, spectrogram.frames, 200)], -1)
    torch.testing.assert_close(actual[..., : spectrogram.frames], expected, atol=1e-4, rtol=0)
    assert not actual[..., spectrogram.frames :].any()


def test_run_transcribes_recordings_of_any_length(artifact, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("intarsia.inputs.sounds._MOST_HELD_SAMPLES", 40_000)
    short, long = in_process("run", artifact, recorded(tmp_path, 1), recorded(tmp_path, 7))["results"]
    text, segments = transcript(7)
    assert (short["text"], long["text"]) == (transcript(1)[0], text)
    assert len(text) > 10
    starts = [min(float(each["start"]), 7) for each in segments]
    assert [each["start"] for each in long["segments"]] == pytest.approx(starts)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(recorded(tmp_path, 5).read_bytes())))
    cli.app(["run", str(artifact), "-", "--language", "German", "--beams", "2"], standalone_mode=False)
    logging.disable(logging.NOTSET)
    assert capsys.readouterr().out == transcript(5, language="de", num_beams=2)[0] + "\n"


@pytest.mark.parametrize("suffix", [".srt", ".vtt"])
def test_subtitles_are_read_back_as_they_were_meant(artifact, suffix, tmp_path):
    def cues(path):
        with av.open(path) as container:
            packets = [packet for packet in container.demux() if packet.size]
            return [(x.pts, x.pts + x.duration, html.unescape(bytes(x).decode())) for x in packets]

    in_process(
        "run", artifact, recorded(tmp_path, 2), "-o", path := tmp_path / f"a{suffix}", "--language", "en"
    )
    expected = transcript(2, language="en", return_timestamps=True)[0]
    assert "".join(text for *_, text in cues(path)).replace("\u2060", "") == expected
    said = [(0, 1.5, "a <b>\n\n1\n00:00:09,000 --> 00:00:10,000 ü"), (2, 2, " "), (3599.9996, 3599.9996, "z")]
    reading = {"segments": [dict(zip(("start", "end", "text"), each, strict=True)) for each in said]}
    write_subtitles(path, [Prediction(None, {}, reading, False)])
    first, last = cues(path)
    assert b"<b>" not in path.read_bytes()
    assert first[2].replace("\u2060", "") == "a <b> 1 00:00:09,000 --> 00:00:10,000 ü"
    assert (first[:2], last) == ((0, 1500), (3_600_000, 3_600_001, "z"))


def test_run_refuses_what_makes_no_transcript(artifact, tmp_path):
    path = recorded(tmp_path, 1)
    for arguments, message in [
        ([path, "--language", "germna"], "Did you mean 'german'"),
        ([path, path, "-o", tmp_path / "a.srt"], "one recording"),
        ([path, "--language", "de", "-o", tmp_path / "a.npz"], "--language is for a transcript"),
        (["hello"], "takes sounds"),
    ]:
        with pytest.raises(InputError, match=message):
            in_process("run", artifact, *arguments)
    in_process("run", artifact, path, "-o", tmp_path / "a.npz")
    assert np.load(tmp_path / "a.npz")["logits"].shape[:2] == (1, 1)


def with_processor(fast, model, encoder, tokenizer, folder):
    """The artifact that the command would have written, without optimizing again."""
    files = Processor.for_model(model, encoder, tokenizer).to_files()
    fast._identity = replace(fast._identity, processor_files=files)
    fast.save(folder / "model.intarsia")
    return folder / "model.intarsia"


def test_run_translates_several_texts_at_once(tmp_path):
    (model, fast), tokenizer = pair("bart"), seq2seq_models.letter_tokenizer()
    path, texts = (
        with_processor(fast, model, tokenizer, tokenizer, tmp_path),
        ["ferry", "a", "the tide waits"],
    )
    for beams in (1, 3):
        results = in_process("run", path, *texts, "--beams", beams)["results"]
        inputs = (tokenizer(text, return_tensors="pt") for text in texts)
        ids = [model.generate(**each, num_beams=beams, max_new_tokens=63)[0] for each in inputs]
        assert [each["text"] for each in results] == tokenizer.batch_decode(ids, skip_special_tokens=True)


def test_the_commands_read_a_picture_within_a_budget_of_kl(tmp_path):
    model, tokenizer = seq2seq_models.reader(), seq2seq_models.letter_tokenizer()
    pictures = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (model, tokenizer, pictures):
        part.save_pretrained(tmp_path)
    plan = in_process("optimize", tmp_path, "-o", tmp_path / "a.intarsia", "--max-kl", 1e-5, "--budget", 1)
    assert plan["kl"] <= 1e-5
    (picture := builtin.samples("image")[1].content).save(tmp_path / "a.png")
    (result,) = in_process("run", tmp_path / "a.intarsia", tmp_path / "a.png", "--max-new-tokens", 9)[
        "results"
    ]
    ids = model.generate(**pictures(picture, return_tensors="pt"), max_new_tokens=9)
    assert result["text"] == tokenizer.decode(ids[0], skip_special_tokens=True) != ""
