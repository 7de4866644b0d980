"""The Python examples in the docs run as written."""

import re
from pathlib import Path

import pytest
import torch
from helpers import assert_same, mlp, python, tiny_lm
from talkers import byte_tokenizer

import intarsia

ROOT = Path(__file__).parent.parent
LANGUAGE_MODEL = "distilbert/distilgpt2"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "number"),
    [
        (p, n)
        for p in (
            "README.md",
            "docs/models.md",
            "docs/bulk.md",
            "docs/standalone.md",
            "docs/generation.md",
            "docs/contracts.md",
            "docs/control.md",
            "docs/devices.md",
            "docs/fleet.md",
            "docs/finetune.md",
            "docs/pipeline.md",
            "docs/rollout.md",
        )
        for n in range(len(examples(p)))
    ],
)
def test_an_example_runs(page, number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With more time they would only try more backends, as the tests of `optimize` do.
    source = re.sub(r'(budget_s=|"budget_s": )\d+', r"\g<1>2", examples(page)[number])
    if LANGUAGE_MODEL in source:
        # Optimizing it takes over a minute, and the server's tests have a real model.
        for part in (tiny_lm(vocab_size=330, hidden_size=64), byte_tokenizer()):
            part.save_pretrained(tmp_path / "small")
    done = python("-c", source.replace(LANGUAGE_MODEL, "small"))
    if "Vulkan can't start" in done.stderr:
        pytest.skip("there is no Vulkan driver")
    assert done.returncode == 0, done.stderr


def test_the_example_backend_is_found_by_its_entry_point(tmp_path):
    (tmp_path / "my_package.py").write_text(examples("docs/backends.md")[0])
    (metadata := tmp_path / "my_package-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[intarsia.backends]\nexported = my_package:Exported\n")
    script = """
import sys, torch, intarsia
from helpers import mlp, optimize
torch.manual_seed(0)
optimize(mlp(), (torch.ones(2, 16),), on="exported").save(sys.argv[1])
"""
    done = python("-c", script, tmp_path / "m.intarsia", PYTHONPATH=f"{tmp_path}:{ROOT / 'tests'}")
    assert done.returncode == 0, done.stderr
    with pytest.warns(intarsia.FallbackWarning, match="no installed package provides it"):
        loaded = intarsia.load(tmp_path / "m.intarsia")
    assert [piece.backend for piece in loaded.plan.pieces] == ["exported", "eager", "exported"]
    assert_same(loaded(x := torch.ones(2, 16)), mlp()(x))


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, path, anchor)
