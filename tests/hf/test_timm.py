"""timm's models from the command. `make` installs timm apart, so it runs in a process of its own."""

import json
import os
import sys
from pathlib import Path

import pytest
from helpers import python

import intarsia
from intarsia.hf.sources import load_source

SITE = Path(os.environ.get("TIMM_SITE") or Path(sys.prefix, "timm"))
SCRIPT = """
import json, pathlib, sys, torch
# A torchvision for CUDA lacks these beside a torch for the CPU, and timm needs neither.
for name in ("nms", "qnms") if torch.version.cuda is None else ():
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
import timm
from families import optimized, picture, results
from PIL import Image

folder = pathlib.Path(sys.argv[1])
data = {"input_size": (3, 32, 32), "crop_pct": 0.8, "mean": (0.1, 0.5, 0.9), "interpolation": "nearest"}
sizes = {"layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=data, **sizes).eval()
timm.models.save_for_hf(model, folder / "m", model_config={"label_names": list("abc")}, model_args=sizes)
cat = picture(folder / "cat.png", 70, 50)
pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open(cat))
(found,) = results(optimized(folder / "m"), cat)
print(json.dumps([found["labels"], dict(zip("abc", model(pixels[None])[0].softmax(0).tolist()))]))
"""


@pytest.mark.skipif(not SITE.is_dir(), reason=f"timm is not in {SITE}, where `make test` installs it")
def test_a_folder_keeps_its_preprocessing_and_labels(tmp_path):
    here = Path(__file__).parent
    paths = os.pathsep.join(
        filter(None, map(str, (here, here.parent, SITE, os.environ.get("PYTHONPATH", ""))))
    )
    done = python("-c", SCRIPT, tmp_path, PYTHONPATH=paths)
    assert done.returncode == 0, done.stderr
    found, expected = json.loads(done.stdout)
    assert {row["label"]: row["score"] for row in found} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("config", [{"architecture": "resnet18"}, {"model_type": "detr"}])
def test_without_timm_the_message_says_how_to_get_it(tmp_path, monkeypatch, config):
    monkeypatch.setitem(sys.modules, "timm", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(intarsia.IntarsiaError, match=r"pip install .*\[timm\]"):
        load_source(str(tmp_path))
