"""Models of text, sound and recommendations for `models.py`, at published sizes and with random weights."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Example = tuple[nn.Module, dict[str, torch.Tensor]]
TOKENS, DECODED_TOKENS, SAMPLE_RATE = 128, 32, 16_000
# The categories of each of Criteo's 26 features, as in DLRM's Kaggle setup. Tables are cut at 100,000 rows.
CRITEO = (1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194)
CRITEO += (27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572)


class Tagger(nn.Module):
    """Two bidirectional LSTM layers, and a label for each word."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.labels = nn.Embedding(30_000, 300), nn.Linear(512, 17)
        self.lstm = nn.LSTM(300, 256, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.labels(self.lstm(self.words(input_ids))[0])


class Forecaster(nn.Module):
    """Two GRU layers over a time series, read out at the last step."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(32, 256, num_layers=2, batch_first=True), nn.Linear(256, 24)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        return self.head(self.gru(series)[0][:, -1])


class KeywordSpotter(nn.Module):
    """Log-mel features from an STFT, and then a separable network of the size of DS-CNN-M."""

    def __init__(self, width: int = 172) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        distances = torch.linspace(0, 41, 257)[None] - torch.arange(1, 41)[:, None]
        self.register_buffer("bands", (1 - distances.abs()).clamp(min=0))
        convolutions = [nn.Conv2d(1, width, (4, 10), 2, (1, 4))]
        for stride in (2, 1, 1, 1):
            convolutions += [nn.Conv2d(width, width, 3, stride, 1, groups=width), nn.Conv2d(width, width, 1)]
        self.body = nn.Sequential(*(nn.Sequential(c, nn.BatchNorm2d(width), nn.ReLU()) for c in convolutions))
        self.head = nn.Linear(width, 12)

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        power = torch.stft(sound, 512, 160, 400, self.window, return_complex=True).abs() ** 2
        return self.head(self.body((self.bands @ power + 1e-6).log()[:, None]).mean((2, 3)))


class Dlrm(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(min(rows, 100_000), width, mode="sum") for rows in CRITEO)
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)
        self.register_buffer("pairs", torch.tril_indices(len(CRITEO) + 1, len(CRITEO) + 1, -1))
        self.bottom = _perceptron(13, 512, 256, width)
        self.top = _perceptron(width + self.pairs.shape[1], 512, 512, 256).append(nn.Linear(256, 1))

    def forward(self, counts: torch.Tensor, categories: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(counts)
        features = torch.stack([dense, *map(_bag, self.tables, categories.unbind())], 1)
        products = (features @ features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1)).sigmoid()


def _bag(table: nn.EmbeddingBag, indices: torch.Tensor) -> torch.Tensor:
    """The exporter writes a bag as a loop, which is far from the best that the peers can do."""
    if torch.onnx.is_in_onnx_export():
        return nn.functional.embedding(indices, table.weight).sum(1)
    return table(indices)


def _perceptron(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())))


def _tokens(length: int = TOKENS) -> torch.Tensor:
    return torch.randint(1000, 20_000, (1, length))


def _text() -> dict[str, torch.Tensor]:
    return {"input_ids": _tokens(), "attention_mask": torch.ones(1, TOKENS, dtype=torch.int64)}


def _translation() -> dict[str, torch.Tensor]:
    return {**_text(), "decoder_input_ids": _tokens(DECODED_TOKENS)}


def _clicks(batch: int = 256, bag: int = 4) -> dict[str, torch.Tensor]:
    categories = [torch.randint(min(rows, 100_000), (batch, bag)) for rows in CRITEO]
    return {"counts": torch.rand(batch, 13), "categories": torch.stack(categories)}


def _seeded(
    model: Callable[[], nn.Module], inputs: Callable[[], dict[str, torch.Tensor]]
) -> Callable[[], Example]:
    def build() -> Example:
        torch.manual_seed(0)
        return model().eval(), inputs()

    return build


def _transformer(
    name: str, inputs: Callable[[], dict[str, torch.Tensor]] = _text, **settings: Any
) -> Callable[[], Example]:
    """What `settings` leave out is the config's default, which is the family's base model."""

    def model() -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        config = kind.config_class(**settings)
        config.use_cache = False
        return kind(config)

    return _seeded(model, inputs)


def _sizes(layers: int, width: int, heads: int, inner: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }


def _both_stacks(layers: int, heads: int, inner: int) -> dict[str, int]:
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    return {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}


MODELS: dict[str, Callable[[], Example]] = {
    "bert-small": _transformer("BertModel", **_sizes(4, 512, 8, 2048)),
    "distilbert": _transformer("DistilBertModel"),
    "distilroberta": _transformer("RobertaModel", num_hidden_layers=6, max_position_embeddings=514),
    "albert-base": _transformer("AlbertModel", **_sizes(12, 768, 12, 3072)),
    "electra-small": _transformer("ElectraModel"),
    "mobilebert": _transformer("MobileBertModel"),
    "deberta-v3-xsmall": _transformer(
        "DebertaV2Model",
        **_sizes(12, 384, 6, 1536),
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    ),
    "modernbert-base": _transformer("ModernBertModel"),
    "mpnet-base": _transformer("MPNetModel"),
    "t5-small": _transformer("T5ForConditionalGeneration", _translation),
    "marian": _transformer(
        "MarianMTModel", _translation, **_both_stacks(6, 8, 2048), d_model=512, activation_function="swish"
    ),
    "distilgpt2": _transformer("GPT2LMHeadModel", n_layer=6),
    "llama-68m": _transformer("LlamaForCausalLM", **_sizes(2, 768, 12, 3072)),
    # Mixtral 8x7B takes 187 GB. This has the widths of TinyMixtral 4x248M, and 4 of its 12 layers.
    "tinymixtral-4-layers": _transformer(
        "MixtralForCausalLM", **_sizes(4, 1024, 32, 4096), num_key_value_heads=8, num_local_experts=4
    ),
    "wav2vec2-base": _transformer(
        "Wav2Vec2ForCTC", lambda: {"input_values": torch.randn(1, 3 * SAMPLE_RATE)}
    ),
    "whisper-tiny": _transformer(
        "WhisperForConditionalGeneration",
        lambda: {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": _tokens(DECODED_TOKENS)},
    ),
    "conformer-small": _transformer(
        "ParakeetEncoder",
        lambda: {"input_features": torch.randn(1, 500, 80)},
        **_sizes(16, 176, 4, 704),
        conv_kernel_size=31,
        subsampling_factor=4,
        subsampling_conv_channels=176,
    ),
    "keyword-spotter": _seeded(KeywordSpotter, lambda: {"sound": torch.randn(1, SAMPLE_RATE)}),
    "lstm-tagger": _seeded(Tagger, lambda: {"input_ids": _tokens(64)}),
    "gru-forecaster": _seeded(Forecaster, lambda: {"series": torch.randn(1, 96, 32)}),
    "dlrm": _seeded(Dlrm, _clicks),
}
