"""The split predictor on families that it never saw, beside balancing the FLOPs. `split.py` runs it."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator

import torch
import transformers
from torch import nn

from intarsia.distributed.crew import Crew
from intarsia.graph.capture import capture
from intarsia.graph.interpreter import fold_constants
from intarsia.graph.ir import Graph
from intarsia.graph.signature import Signature
from intarsia.placement.split.cnn import Cnn
from intarsia.placement.split.links import measure_links
from intarsia.placement.split.predictor import LayerTimer, judge_cut, train
from intarsia.placement.split.team import make_team
from intarsia.timing import Deadline

# One pass would rank the cuts by the machine's drift as much as by the layers.
PASSES = 15


def plain(channels: list[int], kernel: int, padding: int, widths: list[int]) -> nn.Module:
    """A 0 among the channels is a pooling."""
    layers, previous = [], channels[0]
    for width in channels[1:]:
        layers += (
            [nn.Conv2d(previous, width, kernel, padding=padding), nn.ReLU()] if width else [nn.MaxPool2d(2)]
        )
        previous = width or previous
    head = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), *head[:-1])


def families() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    image = torch.randn(1, 3, 224, 224)
    yield "LeNet-5", plain([1, 6, 0, 16, 0], 5, 0, [400, 120, 84, 10]), torch.randn(1, 1, 32, 32)
    depths = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}
    for size, own in depths.items():
        basic = {"layer_type": "basic", "hidden_sizes": [64, 128, 256, 512]} if size < 50 else {}
        config = transformers.ResNetConfig(depths=own, num_labels=1000, **basic)
        yield f"ResNet-{size}", transformers.ResNetForImageClassification(config), image
    vgg = [3, 64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512, 0]
    yield "VGG16", plain(vgg, 3, 1, [25088, 4096, 4096, 1000]), image
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    yield "MobileNetV2", transformers.MobileNetV2ForImageClassification(config), image


def graph_of(network: nn.Module, x: torch.Tensor) -> Graph:
    signature = Signature.of(network)
    return fold_constants(capture(network, signature, [signature.name((x,), {})], None).entry.graph)


@torch.no_grad()
def evaluate(devices: list[str], backends: dict[str, list[str]]) -> dict:
    """A cut's cost is the pipeline's interval, from the layers' measured times and the measured link."""
    team, results = make_team(devices, "throughput", backends, None, None), {}
    with contextlib.closing(Crew(team.sites, team.timeout_s)) as crew:
        crew.connect()
        model, training = train(crew, team, Deadline(180))
        timer, link = LayerTimer(crew, team), measure_links(crew)[0, 1]
        cnns = {name: Cnn(graph_of(network.eval(), x)) for name, network, x in families()}
        passes = [{name: timer(cnn) for name, cnn in cnns.items()} for _ in range(PASSES)]
        for name, cnn in cnns.items():
            layer_ms = torch.stack([own[name] for own in passes]).median(0).values
            costs = cnn.cut_costs(layer_ms, link, "throughput")
            done = torch.cat([torch.zeros(1), cnn.flops.cumsum(0)])
            cuts = {
                "predictor": model.ranked_cuts(cnn, link, "throughput")[0],
                "flops": int((done - done[-1] / 2).abs().argmin()),
            }
            results[name] = {
                f"{rule}_{figure}": value
                for rule, cut in cuts.items()
                for figure, value in zip(("regret", "layer_accuracy"), judge_cut(cut, costs), strict=True)
            }
    results["mean"] = {
        key: statistics.fmean(own[key] for own in results.values()) for key in results["VGG16"]
    }
    return results | {"training": {"networks": training.networks, "layers": training.layers}}
