"""Real texts, photographs and speech from Debian's packages, and hard variants of them."""

import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from intarsia.inputs.items import Modality, read_path

PACKAGES = (
    "mate-backgrounds pocketsphinx-testdata asterisk-core-sounds-{en,es,fr,it,ru}-wav "
    "fortunes-{min,de,es,it,pl,ru,zh}"
)
_SHARE = Path("/usr/share")
_FORTUNES = {
    "en": "literature",
    "de": "de/zitate",
    "es": "es/sabiduria.fortunes",
    "it": "italia",
    "pl": "pl/pratchett",
    "ru": "ru/knowledge",
    "zh": "tang300",
}
_SPEAKERS = ("en_US_f_Allison", "es_MX_f_Allison", "fr_CA_f_June", "it_IT_m_Carlo", "ru_RU_f_IvrvoiceRU")
RATE = 16_000
Batches = list[tuple[str, list[Any]]]


def batches(modality: Modality) -> Batches:
    """Over 100 calls, each with its kind and its texts, pictures or waves."""
    make: dict[str, Callable[[np.random.Generator], Batches]] = {
        "text": _texts,
        "image": _photographs,
        "audio": _speech,
    }
    return make[modality](np.random.default_rng(0))


def _installed(name: str) -> Path:
    if not (_SHARE / name).exists():
        sys.exit(f"{_SHARE / name} is missing. Run: apt-get install {PACKAGES}")
    return _SHARE / name


def _texts(random: np.random.Generator) -> Batches:
    found: Batches = []
    for language, name in _FORTUNES.items():
        sayings = _installed(f"games/fortunes/{name}").read_text(errors="replace").split("\n%\n")
        texts = [" ".join(text.split()) for text in random.permutation(sayings) if text.strip()]
        found += [(language, [text[:600]]) for text in texts[:11]]
        found += [("long", [" ".join(texts[11:60])]), ("one word", [texts[60].split()[0]])]
        found += [("padded", [text[:300] for text in texts[61:65]] + [texts[65].split()[0]])]
        found += [("repeated", [" ".join(texts[66].split()[:1] * 40)[:400]])]
    source = Path(textwrap.__file__).read_text()
    found += [("code", [source[start : start + 400]]) for start in range(4000, 16000, 2000)]
    found += [("numbers", [", ".join(f"{x:.3f}" for x in random.normal(0, 100, 20))]) for _ in range(3)]
    return found


def _photographs(random: np.random.Generator) -> Batches:
    from sklearn.datasets import load_sample_images

    photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    photographs += [Image.open(path) for path in sorted(_installed("backgrounds/mate/nature").iterdir())]

    def crop(photograph: Image.Image) -> Image.Image:
        size = int(np.exp(random.uniform(np.log(224), np.log(min(photograph.size)))))
        left, top = (random.integers(side - size + 1) for side in photograph.size)
        return photograph.crop((left, top, left + size, top + size)).resize((320, 320))

    changes: dict[str, Callable[[Image.Image], Image.Image]] = {
        "dark": lambda image: ImageEnhance.Brightness(image).enhance(0.12),
        "overexposed": lambda image: ImageEnhance.Brightness(image).enhance(3),
        "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(8)),
        "black and white": lambda image: image.convert("1").convert("RGB"),
    }
    found = []
    for number, photograph in enumerate(photographs):
        found += [("whole", photograph), *(("crop", crop(photograph)) for _ in range(5))]
        found += [(kind, changes[kind](crop(photograph))) for kind in list(changes)[number % 2 :: 2]]
    return [(kind, [image]) for kind, image in found]


def _speech(random: np.random.Generator) -> Batches:
    folders = {name[:2]: sorted(_installed(f"asterisk/sounds/{name}").glob("*.wav")) for name in _SPEAKERS}
    folders["read aloud"] = sorted(_installed("pocketsphinx/test/data").glob("*/*.wav"))
    found = []
    for kind, paths in folders.items():
        chosen = (read_path(paths[index])[0].content for index in random.permutation(len(paths))[:40])
        sounds = [sound.at_rate(RATE) for sound in chosen]
        found += [(kind, samples) for samples in sounds[:14]]
        found += [("30 s", np.concatenate(sounds)), ("quiet", sounds[0] / 100)]
        found += [("clipped", (sounds[1] * 20).clip(-1, 1))]
        found += [("noisy", sounds[2] + random.normal(0, 0.03, len(sounds[2])).astype(np.float32))]
    return [(kind, [samples[: 30 * RATE]]) for kind, samples in found]
