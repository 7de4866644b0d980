"""Exported libraries that generate: from C, from `model.py`, and under Node."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from clocks import Priced
from helpers import in_process, optimize, python, tiny_lm
from talkers import TEXT, byte_tokenizer

import intarsia
from intarsia.api import standalone
from intarsia.errors import InputError, ToleranceError
from intarsia.generate.engine import Request
from intarsia.generate.sampling import Sampling
from intarsia.standalone import platforms
from intarsia.standalone.model import Model, ModelError, Status
from intarsia.timing import timed_by

PROMPT = [3 + n * n % 317 for n in range(600)]
TEMPLATE = """{{ bos_token }}{% for m in messages %}
  {% if m.role == "tool" %}{{ raise_exception("No tools") }}{% endif %}
  {% generation %}{{ m.role }}: {{ m.content | tojson }}{{ eos_token }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""
WITH_ONLY = "import sys; sys.modules.update(dict.fromkeys('torch transformers intarsia {}'.split()))\n"


class Exported:
    """A Phi-3 by the command. Past 100 tokens, it reads its whole text again with other frequencies."""

    def __init__(self, folder):
        torch.manual_seed(0)
        rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 6.0}
        sizes = {"vocab_size": 330, "max_position_embeddings": 600, "original_max_position_embeddings": 100}
        self.original = tiny_lm("phi3", num_hidden_layers=1, rope_parameters=rope, **sizes)
        self.original.generation_config.no_repeat_ngram_size = 200
        self.tokenizer, self.folder = byte_tokenizer(), folder / "out"
        self.tokenizer.chat_template = TEMPLATE
        for part in (self.original, self.tokenizer):
            part.save_pretrained(folder)
        (samples := folder / "samples.txt").write_text(TEXT.replace("? ", "?\n").replace(". ", ".\n"))
        with (
            timed_by(Priced()),
            mock.patch.object(platforms, "find_platform", return_value=platforms.this_machine()),
            mock.patch.object(standalone, "export_module", wraps=standalone.export_module) as export,
        ):
            self.result = in_process(
                "export", folder, "-o", self.folder, "--standalone", "--samples", samples
            )
        self.live, self.model = export.call_args.args[0], Model(folder=self.folder)

    def assert_greedy(self, prompt, new):
        """In one pass of transformers each token is the likeliest, or ties with that within the tolerance."""
        assert len(set(new)) > 3
        for count, token in enumerate(new):
            logits = self.original(torch.tensor([prompt + new[:count]]), use_cache=False).logits[0, -1]
            assert logits[token] >= logits.max() - 3e-3 * logits.std()


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return Exported(tmp_path_factory.mktemp("phi"))


def live_answer(module, prompt, count, **options):
    return list(module._engine.stream(Request(prompt, count, drafter=None, **options)))


def run(*command, cwd, **options):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compiled(folder, source, program, *compiler):
    flags = "-I.", "-L.", "-lmodel", "-pthread", f"-Wl,-rpath,{folder}"
    run(*compiler, source, *flags, "-o", program, cwd=folder)
    return program


def test_the_command_exports_the_step_and_says_what_it_lacks(phi):
    assert phi.result["generates"] and phi.result["methods"] == phi.model.methods == ["forward"]
    assert any("without the model's no_repeat_ngram_size" in note for note in phi.result["notes"])
    assert any(precision.startswith("w1") for precision in phi.result["precisions"])


@pytest.mark.parametrize("length", [1, 50, 90])
def test_greedy_ids_are_transformers_and_the_live_modules(phi, length):
    new = phi.model.generate(PROMPT[:length], 30, stop_tokens=[])
    phi.assert_greedy(PROMPT[:length], new)
    assert new == live_answer(phi.live, PROMPT[:length], 30)
    ended = phi.model.generate(np.array([PROMPT[:length]]), stop_tokens=[new[9]])
    assert ended == new[: new.index(new[9]) + 1]


def test_a_seed_draws_what_the_live_module_does(phi):
    settings = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
    drawn = [phi.model.generate(PROMPT[:5], 20, seed=seed, **settings) for seed in (7, 8, None)]
    assert drawn[0] == live_answer(phi.live, PROMPT[:5], 20, sampling=Sampling(**settings, seed=7), stops=[2])
    assert drawn[0] != drawn[1] != drawn[2]
    greedy = phi.model.generate(PROMPT[:5], 20)
    assert all(phi.model.generate(PROMPT[:5], 20, **{name: 0}) == greedy for name in ("temperature", "top_p"))


def test_texts_and_messages_get_transformers_ids_and_text(phi):
    tokenizer, turns = phi.tokenizer, [("user", "Why?"), ("assistant", "<b>Åse</b>"), ("user", "船は")]
    messages = [{"role": role, "content": content} for role, content in turns]
    for prompt, raw, ids in (
        (messages, False, tokenizer.apply_chat_template(messages, add_generation_prompt=True)),
        ("Why?", False, tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)),
        (TEXT, True, tokenizer(TEXT)),
    ):
        expected = tokenizer.decode(phi.model.generate(ids["input_ids"], 60), skip_special_tokens=True)
        pieces = list(phi.model.stream(prompt, 60, raw=raw))
        assert "".join(pieces) == expected == phi.model.generate(prompt, 60, raw=raw) and len(pieces) > 5


def test_bad_requests_are_refused_and_the_models_limit_is_told(phi):
    for prompt, options, code, words in (
        ([], {}, Status.BAD_ARGUMENT, "at least one token"),
        ([1.5], {}, Status.BAD_ARGUMENT, "holds float64"),
        ([[1], [2]], {}, Status.BAD_SHAPE, "one sequence"),
        ([2**32], {}, Status.BAD_ARGUMENT, "holds values"),
        ([-1], {}, Status.BAD_INDEX, "from 0 to 329"),
        ("船" * 700, {}, Status.BAD_SHAPE, "the model takes 600"),
        ([{"role": "tool", "content": ""}], {}, Status.BAD_ARGUMENT, "No tools"),
        ([{"content": ""}], {}, Status.BAD_ARGUMENT, "Message 0"),
        ([1], {"max_new_tokens": 0}, Status.BAD_ARGUMENT, "max_new_tokens"),
        ([1], {"top_k": 1.5}, Status.BAD_ARGUMENT, "whole number"),
        ([1], {"top_p": 2}, Status.BAD_ARGUMENT, "top_p"),
        ([1], {"repetition_penalty": 0}, Status.BAD_ARGUMENT, "above 0"),
        ([1], {"decoder_prompt": [1]}, Status.BAD_ARGUMENT, "no encoder"),
    ):
        with pytest.raises(ModelError, match=words) as raised:
            phi.model.generate(prompt, **options)
        assert raised.value.code == code
    with pytest.warns(UserWarning, match="limit of 600"):
        assert len(phi.model.generate(PROMPT[:598], stop_tokens=[])) == 3


def test_threads_streams_and_children_agree(phi):
    model, prompts = Model(threads=2, folder=phi.folder), [PROMPT[n : n + 9] for n in range(8)]
    expected = [model.generate(prompt, 20) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(model.generate, prompts, [20] * 8)) == expected
    in_turns = zip(*(model.stream(prompt, 20) for prompt in prompts), strict=False)
    assert list(in_turns) == list(zip(*expected, strict=False))
    if not (child := os.fork()):
        os._exit(model.generate(prompts[0], 20) != expected[0])
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("prompt", "without"), [([5, 6], "tokenizers jinja2"), ("Why?", "")])
def test_ids_need_only_numpy_and_texts_no_transformers(phi, prompt, without):
    script = f"from model import Model; print(ascii(Model().generate({prompt!r}, 9)))"
    done = python("-B", "-c", WITH_ONLY.format(without) + script, PYTHONPATH=str(phi.folder))
    assert done.stdout == f"{phi.model.generate(prompt, 9)!a}\n", done.stderr


def test_c_generates_and_no_misuse_crashes(phi, tmp_path):
    program = compiled(phi.folder, Path(__file__).with_name("converse.c"), tmp_path / "converse", "gcc")
    for length, line in zip((110, 540), run(program, cwd=phi.folder).splitlines(), strict=True):
        phi.assert_greedy(PROMPT[:length], list(map(int, line.split())))


def test_the_example_is_cpp_too_and_reads_a_second_turn_from_the_cache(phi, tmp_path):
    program = compiled(phi.folder, "generate.c", tmp_path / "example", "g++", "-Wall", "-Werror", "-pedantic")
    new = list(map(str, phi.model.generate([5, 6, 7], 32)))
    expected = f"{' '.join(new[:16])} (read 3 of 3)\n{' '.join(new[16:])} (read 1 of 19)\n"
    assert run(program, "5", "6", "7", cwd=phi.folder) == expected


def test_the_self_test_has_transformers_logits_for_the_step(phi, tmp_path):
    path = shutil.copytree(phi.folder, tmp_path / "copy") / "checks.npz"
    ids, logits = (array for name, array in np.load(path).items() if "/generate/" in name)
    expected = phi.original(torch.from_numpy(ids)).logits[0, -len(logits) :].detach()
    np.testing.assert_allclose(logits, expected, atol=2e-3)
    path.write_bytes(path.read_bytes().replace(logits.tobytes(), (logits * np.float32(1.003)).tobytes()))
    with pytest.raises(ModelError, match="logits of generate differ"):
        Model(folder=path.parent).self_test()


def test_a_library_that_cannot_generate_says_why(phi):
    def note(platform):
        portable = standalone.portable_of(phi.live, None, platform)
        assert portable.generation is None
        return portable.notes[0]

    assert "the target freestanding" in note(platforms.find_platform("freestanding"))
    points = {"decode" if name == "step" else name: x for name, x in phi.live._entry_points.items()}
    with mock.patch.object(phi.live, "_entry_points", points):
        assert "no step over a cache in pages" in note(platforms.this_machine())
    for flags, words in (([], "only go with --standalone"), (["--standalone", "--int8"], "only one")):
        with pytest.raises(InputError, match=words):
            in_process("export", "any", "-o", "out", "--max-kl", 0.1, *flags)


@pytest.mark.skipif(not shutil.which("node"), reason="needs node")
def test_node_generates(phi, tmp_path):
    intarsia.export(phi.live, tmp_path, "wasm32")
    script = f"""
        import {{ Model }} from "./model.mjs";
        const model = await Model.open(), prompt = {PROMPT[:90]};
        const options = {{ maxNewTokens: 30, stopTokens: [] }};
        await model.selfTest();
        const between = [];
        for (const id of model.stream(prompt, options)) between.push(id), model.run({{ input_ids: [5, 6] }});
        const drawn = [7, 7, 8].map((seed) => model.generate([5], {{ ...options, temperature: 1, seed }}));
        const failures = [[[330]], ["Why?"], [[5], {{ top_k: 1 }}], [[5], {{ topP: 2 }}]].map((call) => {{
            try {{ model.generate(...call); }} catch (error) {{ return error.message; }}
        }});
        console.log(JSON.stringify([model.generate(prompt, options), between, drawn, failures]));
    """
    new, between, drawn, failures = json.loads(run("node", "--input-type=module", cwd=tmp_path, input=script))
    phi.assert_greedy(PROMPT[:90], new)
    assert between == new and drawn[0] == drawn[1] != drawn[2]
    for message, words in zip(failures, ("from 0 to 329", "no tokenizer", "no option", "top_p"), strict=True):
        assert words in message


def test_a_compact_encoder_decoder_holds_its_weights_once(tmp_path):
    config = transformers.T5Config(
        vocab_size=64, d_model=64, d_kv=32, d_ff=256, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    original, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(2, 64, (1, 9))
    example = {"input_ids": ids, "decoder_input_ids": ids[:, :2]}
    optimize(original, kwargs=example, max_kl=0.02, budget_s=1).save(tmp_path / "m", compact=True)
    live, everywhere = intarsia.load(tmp_path / "m"), platforms.find_platform(None)
    two_sets = replace(
        everywhere, sets=tuple(dict.fromkeys([*platforms.this_machine().sets, everywhere.sets[-1]]))
    )
    library = standalone.export_module(live, folder := tmp_path / "out", two_sets, "model")
    assert library.kl == live.plan.kl and list(library.self_test) == library.instruction_sets
    graphs = [point.entry.graph for point in live._entry_points.values()]
    held = {weight.data_ptr(): weight.nbytes for graph in graphs for weight in graph.weights.values()}
    assert (
        library.weights_bytes < 1.05 * sum(held.values()) < sum(x.nbytes for x in original.parameters()) / 3
    )

    model, sampling = Model(folder=folder), Sampling(temperature=3.0, top_k=50, seed=1)
    answers = []
    for source in (ids, torch.randint(2, 64, (1, 200)), ids):
        answers.append(model.generate(source[0].numpy(), 70, temperature=3, seed=1, stop_tokens=[]))
        assert answers[-1] == live_answer(
            live, [0], 70, sampling=sampling, source=live._engine.decoder.encode(source)
        )
    assert answers[0] != answers[1]
    with pytest.raises(ModelError, match="token id"):
        model.generate([64])
    with pytest.raises(ToleranceError, match="rounded for good"):
        standalone.export_module(live, tmp_path / "exact", two_sets, "model", 1e-5)
