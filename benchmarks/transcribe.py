"""Whisper against faster-whisper, and flan-t5-small against CTranslate2, greedy and with 5 beams.

    python benchmarks/transcribe.py [MODEL ...] [--cases NAME ...] [--keep FOLDER] [--peer-python PATH]

It needs espeak-ng, which speaks a known script. The peers' Python needs this project's dependencies, and
`pip install faster-whisper`. Our default plan races their fp32, and our plan within --max-kl their int8.
A time runs from samples or sentences in memory to the text. Words are counted against the script, or for T5
against transformers' text. No side tries a window again at a higher temperature, or reads the one before.
The peer's batched way cuts a recording at its pauses, and so errs otherwise even in fp32. It counts for
speed, and the way that cuts as we do counts for errors.
"""

import argparse
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import workloads  # isort: skip
import numpy as np
import torch
from arena import Arena

from intarsia.timing import Estimate

MODELS = {
    "whisper-tiny": "openai/whisper-tiny",
    "whisper-base": "openai/whisper-base",
    "flan-t5-small": "google/flan-t5-small",
}
MAX_KL = {"whisper-tiny": 0.0005, "whisper-base": 0.0005, "flan-t5-small": 0.003}
# Short is 11 s of speech, or 4 sentences one by one. Long is 5 minutes, or 32 sentences as a batch.
CASES = {"short-greedy": 1, "short-beams": 5, "long-greedy": 1, "long-beams": 5}
SECONDS, SENTENCES = {"short": 11, "long": 300}, {"short": 4, "long": 32}
RATE, MOST_TOKENS = 16_000, 128
EXACT, ROUNDED = "intarsia", "intarsia max_kl"
# The peer's arithmetic that each of ours races, and the speed-up that it aims for.
RIVALS = {EXACT: ("float32", 1.5), ROUNDED: ("int8", 1.2)}
# CTranslate2 leaves MKL aside on AMD, and packs no weights, unless it is told to.
PEER_SETTINGS = ({}, {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"}, {"CT2_USE_MKL": "0"})
# It frees its buffers after each call, and is much slower if glibc hands them back to the system.
PEER_ALLOCATOR = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), "2000000000")
PHRASES = (
    (
        "My brother",
        "The old doctor",
        "Our teacher",
        "A young farmer",
        "The captain",
        "Her mother",
        "The driver",
    ),
    ("carried", "found", "painted", "opened", "borrowed", "cleaned", "delivered", "forgot", "repaired"),
    ("a small table", "the yellow basket", "an empty bottle", "the heavy machine", "a beautiful picture"),
    ("near the station", "behind the hospital", "in the kitchen", "at the market", "beside the river"),
    ("this morning", "after dinner", "last summer", "on Saturday", "before the meeting", "during the storm"),
)
Writer = Callable[[str], list[str]]
"""Gives the texts of a case."""


def sentences(count: int) -> list[str]:
    choose = random.Random(0).choice
    return [" ".join(map(choose, PHRASES)) + "." for _ in range(count)]


def size_of(case: str) -> str:
    return case.partition("-")[0]


def prompts(case: str) -> list[list[str]]:
    """In batches."""
    texts = [f"translate English to German: {text}" for text in sentences(SENTENCES[size_of(case)])]
    return [texts] if size_of(case) == "long" else [[text] for text in texts]


def record(folder: Path) -> None:
    """As many whole sentences as fit, and silence for the rest."""
    from intarsia.inputs.sounds import read_sound

    for size, seconds in SECONDS.items():
        if (folder / f"{size}.npy").exists():
            continue
        samples, script, spoken = np.empty(0, np.float32), [], folder / "sentence.wav"
        for sentence in sentences(seconds):
            subprocess.run(["espeak-ng", "-v", "en-us", "-s", "155", "-w", spoken, sentence], check=True)
            longer = np.concatenate([samples, read_sound(spoken).at_rate(RATE)])
            if len(longer) > seconds * RATE:
                break
            samples, script = longer, [*script, sentence]
        (folder / f"{size}.txt").write_text(" ".join(script))
        np.save(folder / f"{size}.npy", np.pad(samples, (0, seconds * RATE - len(samples))))


def recordings(folder: Path) -> dict[str, np.ndarray]:
    return {case: np.load(folder / f"{size_of(case)}.npy") for case in CASES}


def translator(model: Any, name: str) -> Writer:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name])

    def translate(batch: list[str], beams: int) -> list[str]:
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=beams, max_new_tokens=MOST_TOKENS)
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    return lambda case: [text for batch in prompts(case) for text in translate(batch, CASES[case])]


def original(name: str, folder: Path) -> Writer:
    import transformers

    if "whisper" not in name:
        return translator(transformers.AutoModelForSeq2SeqLM.from_pretrained(MODELS[name]), name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(MODELS[name])
    processor, sounds = transformers.AutoProcessor.from_pretrained(MODELS[name]), recordings(folder)

    def transcribe(case: str) -> list[str]:
        whole = {"truncation": False, "padding": "longest"} if size_of(case) == "long" else {}
        inputs = processor(sounds[case], sampling_rate=RATE, return_tensors="pt", **whole)
        ids = model.generate(**inputs, language="en", num_beams=CASES[case], return_timestamps=bool(whole))
        return processor.batch_decode(ids, skip_special_tokens=True)

    return transcribe


def ours(name: str, folder: Path, artifact: Path) -> Writer:
    """Whisper runs as `intarsia run` runs it."""
    import intarsia
    from intarsia.api.module_runner import ModuleRunner
    from intarsia.hf.transcription import Transcriber
    from intarsia.inputs.sounds import Sound

    fast = intarsia.load(artifact)
    if "whisper" not in name:
        return translator(fast, name)
    processor, sounds = ModuleRunner(fast).processor, recordings(folder)

    def transcribe(case: str) -> list[str]:
        transcriber = Transcriber(fast, processor, "en", {"num_beams": CASES[case]})
        windows = transcriber.windows(Sound(sounds[case], RATE))
        return ["".join(segment.text for window in windows for segment in window.segments)]

    return transcribe


def peer(name: str, folder: Path, arithmetic: str, settings: dict[str, str], batched: bool = False) -> Writer:
    os.environ.update(settings)
    path, threads = str(folder / f"{name}-ct2"), torch.get_num_threads()
    if "whisper" not in name:
        return peer_translator(path, arithmetic, threads)
    import faster_whisper

    model, sounds = (
        faster_whisper.WhisperModel(path, "cpu", compute_type=arithmetic, cpu_threads=threads),
        recordings(folder),
    )
    model = faster_whisper.BatchedInferencePipeline(model) if batched else model

    def transcribe(case: str) -> list[str]:
        segments, _ = model.transcribe(
            sounds[case],
            language="en",
            beam_size=CASES[case],
            temperature=0,
            condition_on_previous_text=False,
            without_timestamps=batched or size_of(case) == "short",
        )
        return ["".join(segment.text for segment in segments)]

    return transcribe


def peer_translator(path: str, arithmetic: str, threads: int) -> Writer:
    import ctranslate2
    import tokenizers

    model = ctranslate2.Translator(path, "cpu", compute_type=arithmetic, intra_threads=threads)
    tokenizer = tokenizers.Tokenizer.from_file(f"{path}/tokenizer.json")

    def translate(batch: list[str], beams: int) -> list[str]:
        tokens = [each.tokens for each in tokenizer.encode_batch(batch)]
        results = model.translate_batch(tokens, beam_size=beams, max_decoding_length=MOST_TOKENS)
        return [tokenizer.decode(list(map(tokenizer.token_to_id, each.hypotheses[0]))) for each in results]

    return lambda case: [text for batch in prompts(case) for text in translate(batch, CASES[case])]


def prepare(build: Callable[[], Writer], turns: Sequence[str | None]) -> tuple[Any, dict[str, Any]]:
    """Each turn runs the next of these cases, or sits one out."""
    write, remaining = build(), iter(turns)

    def turn() -> dict[str, Any]:
        if (case := next(remaining)) is None:
            return {}
        start, texts = time.perf_counter(), write(case)
        return {
            "case": case,
            "seconds": time.perf_counter() - start,
            "texts": [text.strip() for text in texts],
        }

    for case in {case.replace("long", "short") for case in turns if case}:
        write(case)
    return turn, {}


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


def race(
    contenders: dict[str, tuple[Callable[[], Writer], str, list[Any]]],
) -> dict[str, list[dict[str, Any]]]:
    """Each has its builder, its Python and its turns."""
    with Arena(turn_s=None) as arena:
        for label, (build, python, turns) in contenders.items():
            with mock.patch.dict(os.environ, {} if label in RIVALS else PEER_ALLOCATOR):
                arena.enter(label, partial(prepare, build, turns), python)
        if arena.failures:
            sys.exit(f"Contenders failed: {arena.failures}")
        return dict(arena.race(len(turns)).rounds_ms)


def best_settings(name: str, arithmetic: str, options: argparse.Namespace) -> dict[str, str]:
    builds = [partial(peer, name, options.keep, arithmetic, settings) for settings in PEER_SETTINGS]
    turns = ["short-greedy", "short-beams"] * 2
    rounds = race({f"trial {n}": (build, options.peer_python, turns) for n, build in enumerate(builds)})
    times = [sum(turn["seconds"] for turn in rounds[f"trial {n}"]) for n in range(len(builds))]
    return PEER_SETTINGS[times.index(min(times))]


def make_models(name: str, options: argparse.Namespace) -> dict[str, Path]:
    """Ours are optimized as a user would, with no samples."""
    flags = {EXACT: [], ROUNDED: ["--max-kl", str(max_kl := options.max_kl or MAX_KL[name])]}
    paths = {EXACT: f"{name}.intarsia", ROUNDED: f"{name}-{max_kl}.intarsia"}
    artifacts = {label: options.keep / path for label, path in paths.items()}
    for label, path in artifacts.items():
        if not path.exists():
            command = [sys.executable, "-m", "intarsia", "optimize", MODELS[name], "-o", path, *flags[label]]
            subprocess.run(command, stdout=sys.stderr, check=True)
    if not (converted := options.keep / f"{name}-ct2").exists():
        copied = ["tokenizer.json", *(["preprocessor_config.json"] if "whisper" in name else [])]
        command = [options.peer_python, "-m", "ctranslate2.converters.transformers", "--model", MODELS[name]]
        subprocess.run(
            [*command, "--output_dir", converted, "--copy_files", *copied], stdout=sys.stderr, check=True
        )
    return artifacts


def word_error_rate(texts: Sequence[str], references: Sequence[str]) -> float:
    errors = words = 0
    for pair in zip(texts, references, strict=True):
        said, meant = (re.findall(r"\w+", text.lower()) for text in pair)
        distances = list(range(len(meant) + 1))
        for count, word in enumerate(said, 1):
            before, distances = distances, [count]
            for at, other in enumerate(meant):
                distances.append(min(before[at] + (word != other), before[at + 1] + 1, distances[-1] + 1))
        errors, words = errors + distances[-1], words + len(meant)
    return errors / words


def measure(name: str, options: argparse.Namespace) -> dict[str, Any]:
    folder, artifacts = options.keep, make_models(name, options)
    expected = {
        case: kept(
            folder / f"{name}-{case}.json",
            lambda case=case: list(map(str.strip, original(name, folder)(case))),
        )
        for case in options.cases
    }
    if options.prepare:
        return {}
    counts = {"short": options.rounds, "long": options.long_rounds if "whisper" in name else options.rounds}
    turns = [case for case in options.cases for _ in range(counts[size_of(case)])]
    contenders = {
        label: (partial(ours, name, folder, path), sys.executable, turns) for label, path in artifacts.items()
    }
    for arithmetic, _ in RIVALS.values():
        trial = partial(best_settings, name, arithmetic, options)
        build = partial(
            peer, name, folder, arithmetic, kept(folder / f"{name}-{arithmetic}-settings.json", trial)
        )
        contenders[f"peer {arithmetic}"] = build, options.peer_python, turns
        long_turns = [case if size_of(case) == "long" else None for case in turns]
        if "whisper" in name and any(long_turns):
            contenders[f"peer {arithmetic} batched"] = partial(build, True), options.peer_python, long_turns
    rounds, results = race(contenders), {}
    for case in options.cases:
        script = [(folder / f"{size_of(case)}.txt").read_text()] if "whisper" in name else expected[case]
        taken = {label: [turn for turn in each if turn.get("case") == case] for label, each in rounds.items()}
        results[case] = summarize(
            {label: each for label, each in taken.items() if each}, expected[case], script
        )
    return results


def summarize(turns: dict[str, list[Any]], expected: list[str], script: list[str]) -> dict[str, Any]:
    rows = {
        label: {
            "seconds": statistics.median(turn["seconds"] for turn in each),
            "word_error_rate": word_error_rate(each[0]["texts"], script),
            "equals_transformers": all(turn["texts"] == expected for turn in each),
        }
        for label, each in turns.items()
    }
    for label, (arithmetic, aim) in RIVALS.items():
        rival = min(
            (other for other in rows if arithmetic in other), key=lambda other: rows[other]["seconds"]
        )
        ratios = [a["seconds"] / b["seconds"] for a, b in zip(turns[rival], turns[label], strict=True)]
        row, speedup = rows[label], Estimate.of(ratios)
        is_as_good = row["word_error_rate"] <= rows[f"peer {arithmetic}"]["word_error_rate"]
        holds = (row["equals_transformers"] if label == EXACT else is_as_good) and speedup.median >= aim
        row |= {"against": rival, "speedup": vars(speedup), "aim": aim, "holds": holds}
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)}; by default all")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep models and sounds here, and use those there"
    )
    parser.add_argument("--prepare", action="store_true", help="only fill that folder, and time nothing")
    parser.add_argument("--max-kl", type=float, help=f"by default {MAX_KL}")
    parser.add_argument("--peer-python", default=sys.executable, metavar="PATH")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="for 5 minutes of speech")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"there is no model {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        options.keep.mkdir(parents=True, exist_ok=True)
        record(options.keep)
        results = {name: measure(name, options) for name in options.models or MODELS}
    if options.json:
        facts = {"machine": workloads.machine(), "figures": "measured", "max_kl": options.max_kl or MAX_KL}
        print(json.dumps(facts | {"models": results}, indent=2))
        return
    print(f"Measured on {workloads.machine()}. A speed-up is over the peer's fastest way.")
    for name, cases in results.items():
        for case, rows in cases.items():
            print(f"\n{name}, {case}")
            for label, row in rows.items():
                line = f"  {label:21}{row['seconds']:7.3f} s  {row['word_error_rate']:6.1%} of words wrong"
                line += "  transformers' text" if row["equals_transformers"] else "  another text      "
                if "speedup" in row:
                    line += f"  {row['speedup']['median']:.2f} times, "
                    line += f"which {'meets' if row['holds'] else 'misses'} the aim"
                print(line.rstrip())


if __name__ == "__main__":
    main()
