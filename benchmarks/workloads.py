"""The models and inputs that the benchmarks share. Import this first: it silences the libraries."""

import logging
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pydoc_data.topics import topics

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
logging.disable(logging.WARNING)
warnings.simplefilter("ignore")

import numpy as np  # noqa: E402
import torch  # noqa: E402

from intarsia.hardware import cpu  # noqa: E402
from intarsia.inputs import builtin  # noqa: E402

Inputs = dict[str, torch.Tensor]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    """Plans are chosen on `samples`, and every contender's error is measured on `unseen`."""

    model: torch.nn.Module
    samples: list[Inputs]
    unseen: list[Inputs]


def machine() -> str:
    return f"{cpu().model}, {torch.get_num_threads()} threads"


def sentences() -> list[str]:
    """Real prose that every Python has: the sentences of its language reference."""
    paragraphs = (
        " ".join(block.split())
        for topic in topics.values()
        for block in topic.split("\n\n")
        if block[:1].isupper()
    )
    found = (
        sentence for paragraph in paragraphs for sentence in re.split(r"(?<=[.:?]) (?=[A-Z])", paragraph)
    )
    return list(dict.fromkeys(sentence for sentence in found if sentence[-1] in ".:?"))


def text(name: str, batch: int, tokens: int, kind: str = "AutoModel") -> Workload:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batches(texts: list[str], count: int) -> list[Inputs]:
        """Full rows, each of which starts at another text and runs on."""
        starts = np.linspace(0, len(texts), count * batch, endpoint=False).astype(int)
        rows = [" ".join(((texts[start:] + texts[:start]) * 4)[: tokens // 4]) for start in starts]
        encode = partial(tokenizer, truncation=True, max_length=tokens, return_tensors="pt")
        return [dict(encode(rows[first::count])) for first in range(count)]

    model = getattr(transformers, kind).from_pretrained(name).eval()
    model.config.use_cache = False
    own = [item.content for item in builtin.samples("text")]
    return Workload(model, batches(own, len(own)), batches(sentences(), 24 if batch == 1 else 4))


def image(name: str, kind: str = "AutoModel") -> Workload:
    import transformers

    return _on_photographs(getattr(transformers, kind).from_pretrained(name).eval(), name)


def untrained(architecture: str) -> Workload:
    """With random weights, scaled so that each layer's outputs have the size that its batch norm expects."""
    from picture_models import MODELS

    return _on_photographs(MODELS[architecture]()[0], RESNET)


def _on_photographs(model: torch.nn.Module, processor_of: str) -> Workload:
    """Crops of the two photographs that scikit-learn ships."""
    import transformers
    from sklearn.datasets import load_sample_images

    processor = transformers.AutoImageProcessor.from_pretrained(processor_of)
    random = np.random.default_rng(0)
    crops = []
    for photograph in load_sample_images().images * 2 * 14:
        size = random.integers(224, min(photograph.shape[:2]))
        top, left = (random.integers(side - size) for side in photograph.shape[:2])
        crops.append(
            dict(processor(images=photograph[top : top + size, left : left + size], return_tensors="pt"))
        )
    # Alternate samples confirm the plan, so both photographs must fall on each side.
    samples = crops[:16:2] + crops[1:16:2]
    return Workload(model, samples, crops[16:])


def speech_encoder(name: str) -> Workload:
    """The built-in sounds, which are synthetic."""
    import transformers

    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sounds = [item.content for item in builtin.samples("audio")]
    inputs = [dict(extractor(s.samples, sampling_rate=s.rate, return_tensors="pt")) for s in sounds]
    return Workload(transformers.AutoModel.from_pretrained(name).encoder.eval(), inputs[:-2], inputs[-2:])


CASES: dict[str, Callable[[], Workload]] = {
    "minilm-1x16": partial(text, MINILM, 1, 16),
    "minilm-1x128": partial(text, MINILM, 1, 128),
    "minilm-8x128": partial(text, MINILM, 8, 128),
    "resnet-50": partial(image, RESNET, "AutoModelForImageClassification"),
    "dinov2-small": partial(image, "facebook/dinov2-small"),
    "distilgpt2": partial(text, "distilbert/distilgpt2", 1, 64, "AutoModelForCausalLM"),
    "whisper-tiny": partial(speech_encoder, "openai/whisper-tiny"),
}
UNTRAINED = {name: partial(untrained, name) for name in ("mobilenet-v2", "convnext-tiny")}
"""Their errors say little about trained models, so they are left out of the means."""


def load(case: str) -> Workload:
    """One of `CASES` or `UNTRAINED`, or a text encoder as `ID@BATCHxTOKENS`."""
    if match := re.fullmatch(r"(?:(.+)@|minilm-)(\d+)x(\d+)", case):
        return text(match[1] or MINILM, int(match[2]), int(match[3]))
    return (CASES | UNTRAINED)[case]()
