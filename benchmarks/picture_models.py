"""Picture models for `models.py`, at their real sizes and with random weights."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import transformers as hf
from diffusers import AutoencoderKL, UNet2DModel
from torch import nn

Inputs = dict[str, torch.Tensor]
Build = Callable[[], tuple[nn.Module, Inputs]]
_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)
# At size 1 a swish amplifies large inputs more than small ones. A mobile network has no norm that holds it
# back, so a brighter picture would grow a hundredfold. At this size it is nearly a ReLU.
_SWISHES, _SWISH_SIZE = ("SiLU", "SiLUActivation", "Hardswish"), 4


def _unit(
    before: int, after: int, taps: int, stride: int = 1, groups: int = 1, then: type = nn.ReLU
) -> nn.Module:
    conv = nn.Conv2d(before, after, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), then())


def _classifier(width: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)]


class Branches(nn.Module):
    """Joins what two modules make of one input."""

    def __init__(
        self, join: Callable[..., torch.Tensor], main: nn.Module, side: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.join, self.main, self.side = join, main, side or nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.join(self.side(x), self.main(x))


class UNet(nn.Module):
    """Ronneberger's, with padding and batch norm, as it is used on medical scans."""

    def __init__(self, widths: tuple[int, ...] = (3, 32, 64, 128, 256, 512)) -> None:
        super().__init__()
        widening, narrowing = list(pairwise(widths)), list(pairwise(widths[:0:-1]))
        self.down, self.up = (
            nn.ModuleList(nn.Sequential(_unit(a, b, 3), _unit(b, b, 3)) for a, b in pairs)
            for pairs in (widening, narrowing)
        )
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, 2) for pair in narrowing)
        self.head = nn.Conv2d(widths[1], 1, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([enlarge(x), skipped.pop()], 1))
        return self.head(x).sigmoid()


class EDSR(nn.Module):
    """The baseline of Lim and others, which doubles a picture's size."""

    def __init__(self, width: int = 64, blocks: int = 16) -> None:
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=3, padding=1)
        self.head, self.join = conv(3, width), conv(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(conv(width, width), nn.ReLU(), conv(width, width)) for _ in range(blocks)
        )
        self.tail = nn.Sequential(conv(width, 4 * width), nn.PixelShuffle(2), conv(width, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = first = self.head(x)
        for block in self.blocks:
            x = x + block(x)
        return self.tail(self.join(x) + first)


def lenet() -> nn.Module:
    features = [
        nn.Conv2d(1, 6, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
    ]
    head = [nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)]
    return nn.Sequential(*features, nn.Flatten(), *head)


def vgg16() -> nn.Module:
    layers, before = [], 3
    for width, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            layers, before = [*layers, nn.Conv2d(before, width, 3, padding=1), nn.ReLU()], width
        layers.append(nn.MaxPool2d(2))
    head = [nn.Linear(512 * 49, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(7), nn.Flatten(), *head)


def densenet121(growth: int = 32) -> nn.Module:
    def narrowing(before: int, after: int, taps: int) -> list[nn.Module]:
        return [nn.BatchNorm2d(before), nn.ReLU(), nn.Conv2d(before, after, taps, padding="same", bias=False)]

    layers, width = [_unit(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        if width > 64:
            layers, width = [*layers, *narrowing(width, width // 2, 1), nn.AvgPool2d(2)], width // 2
        for _ in range(count):
            new = nn.Sequential(*narrowing(width, 4 * growth, 1), *narrowing(4 * growth, growth, 3))
            layers, width = [*layers, Branches(lambda *parts: torch.cat(parts, 1), new)], width + growth
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), *_classifier(width))


def mobilenet_v3() -> nn.Module:
    """The large one. A block is its taps, its inner and outer widths, its stride, and its gate's width."""
    blocks = [(3, 16, 16, 1, 0), (3, 64, 24, 2, 0), (3, 72, 24, 1, 0), (5, 72, 40, 2, 24)]
    blocks += [*[(5, 120, 40, 1, 32)] * 2, (3, 240, 80, 2, 0), (3, 200, 80, 1, 0), *[(3, 184, 80, 1, 0)] * 2]
    blocks += [
        (3, 480, 112, 1, 120),
        (3, 672, 112, 1, 168),
        (5, 672, 160, 2, 168),
        *[(5, 960, 160, 1, 240)] * 2,
    ]
    layers, before = [_unit(3, 16, 3, 2, then=nn.Hardswish)], 16
    for taps, inner, after, stride, gate in blocks:
        then = nn.Hardswish if after >= 80 else nn.ReLU
        block = nn.Sequential(*([_unit(before, inner, 1, then=then)] if inner != before else []))
        block.append(_unit(inner, inner, taps, stride, inner, then))
        if gate:
            excite = [nn.Conv2d(inner, gate, 1), nn.ReLU(), nn.Conv2d(gate, inner, 1), nn.Hardsigmoid()]
            block.append(Branches(torch.mul, nn.Sequential(nn.AdaptiveAvgPool2d(1), *excite)))
        block.append(_unit(inner, after, 1, then=nn.Identity))
        layers, before = [*layers, Branches(torch.add, block) if before == after else block], after
    head = [
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(960, 1280),
        nn.Hardswish(),
        nn.Linear(1280, 1000),
    ]
    return nn.Sequential(*layers, _unit(160, 960, 1, then=nn.Hardswish), *head)


def r3d18() -> nn.Module:
    """ResNet-18 over video, with 3D convolutions."""

    def unit(before: int, after: int, *window: object) -> list[nn.Module]:
        return [nn.Conv3d(before, after, *window, bias=False), nn.BatchNorm3d(after)]

    layers = [*unit(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.ReLU()]
    for before, after in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        main = nn.Sequential(
            *unit(before, after, 3, after // before, 1), nn.ReLU(), *unit(after, after, 3, 1, 1)
        )
        side = nn.Sequential(*unit(before, after, 1, 2)) if after > before else None
        layers += [Branches(torch.add, main, side), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(512, 400))


def efficientnet_b0() -> nn.Module:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    model = hf.EfficientNetForImageClassification(hf.EfficientNetConfig(**sizes, num_labels=1000))
    # Its own is a window larger than the picture, which OpenVINO refuses.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return model


def detr() -> nn.Module:
    return hf.DetrForObjectDetection(
        hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), num_labels=91)
    )


class InAnyOrder(nn.Module):
    """RT-DETR lists its 300 queries by their scores, and near ties swap even between two runtimes in fp32."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.detector(pixel_values)
        return tuple(x.sort(1).values for x in (found.logits, found.pred_boxes))


def rt_detr() -> nn.Module:
    widths = [64, 128, 256, 512]
    backbone = hf.RTDetrResNetConfig(
        depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4]
    )
    config = hf.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=3,
        num_labels=80,
    )
    return InAnyOrder(hf.RTDetrForObjectDetection(config))


def yolos() -> nn.Module:
    sizes = {
        "hidden_size": 192,
        "num_attention_heads": 3,
        "intermediate_size": 768,
        "image_size": [800, 1333],
    }
    return hf.YolosForObjectDetection(
        hf.YolosConfig(**sizes, use_mid_position_embeddings=False, num_labels=91)
    )


def diffusion_unet() -> nn.Module:
    """DDPM's, for CIFAR-10."""
    return UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
    )


def vae_decoder() -> nn.Module:
    """Stable Diffusion's."""
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return AutoencoderKL(**blocks, block_out_channels=(128, 256, 512, 512), layers_per_block=2).decoder


@torch.no_grad()
def _at_unit_scale(model: nn.Module, inputs: Inputs) -> nn.Module:
    """Scale each layer to outputs of size 1, as in a trained model. As initialized, many fade or explode."""

    is_swish = any(getattr(part, "groups", 1) > 1 for part in model.modules()) and any(
        type(part).__name__ in _SWISHES for part in model.modules()
    )

    def rescale(layer: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
        hooks.pop(layer).remove()
        # Rounded, so that the weights don't depend on the order of a sum.
        size = torch.exp2((4 * output.square().mean().sqrt().log2()).round() / 4)
        if is_swish and output.dim() == 4 and output.shape[-1] > 1:
            size /= _SWISH_SIZE
        if not size > 0:
            return output
        for parameter in layer.parameters():
            parameter /= size
        return output / size

    hooks = {
        part: part.register_forward_hook(rescale) for part in model.modules() if isinstance(part, _LAYERS)
    }
    model(**inputs)
    for unused in hooks.values():
        unused.remove()
    return model


def _taking(make: Callable[[], nn.Module], **given: tuple[int, ...] | Callable[[], torch.Tensor]) -> Build:
    """An input is the shape of some noise, or a function that makes it."""

    def build() -> tuple[nn.Module, Inputs]:
        torch.manual_seed(0)
        inputs = {name: how() if callable(how) else torch.randn(how) for name, how in given.items()}
        return _at_unit_scale(make().eval(), inputs), inputs

    return build


def _from_config(kind: type, **settings: object) -> Callable[[], nn.Module]:
    return lambda: kind(kind.config_class(**settings))


_USUAL = (1, 3, 224, 224)


def _imagenet(kind: type, **settings: object) -> Build:
    return _taking(_from_config(kind, num_labels=1000, **settings), pixel_values=_USUAL)


MODELS: dict[str, Build] = {
    "lenet-5": _taking(lenet, input=(1, 1, 32, 32)),
    "vgg16": _taking(vgg16, input=_USUAL),
    "resnet-18": _imagenet(
        hf.ResNetForImageClassification, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
    "densenet-121": _taking(densenet121, input=_USUAL),
    "regnet-y-800mf": _imagenet(
        hf.RegNetForImageClassification,
        depths=[1, 3, 8, 2],
        hidden_sizes=[64, 128, 320, 768],
        groups_width=16,
    ),
    "mobilenet-v2": _imagenet(hf.MobileNetV2ForImageClassification),
    "mobilenet-v3": _taking(mobilenet_v3, input=_USUAL),
    "efficientnet-b0": _taking(efficientnet_b0, pixel_values=_USUAL),
    "convnext-tiny": _imagenet(hf.ConvNextForImageClassification, layer_scale_init_value=0.5),
    "mobilevit-small": _taking(
        _from_config(hf.MobileViTForImageClassification, num_labels=1000), pixel_values=(1, 3, 256, 256)
    ),
    "swin-tiny": _imagenet(hf.SwinForImageClassification),
    "vit-small": _imagenet(
        hf.ViTForImageClassification, hidden_size=384, num_attention_heads=6, intermediate_size=1536
    ),
    "clip": _taking(
        _from_config(hf.CLIPModel), input_ids=lambda: torch.randint(49000, (2, 16)), pixel_values=_USUAL
    ),
    "siglip": _taking(_from_config(hf.SiglipVisionModel), pixel_values=_USUAL),
    "segformer-b0": _taking(
        _from_config(hf.SegformerForSemanticSegmentation, num_labels=150), pixel_values=(1, 3, 512, 512)
    ),
    "unet": _taking(UNet, x=(1, 3, 256, 256)),
    "deeplab-v3": _taking(
        _from_config(hf.MobileNetV2ForSemanticSegmentation, output_stride=8, num_labels=21),
        pixel_values=(1, 3, 513, 513),
    ),
    "depth-anything": _taking(
        _from_config(hf.DepthAnythingForDepthEstimation), pixel_values=(1, 3, 518, 518)
    ),
    "detr": _taking(detr, pixel_values=(1, 3, 480, 640)),
    "rt-detr": _taking(rt_detr, pixel_values=(1, 3, 640, 640)),
    "yolos-tiny": _taking(yolos, pixel_values=(1, 3, 512, 672)),
    "diffusion-unet": _taking(diffusion_unet, sample=(1, 3, 32, 32), timestep=lambda: torch.tensor([500])),
    "vae-decoder": _taking(vae_decoder, sample=(1, 4, 16, 16)),
    "edsr": _taking(EDSR, x=(1, 3, 96, 96)),
    "r3d-18": _taking(r3d18, input=(1, 3, 16, 112, 112)),
}
