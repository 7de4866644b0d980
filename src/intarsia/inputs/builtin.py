"""Stand-in samples, for when the user gives none. Images and sounds are synthetic."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from intarsia.inputs.items import Item, Modality
from intarsia.inputs.sounds import Sound

_TEXTS = (
    "Thanks, that fixed it!",
    "How long does a refund take to reach my card?",
    "The night ferry to Bergen was cancelled on Tuesday after winds in the harbour passed 90 km/h.",
    "I wanted to love this film, and the first half hour is wonderful, but then it forgets its own plot and"
    " wanders for ninety minutes. Even the music sounds tired by the end.",
    "Soak the lentils for an hour. Fry two onions until they are deep brown, add cumin, garlic and a little"
    " tomato, then simmer everything together until it thickens. Salt it only at the end.",
    "Revenue for the third quarter rose 7.4% to $182 million, helped by strong demand in Brazil and Japan. "
    "Margins narrowed, however, as freight costs climbed, and the board has delayed its decision on a "
    "second factory until March.",
    "The server returns error 502 whenever two uploads overlap. We traced it to a lock that is taken in "
    "save_chunk() and released only on the happy path, so one failed request blocks all later ones. The "
    "patch moves the release into a finally block and adds a test with eight concurrent clients.",
    "Most glaciers move in two ways at once. The ice deforms under its own weight, a little like cold "
    "honey, while the whole mass slides on a film of meltwater at its bed. Sliding is the harder one to "
    "predict, because it depends on channels that open in summer and close again in winter, hundreds of "
    "metres below anything that a satellite can see.",
    "She had kept the shop open through two floods and one very bad year, and she was not going to close it"
    " now for the sake of a letter from the bank. She read it twice, folded it into quarters, and used it "
    "to steady the short leg of the counter. Then she turned the sign around, as she did each morning at "
    "eight, and waited to see who would be first to come in out of the rain.",
    "The tenant shall give written notice at least sixty (60) days before the end of the term. If no notice"
    " is given, this agreement continues from month to month on the same conditions, except that the "
    "landlord may raise the rent once in any twelve-month period, by no more than three percent. Nothing in"
    " this section limits either party's right to end the agreement for a serious breach, provided that the"
    " other party has been told of the breach and has failed to put it right within fourteen days of being "
    "told.",
    "Patients in the treatment group recovered a median of two days sooner than those given a placebo (95% "
    "confidence interval, 0.8 to 3.1). Side effects were mild and similar in both groups. The trial has "
    "clear limits: it ran at a single hospital, it excluded anyone over seventy, and nearly a fifth of "
    "those enrolled missed their final visit. We therefore regard the result as encouraging rather than "
    "conclusive, and we recommend a larger study across several countries before any change is made to "
    "current guidelines.",
)
# Rare tokens and repeats round worse than English prose does.
_HARD_TEXTS = (
    "Der Zug nach Görlitz fällt heute wegen einer Weichenstörung aus. Fahrgäste können stattdessen den "
    "Ersatzbus nehmen, der um 18:40 Uhr hinter dem Bahnhofsgebäude abfährt.",
    "Вчера вечером в нашем доме отключили воду, и соседи до полуночи спорили во дворе, кто должен звонить "
    "мастеру. Утром всё заработало само.",
    "图书馆下周一起延长开放时间。读者可以在网上预约座位、续借图书。雨の日は傘を忘れずに持ってきてください。",
    "وصلت الشحنة متأخرة يومين بسبب العاصفة. कृपया अपना टिकट संभाल कर रखें। ¿Cuándo llegará el próximo envío?",
    "def area(w: float, h: float) -> float:\treturn max(0.0, w * h)  # https://example.com/?id=0x7f3a&v=2.718",
    "no " * 40 + "!!!! 🙂🙂🙂",
)
_QUESTIONS = (
    "what went wrong",
    "How long does it take?",
    "Who is this about, and what did they decide to do in the end?",
    "refund policy",
    "Wo und wann?",
)
PROMPTS = ("A lighthouse on a rocky coast at dusk, oil painting", "a photo of a red bicycle")
LABELS = ("a cat", "a city street at night", "a page of text")
# Landscape, portrait and square.
_PROPORTIONS = ((4, 3), (3, 4), (1, 1))
_RATE = 16_000
_VOICES: Sequence[dict[str, Any]] = (
    {},
    {"seconds": 1, "hiss": 0, "gain": 3},
    {"seconds": 2, "gain": 30},
    {"seconds": 8, "pitch_hz": 220, "hiss": 0, "gain": 3},
    {"seconds": 15, "pitch_hz": 110, "hiss": 1e-4, "gain": 3},
    {"seconds": 4, "hiss": 0.05, "gain": 0.02},
)


def samples(modality: Modality) -> list[Item]:
    if modality == "text":
        return [Item(text, "text", text) for text in (*_TEXTS, *_HARD_TEXTS)]
    kinds: Sequence[Callable[[np.random.Generator], object]] = (
        (_picture, _picture, _night, _haze, _pattern, _page)
        if modality == "image"
        else [partial(_voice, **way) for way in _VOICES]
    )
    # After the example each kind comes twice, since samples take turns to confirm a plan and to choose it.
    makers = [kind for kind in kinds for _ in range(2)][1:]
    return [
        Item(f"built-in {modality} {n}", modality, make(np.random.default_rng(n)))
        for n, make in enumerate(makers)
    ]


def lines_of_print() -> list[Item]:
    return [Item(f"built-in line {n}", "image", _line(np.random.default_rng(n))) for n in range(12)]


def pairs() -> list[Item]:
    """Questions, each with a text. A few answer themselves, since a good match scores unlike the rest."""
    texts = (*_TEXTS, *_HARD_TEXTS)
    found = [*zip(itertools.cycle(_QUESTIONS), texts), *((text[:40], text) for text in _TEXTS[2:6])]
    return [Item(text, "text", text).after(question) for question, text in found]


def in_all_proportions(pictures: Sequence[Item]) -> list[Item]:
    """At least one of each, cut from the middle of these."""
    from PIL import ImageOps

    def cut(item: Item, proportion: tuple[int, int]) -> Item:
        unit = max(min(item.content.size) // min(proportion), 1)
        return replace(item, content=ImageOps.fit(item.content, (unit * proportion[0], unit * proportion[1])))

    count = max(len(pictures), len(_PROPORTIONS))
    return [cut(pictures[n % len(pictures)], _PROPORTIONS[n % len(_PROPORTIONS)]) for n in range(count)]


def _picture(random: np.random.Generator, size: int = 320) -> Any:
    """Overlapping discs of all sizes under fine noise, which gives the edges and spectrum of a photograph."""
    from PIL import Image, ImageDraw, ImageFilter

    image = Image.new("RGB", (size, size), (120, 115, 105))
    draw = ImageDraw.Draw(image)
    for radius in sorted(4 / np.sqrt(random.uniform(0.002, 1, 600)), reverse=True):
        x, y = random.uniform(0, size, 2)
        colour = np.clip(random.normal(120, 55) + random.normal(0, 25, 3), 0, 255).astype(int)
        draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=tuple(colour))
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8))) + random.normal(0, 4, (size, size, 3))
    # Rounding hurts most in what photographs have much of: a pale sky, a wall, or shade that is out of focus.
    soft = np.asarray(image.filter(ImageFilter.GaussianBlur(20)), dtype=float)
    smooth = random.choice([25, 215, 235]) + random.normal(0, 8, 3) + 0.15 * (soft - soft.mean())
    horizon = size * random.uniform(0.2, 0.9) + 0.5 * (soft[0, :, 0] - soft.mean())
    pixels = np.where((np.arange(size)[:, None] < horizon)[..., None], smooth, pixels)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _night(random: np.random.Generator) -> Any:
    """Dim, tinted and out of focus. A flat picture rounds alike everywhere, so errors don't average out."""
    from PIL import Image, ImageFilter

    pixels = np.asarray(_picture(random).filter(ImageFilter.GaussianBlur(random.uniform(4, 12))))
    return Image.fromarray((pixels * random.uniform(0.02, 0.15, 3)).astype(np.uint8))


def _haze(random: np.random.Generator) -> Any:
    """Soft bands of muted colour, as of a horizon in fog."""
    from PIL import Image

    bands = random.uniform(30, 160) + random.normal(0, 25, (4, 1, 3)) + random.normal(0, 3, (4, 2, 3))
    return Image.fromarray(bands.clip(0, 255).astype(np.uint8)).resize((320, 320), Image.Resampling.BICUBIC)


def _pattern(random: np.random.Generator, size: int = 320) -> Any:
    """Stripes and rings in full colour, which excite features as strongly as fur, petals or fabric do."""
    from PIL import Image

    y, x = np.mgrid[:size, :size] - random.uniform(0, size, (2, 1, 1))
    waves = np.sin(np.hypot(x, y) ** 1.5 / random.uniform(20, 60)) * np.sin(np.arctan2(y, x) * 12)
    colours = random.choice([0, 255], (2, 3)) * 0.6 + np.asarray(_picture(random, size))[..., None, :] * 0.4
    return Image.fromarray(
        np.where(waves[..., None] > 0, colours[..., 0, :], 255 - colours[..., 1, :]).astype(np.uint8)
    )


def _page(random: np.random.Generator, size: int = 320) -> Any:
    """Black print on white, as in a scan or a screenshot."""
    from PIL import Image, ImageDraw

    image, lines = (
        Image.new("RGB", (size, size), "white"),
        random.permutation(_TEXTS)[: random.integers(2, 12)],
    )
    ImageDraw.Draw(image).multiline_text(
        (24, 24), "\n".join(lines), "black", font_size=random.uniform(10, 28)
    )
    return image


def _line(random: np.random.Generator) -> Any:
    """A few printed words, cut close, as a model that reads text gets them."""
    from PIL import Image, ImageDraw, ImageFilter, ImageFont

    words = random.choice(_TEXTS[2:]).split()
    text = " ".join(words[random.integers(len(words) - 8) :][: random.integers(1, 9)])
    font, margin = ImageFont.load_default(random.uniform(14, 48)), int(random.integers(2, 10))
    left, top, right, bottom = map(int, font.getbbox(text))
    paper, ink = (tuple(random.integers(*span, 3)) for span in ((215, 256), (0, 70)))
    image = Image.new("RGB", (right - left + 2 * margin, bottom - top + 2 * margin), paper)
    ImageDraw.Draw(image).text((margin - left, margin - top), text, ink, font)
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0, 1)))


def _voice(
    random: np.random.Generator,
    seconds: float = 3,
    pitch_hz: float = 140,
    hiss: float = 0.003,
    gain: float = 1,
) -> Sound:
    """Syllables: the harmonics of a gliding pitch, shaped by three formants, over a little hiss."""
    syllables = []
    for _ in range(round(seconds / 0.21)):
        count = int(_RATE * random.uniform(0.12, 0.3))
        pitch = pitch_hz * np.linspace(random.uniform(0.7, 1.3), random.uniform(0.7, 1.3), count)
        harmonics = np.arange(1, 4000 // pitch_hz)[:, None]
        formants = random.uniform((300, 900, 2300), (800, 2200, 3000))
        gains = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in formants) / harmonics
        wave = (gains * np.sin(2 * np.pi * harmonics * pitch.cumsum() / _RATE)).sum(axis=0)
        syllables.append(0.4 * wave * np.hanning(count) + random.normal(0, hiss, count))
    return Sound((gain * np.concatenate(syllables)).clip(-1, 1).astype(np.float32), _RATE)
