"""Text generation against llama.cpp, on all cores, at a KL divergence no higher than each of its files'.

    python benchmarks/generation.py --work FOLDER [--models ID,...] [--formats F16,...] [--parts NAME,...]

It needs cmake and a C++ compiler. The folder keeps llama.cpp's build, and for each model its files, their KL,
llama.cpp's best settings and our artifacts. Delete whatever should be made again.

Our times are those of `generate`, which also picks the tokens. llama.cpp's are those of its steps alone.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import workloads  # isort: skip
import llama_peer
import numpy as np
import peaks
import torch
from arena import Arena

import intarsia
from intarsia.generate.decoder import Context, Run
from intarsia.generate.drafts import Ngrams
from intarsia.timing import Estimate

OURS, PEER = "intarsia", "llama.cpp"
MODELS = (workloads.SMOLLM, "HuggingFaceTB/SmolLM2-360M-Instruct")
FORMATS = ("F16", "Q8_0", "Q4_K_M")
TEXTS, TEXT_TOKENS = 4, 512
FIRST_TURN, REPLY, SECOND_TURN, TASK_TOKENS = 1024, 16, 24, 96
CODE = """def summarize(orders, tax_rate):
    total = 0
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
    shipping = 0 if total > 100 else 7.5
    return {"net": total, "tax": total * tax_rate, "shipping": shipping}
"""
TASKS = {
    "edit": f"Rename total to amount in this function, and repeat all of it.\n\n```python\n{CODE}```",
    "story": "Tell a story about a ferry.",
}
Figures = dict[str, float]


class Load(NamedTuple):
    """Sequences with random prompts, and the steps that are timed after those. With none, the prompt is."""

    prompt: int
    steps: int
    sequences: int = 1

    @property
    def tokens(self) -> int:
        return self.sequences * (self.steps or self.prompt)


RACES = {
    "decode-32": Load(32, 32),
    "decode-2048": Load(2048, 32),
    "prompt-512": Load(512, 0),
    "eight": Load(32, 24, 8),
}
ALONE = ("second-turn", "drafts")
PARTS = ("kl", *RACES, *ALONE)


@dataclass(frozen=True)
class Files:
    """One model's share of the work folder."""

    work: Path
    model: str

    def __truediv__(self, name: str) -> Path:
        folder = self.work / Path(self.model).name
        folder.mkdir(parents=True, exist_ok=True)
        return folder / name

    def recall(self, name: str, find: Callable[[], Any]) -> Any:
        if not (path := self / f"{name}.json").exists():
            path.write_text(json.dumps(find()))
        return json.loads(path.read_text())

    def peer(self, form: str) -> llama_peer.Model:
        return llama_peer.Model(self.work, self / f"{form}.gguf", torch.get_num_threads())


def unseen_texts(model: str) -> list[list[int]]:
    """Spread over Python's language reference, which none of our samples quotes."""
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(model)(" ".join(workloads.sentences()))["input_ids"]
    return [ids[start : start + TEXT_TOKENS] for start in range(0, len(ids), len(ids) // TEXTS)][:TEXTS]


def quality(files: Files, logits_of: Callable[[list[int]], np.ndarray]) -> Figures:
    """The mean KL divergence from transformers in fp32, in nats a token, and the top tokens' agreement."""
    texts, path = files.recall("texts", partial(unseen_texts, files.model)), files / "fp32.npy"
    if not path.exists():
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(files.model, dtype=torch.float32)
        with torch.no_grad():
            np.save(path, model(torch.tensor(texts), use_cache=False).logits.numpy())
    kl, agreeing = 0.0, 0
    for ids, expected in zip(texts, np.load(path, mmap_mode="c"), strict=True):
        for pair in zip(*(torch.from_numpy(x).split(8) for x in (expected, logits_of(ids))), strict=True):
            want, got = (logits.double().log_softmax(-1) for logits in pair)
            kl += float((want.exp() * (want - got)).sum())
            agreeing += int((want.argmax(-1) == got.argmax(-1)).sum())
    return {"kl": kl / (TEXTS * TEXT_TOKENS), "top1_agreement": agreeing / (TEXTS * TEXT_TOKENS)}


def peers_quality(files: Files, form: str) -> Figures:
    """Without flash attention, which sums in 16 bits."""
    llama_peer.convert(files.work, files.model, files / f"{form}.gguf")
    return files.recall(
        f"{form}.kl", lambda: quality(files, llama_peer.Context(files.peer(form), TEXT_TOKENS, False).logits)
    )


def optimize(files: Files, form: str, max_kl: float) -> None:
    if not (path := files / f"{form}.intarsia").exists():
        budget = [] if form == "F16" else ["--max-kl", max_kl]
        llama_peer.run(sys.executable, "-m", "intarsia", "optimize", files.model, "-o", path, *budget)


class Peer:
    def __init__(self, files: Files, form: str) -> None:
        self._files, self._form, self._model = files, form, files.peer(form)
        self.facts: dict[str, Any] = {}

    def turns(self, part: str) -> Callable[[], Figures]:
        name = f"{self._form}.{part}.flash-{self._model.threads}-threads"
        flash = self._files.recall(name, partial(self._gains_from_flash, RACES[part]))
        rate = self._rate(RACES[part], flash)
        return lambda: {"tokens_per_second": rate(), "flash_attention": flash}

    def _gains_from_flash(self, load: Load) -> bool:
        rates = [self._rate(load, flash) for flash in (False, True)]
        return statistics.median(rates[1]() / rates[0]() for _ in range(3)) > 1

    def _rate(self, load: Load, flash: bool) -> Callable[[], float]:
        context = llama_peer.Context(self._model, load.prompt + load.steps, flash, load.sequences)
        if load.steps:
            context.start_with(load.prompt)
        read = (load.prompt, 1, load.steps) if load.steps else (0, load.prompt, 1)
        # The first step touches the buffers.
        context.seconds_to_read(*read[:2])
        return lambda: load.tokens / context.seconds_to_read(*read)


class Clock:
    """A streamer that notes when the prompt and each new token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Timed(NamedTuple):
    ids: torch.Tensor
    first_s: float
    rest_s: float


class Ours:
    def __init__(self, files: Files, form: str) -> None:
        self._files, self._fast = files, intarsia.load(files / f"{form}.intarsia")
        self._engine, plan = self._fast._engine, self._fast.plan.generation
        self.facts = {name: getattr(plan, name) for name in ("bits_per_weight", "cache_bits", "weight_bytes")}
        self._generate(self._random(1, 32), 4)

    def turns(self, part: str) -> Callable[[], Figures]:
        if part == "kl":
            step = self._engine.decoder.step
            return partial(quality, self._files, lambda ids: step([Run(Context(), ids, len(ids))]))
        if part in ALONE:
            return self._second_turn if part == "second-turn" else self._drafts()
        load = RACES[part]
        if not load.steps:
            return lambda: {
                "tokens_per_second": load.tokens / self._generate(self._random(1, load.prompt), 1).first_s
            }
        # Only the steps after the prompt are timed, so later rounds may find it in the cache.
        return partial(self._decode, load, self._random(load.sequences, load.prompt), part == "decode-32")

    def _decode(self, load: Load, prompts: torch.Tensor, with_bandwidth: bool) -> Figures:
        rate = load.tokens / self._generate(prompts, 1 + load.steps).rest_s
        if not with_bandwidth:
            return {"tokens_per_second": rate}
        bandwidth = peaks.bytes_per_second(seconds=0.1)
        share = rate * self.facts["weight_bytes"] / bandwidth
        return {"tokens_per_second": rate, "bandwidth": bandwidth, "share_of_bandwidth": share}

    def _second_turn(self) -> Figures:
        first = self._generate(self._random(1, FIRST_TURN), REPLY)
        second = self._generate(torch.cat([first.ids, self._random(1, SECOND_TURN)], 1), 1)
        return {"first_s": first.first_s, "second_s": second.first_s, "share": second.first_s / first.first_s}

    def _drafts(self) -> Callable[[], Figures]:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(self._files.model)
        chat = partial(tokenizer.apply_chat_template, add_generation_prompt=True, return_tensors="pt")
        prompts = {name: chat([{"role": "user", "content": x}])["input_ids"] for name, x in TASKS.items()}
        order = [False, True]

        def turn() -> Figures:
            figures = {}
            order.reverse()
            for name, prompt in prompts.items():
                steps = self._engine.steps
                timed = {drafts: self._generate(prompt, TASK_TOKENS, drafts, stops=True) for drafts in order}
                off, on = (timed[drafts].ids.shape[1] - prompt.shape[1] for drafts in (False, True))
                figures |= {
                    f"{name}_gain": ((on - 1) / timed[True].rest_s) / ((off - 1) / timed[False].rest_s),
                    f"{name}_tokens": on,
                    f"{name}_steps": self._engine.steps - steps - off,
                    f"{name}_same_text": torch.equal(timed[True].ids, timed[False].ids),
                }
            return figures

        return turn

    def _random(self, rows: int, tokens: int) -> torch.Tensor:
        return torch.randint(self._engine.decoder.vocabulary, (rows, tokens))

    def _generate(
        self, prompts: torch.Tensor, count: int, drafts: bool = False, stops: bool = False
    ) -> Timed:
        clock, lengths = Clock(), {"max_new_tokens": count, "min_new_tokens": 0 if stops else count}
        with nullcontext() if drafts else mock.patch.object(Ngrams, "draft", lambda *_: []):
            began = time.perf_counter()
            ids = self._fast.generate(
                prompts, attention_mask=torch.ones_like(prompts), do_sample=False, streamer=clock, **lengths
            )
        return Timed(ids, clock.times[1] - began, clock.times[-1] - clock.times[1])


class Heat(NamedTuple):
    form: str
    part: str
    rounds: int


def prepare(side: type[Ours | Peer], files: Files, heats: Sequence[Heat]) -> tuple[Any, dict[str, Any]]:
    """Each call is the next turn of the heats, which both sides go through in the same order."""
    sides = {form: side(files, form) for form in dict.fromkeys(heat.form for heat in heats)}

    def turns() -> Iterator[Figures]:
        for form, part, rounds in heats:
            turn = sides[form].turns(part) if side is Ours or part in RACES else dict
            yield from (turn() for _ in range(rounds))

    return partial(next, turns()), {form: each.facts for form, each in sides.items()}


def medians(turns: Sequence[Figures]) -> Figures:
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def measure(files: Files, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    peers = {form: peers_quality(files, form) for form in options.formats}
    for form, figures in peers.items():
        print(f"{files.model} {form}: llama.cpp's KL is {figures['kl']:.3e}", file=sys.stderr)
    for form, figures in peers.items():
        optimize(files, form, options.kl_share * figures["kl"])
    heats = [
        Heat(form, part, 1 if part == "kl" else options.rounds)
        for form in options.formats
        for part in options.parts
        if part not in ALONE or form == options.formats[-1]
    ]
    with Arena(turn_s=None) as arena:
        arena.enter_together(
            {name: partial(prepare, side, files, heats) for name, side in ((OURS, Ours), (PEER, Peer))}
        )
        if arena.failures:
            sys.exit(f"{files.model} failed: {arena.failures}")
        for form, part, rounds in heats:
            turns = arena.race(rounds).rounds_ms
            row = {"model": files.model, "format": form, "part": part}
            row |= {name: medians(each) for name, each in turns.items()}
            if part == "kl":
                row |= {OURS: row[OURS] | arena.facts[OURS][form], PEER: peers[form]}
                row["kl_is_higher"] = row[OURS]["kl"] > row[PEER]["kl"]
            if part in RACES:
                pairs = zip(turns[OURS], turns[PEER], strict=True)
                ratios = [ours["tokens_per_second"] / peer["tokens_per_second"] for ours, peer in pairs]
                row["speedup"] = vars(Estimate.of(ratios))
            yield row


def described(row: dict[str, Any]) -> str:
    ours, peer, part = row[OURS], row[PEER], row["part"]
    if part == "kl":
        return (
            "{kl:.2e} at {bits_per_weight:.1f} bits a weight and {cache_bits:g} in the cache".format(**ours)
            + f", {'HIGHER than' if row['kl_is_higher'] else 'against'} {peer['kl']:.2e}; "
            f"top tokens agree on {ours['top1_agreement']:.1%}, against {peer['top1_agreement']:.1%}"
        )
    if part == "second-turn":
        return "starts in {second_s:.3f} s, {share:.1%} of the first turn's {first_s:.2f} s".format(**ours)
    if part == "drafts":
        return "; ".join(
            f"{name}: {ours[f'{name}_gain']:.3f} times as fast, {ours[f'{name}_tokens']:.0f} tokens in "
            f"{ours[f'{name}_steps']:.0f} steps{'' if ours[f'{name}_same_text'] else ', ANOTHER text'}"
            for name in TASKS
        )
    line = "{median:.2f} times as fast ({low:.2f} to {high:.2f}): ".format(**row["speedup"])
    line += f"{ours['tokens_per_second']:.0f} tokens a second, against {peer['tokens_per_second']:.0f} "
    line += f"with flash attention {'on' if peer['flash_attention'] else 'off'}"
    if "bandwidth" in ours:
        line += f"; weights at {ours['share_of_bandwidth']:.0%} of {ours['bandwidth'] / 1e9:.1f} GB/s"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def add_list(name: str, default: Iterable[str], note: str = "") -> None:
        listed = ",".join(default)
        parser.add_argument(name, type=lambda text: text.split(","), default=listed, help=listed + note)

    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True, metavar="FOLDER")
    add_list("--models", MODELS)
    add_list("--formats", FORMATS, ", or others that llama-quantize knows")
    add_list("--parts", PARTS, "; the last two are ours alone, at the last format")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kl-share", type=float, default=1, help="max_kl, as a share of the file's KL")
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    options.work.mkdir(parents=True, exist_ok=True)
    llama_peer.build(options.work)
    for model in options.models:
        for row in measure(Files(options.work, model), options):
            rows.append(row)
            line = f"{Path(model).name} {row['format']:<6} {row['part']:<11} {described(row)}"
            print(line, file=sys.stderr if options.json else sys.stdout, flush=True)
    peer = f"the llama.cpp of llama-cpp-python {llama_peer.VERSION}"
    result = {"machine": workloads.machine(), "figures": "measured", "peer": peer, "rows": rows}
    print(
        json.dumps(result, indent=2) if options.json else f"\nMeasured on {result['machine']}, against {peer}"
    )


if __name__ == "__main__":
    main()
