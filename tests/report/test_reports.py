"""The pages, in a real browser, at the widths of a laptop and of a phone."""

import shutil
from dataclasses import replace

import pytest
import torch
from compare.test_compare import cell, claims
from helpers import in_process, mlp, optimize
from playwright.sync_api import sync_playwright

from intarsia.compare.cells import Block
from intarsia.report import comparisons, plans

HOSTILE = '</title></svg><script>window.ran=1</script><img src=x>"$\\frac$ {{7*7}} ' + "x" * 90
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    cells = [
        cell(
            f"{HOSTILE} {depth}",
            name,
            ms * depth * batch**0.8,
            batch,
            block=Block("conv", depth, 8),
            detail=HOSTILE,
        )
        for name, ms in (("eager", 9), ("fast", 3), (HOSTILE, 20))
        for depth in (1, 4)
        for batch in (1, 4, 16)
    ]
    comparisons.page(claims(*cells)).write(folder / "compare.html")
    fast = optimize(mlp(), (torch.randn(4, 16),))
    pieces = [replace(piece, modules=HOSTILE) for piece in fast.plan.pieces]
    trials = [replace(trial, name=HOSTILE + trial.name) for trial in fast.plan.trials]
    plans.page(HOSTILE, replace(fast.plan, pieces=pieces, trials=trials, notes=[HOSTILE])).write(
        folder / "plan.html"
    )
    fast.save(folder / "m.intarsia")
    in_process("show", folder / "m.intarsia", "--profile", "--report", folder / "show.html")
    lost_nan = ("--backend", "onnxruntime", "--contract", "C-EXC-01", "--op", "max", "--dtype", "float32")
    in_process("check", *lost_nan, "--report", folder / "check.html")
    in_process("check", "--calibrate", "--contract", "C-PRC-01", "--report", folder / "calibration.html")
    return folder


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("compare", [HOSTILE, "Gain against depth", "Scaling with the batch", "fast is fastest"]),
        ("plan", [HOSTILE, "What runs where", "The race", "Error against speed"]),
        ("show", ["m.intarsia", "native", "Profile of forward"]),
        ("check", ["C-EXC-01", "1 violation on", "onnxruntime"]),
        ("calibration", ["C-PRC-01", "calibrated"]),
    ],
)
def test_a_page_fits_is_self_contained_and_keeps_text_as_text(browser, pages, name, shown, width):
    # With the page's own policy off, so that it can't hide a lapse in escaping.
    page, requests = browser.new_page(viewport={"width": width, "height": 800}, bypass_csp=True), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := (pages / f"{name}.html").as_uri())
    assert all(text in page.inner_text("body") for text in shown)
    page.evaluate("document.querySelectorAll('details').forEach(part => part.open = true)")
    assert requests == [address]
    assert page.locator("script, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    heights = page.evaluate(
        "[...document.querySelectorAll('svg text')].map(t => t.getBoundingClientRect().height)"
    )
    assert min(heights, default=10) >= 10
    page.close()
