"""A diffusers pipeline, optimized and called as before."""

import pickle

import diffusers
import numpy as np
import pytest
import torch
import transformers
from helpers import Function, assert_same, nodes_on, optimize, relative_error, word_tokenizer

import intarsia
from intarsia.hf.diffusion import models_of

OPTIONS = {"num_inference_steps": 2, "output_type": "np"}


def tiny_pipeline():
    torch.manual_seed(0)
    blocks = {"block_out_channels": [8], "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        cross_attention_dim=16,
        attention_head_dim=2,
        **blocks,
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(
        **sizes, vocab_size=9, bos_token_id=2, eos_token_id=3, pad_token_id=0
    )
    (tokenizer := word_tokenizer()).model_max_length = 8
    pipeline = diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks, mid_block_add_attention=False).eval(),
        transformers.CLIPTextModel(config).eval(),
        tokenizer,
        unet.eval(),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def pictures(pipeline, prompt, **options):
    generator = torch.Generator().manual_seed(1)
    return torch.from_numpy(pipeline(prompt, generator=generator, **OPTIONS | options).images)


@pytest.fixture(scope="module")
def both():
    pipeline = tiny_pipeline()
    return pipeline, optimize(pipeline, ("one two",), OPTIONS)


def test_its_three_models_are_optimized_for_any_batch_and_the_original_stays(both):
    pipeline, fast = both
    assert isinstance(fast, diffusers.StableDiffusionPipeline) and nodes_on(fast, "native")
    entries = {piece.entry for piece in fast.plan.pieces}
    assert entries == {"text_encoder.forward", "unet.forward", "vae.decoder.forward"}
    untouched = tiny_pipeline()
    for prompt, options in [("three", {"num_inference_steps": 3}), (["one", "two"], {"guidance_scale": 1})]:
        expected = pictures(untouched, prompt, **options)
        assert relative_error(pictures(fast, prompt, **options), expected) < 1e-3
        assert torch.equal(pictures(pipeline, prompt, **options), expected)
    assert fast.stats == {"optimized_calls": (2 + 3 + 1) + (1 + 2 + 1), "fallbacks": 0}
    assert fast.scheduler is not pipeline.scheduler and not hasattr(pipeline, "plan")
    assert fast("one", num_inference_steps=1).images[0].size == (8, 8)


def test_a_loaded_one_notices_another_size_and_a_changed_denoiser(both, tmp_path):
    pipeline, fast = both
    fast.save(tmp_path / "sd.intarsia")
    with pytest.raises(intarsia.IntarsiaError, match="StableDiffusionPipeline"):
        intarsia.load(tmp_path / "sd.intarsia")
    pipeline.text_encoder.save_pretrained(tmp_path)
    loaded, changed = intarsia.load(tmp_path / "sd.intarsia", model=pipeline), tiny_pipeline()
    assert relative_error(pictures(loaded, "two"), pictures(pipeline, "two")) < 1e-3
    assert loaded.stats == {"optimized_calls": 5, "fallbacks": 0}
    with pytest.warns(intarsia.FallbackWarning, match="dimension 2"):
        larger = pictures(loaded, "two", height=16, width=8)
    assert relative_error(larger, pictures(pipeline, "two", height=16, width=8)) < 1e-3
    for each in (loaded, changed):
        each.unet.conv_out.weight.data.mul_(2)
    assert relative_error(pictures(loaded, "two"), pictures(changed, "two")) < 1e-3


def test_it_is_still_optimized_once_it_is_unpickled(both):
    pipeline, fast = both
    twin = pickle.loads(pickle.dumps(fast))
    assert relative_error(pictures(twin, "two"), pictures(pipeline, "two")) < 1e-3
    assert twin.stats == {"optimized_calls": 5, "fallbacks": 0}


def test_a_text_encoder_that_has_given_its_hidden_states_gives_the_same_ones():
    pipeline, ids = tiny_pipeline(), torch.tensor([[2, 5, 3]])
    pipeline.text_encoder = transformers.CLIPTextModelWithProjection(pipeline.text_encoder.config).eval()
    fresh = models_of(pipeline)
    expected = pipeline.text_encoder(ids, output_hidden_states=True).hidden_states
    for models in (fresh, models_of(pipeline)):
        assert_same(models["text_encoder"](ids, output_hidden_states=True).hidden_states, expected, 0)


def test_results_that_differ_by_more_than_the_tolerance_are_refused():
    """Nothing here is worth a plan, so that only the check of the results runs."""

    class Drifting(diffusers.DiffusionPipeline):
        def __init__(self, layer):
            self.register_modules(layer=layer)

        def __call__(self):
            return np.array([next(values)])

    values = iter([1.0, 1.1])
    with pytest.raises(intarsia.IntarsiaError, match=r"off by 1\.0e-01"):
        optimize(Drifting(torch.nn.Linear(2, 2)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kwargs": {"prompt": "one", "height": 7, "width": 8}}, "divisible by 8"),
        ({"dynamic_shapes": {"sample": None}}, "dynamic_shapes"),
    ],
)
def test_bad_arguments_are_named(both, arguments, message):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        optimize(both[0], **arguments)


def test_a_model_that_errs_only_on_padding_gets_one_plan_for_all_calls():
    class Masking(diffusers.DiffusionPipeline):
        def __init__(self, denoiser):
            self.register_modules(denoiser=denoiser)

        def __call__(self, tokens=64):
            return self.denoiser(x, torch.arange(64)[None] < tokens)

    def denoise(m, x, mask):
        y = m.layer(x + 1)
        return torch.where(mask[..., None], y, torch.sin(300 * y))

    x, pipeline = torch.randn(1, 64, 256), Masking(Function(denoise, layer=torch.nn.Linear(256, 256)))
    fast = optimize(pipeline, kwargs={"tokens": 64})
    assert relative_error(fast(tokens=9), pipeline(tokens=9)) < 1e-3
    assert fast.stats == {"optimized_calls": 1, "fallbacks": 0}
