"""`wasm32`: its kernels and an exported BERT, under Node and in Chromium."""

import json
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from helpers import optimize, relative_error, tiny_bert
from playwright.sync_api import sync_playwright
from torch import nn
from torch.export import Dim

import intarsia
from intarsia.native import toolchain, zig
from intarsia.native.targets import WASM_SIMD

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="needs node")

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
HELPERS = """
const plain = ({ data, shape }) => ({ data: Array.from(data), shape });
const failure = async (work) => {
    try { await work(); } catch (error) { return `${error.code} ${error.message}`; }
};
"""


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    return tiny_bert(layers=1)


@pytest.fixture(scope="module")
def folder(bert, tmp_path_factory):
    ids, sizes = torch.randint(100, (2, 56)), {0: Dim("batch"), 1: Dim("length", max=64)}
    fast = optimize(bert, kwargs={"input_ids": ids}, dynamic_shapes={"input_ids": sizes})
    library = intarsia.export(fast, tmp_path_factory.mktemp("wasm") / "a #1 folder", "wasm32", name="bert")
    assert library.precisions == ["int16"]
    return tmp_path_factory.getbasetemp() / library.output


def node(*arguments, source=None, folder=None):
    return subprocess.run(["node", *arguments], input=source, cwd=folder, capture_output=True, text=True)


def evaluate(folder, body, **given):
    """What the body of an async function returns. It sees `Model`, an open `model` and what is given."""
    source = f"""
        import {{ Model }} from "./model.mjs";
        import fs from "node:fs";
        {HELPERS}
        const model = await Model.open(), {{ {", ".join(given)} }} = {json.dumps(given)};
        console.log(JSON.stringify(await (async () => {{ {body} }})()));
    """
    done = node("--input-type=module", source=source, folder=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def error_of(output, expected):
    assert output["shape"] == list(expected.shape)
    return relative_error(torch.tensor(output["data"]).view(expected.shape), expected)


def test_the_kernels_agree_with_float64_in_every_arithmetic(tmp_path):
    unused = ("direct.c", "bands.c", "resizing.c", "moments.c", "winograd.c")
    tested = toolchain.LIBRARY_FILES[: toolchain.LIBRARY_FILES.index("selftest.c") + 1]
    source = WASM_SIMD.defines + toolchain.c_source(*(file for file in tested if file not in unused))
    compiled = toolchain.compile_object(source, "wasm32-wasi", *WASM_SIMD.flags.split())
    options = ["--no-entry", "--export=self_test", "--allow-undefined", "-z", "stack-size=1048576"]
    zig.run([zig.binary(), "wasm-ld", *options, compiled, "-o", tmp_path / "kernels.wasm"])
    script = """
        const module = new WebAssembly.Module(require("fs").readFileSync("kernels.wasm"));
        const env = { exp: Math.exp, logf: Math.log, fmaxf: Math.max, fminf: Math.min };
        const { self_test, memory } = new WebAssembly.Instance(module, { env }).exports;
        console.log(`wrong: ${Buffer.from(memory.buffer, self_test(), 64).toString().split("\\0")[0]}`);
    """
    done = node(source=script, folder=tmp_path)
    assert done.stdout == "wrong: \n", done.stderr


def test_node_gives_pytorchs_answers_at_any_shape_and_with_padding(bert, folder):
    calls = [{"input_ids": torch.randint(100, shape)} for shape in ((1, 1), (3, 7), (2, 64), (5, 49))]
    calls[-1]["attention_mask"] = (torch.arange(49) < torch.tensor([[49], [1], [20], [48], [7]])).long()
    lists = [{name: tensor.tolist() for name, tensor in call.items()} for call in calls]
    body = "return calls.map((call) => model.run(call)).map((outputs) => Object.values(outputs).map(plain));"
    for call, outputs in zip(calls, evaluate(folder, body, calls=lists), strict=True):
        for output, expected in zip(outputs, bert(**call).to_tuple(), strict=True):
            assert error_of(output, expected) < 1e-3


def test_ids_may_come_in_any_kind_of_array(bert, folder):
    body = """
        const wide = BigInt64Array.from(ids, BigInt), shifted = BigInt64Array.of(0n, ...wide).subarray(1);
        const forms = [ids, [ids], wide, shifted, [Int32Array.from(ids)]];
        forms.push({ data: ids, shape: [1, 3] }, { data: wide, dims: [1n, 3n] });
        return forms.map((input_ids) => plain(model.run({ input_ids }).last_hidden_state));
    """
    first, *others = evaluate(folder, body, ids=[5, 99, 0])
    assert error_of(first, bert(torch.tensor([[5, 99, 0]])).last_hidden_state) < 1e-3
    assert others == [first] * 6


def test_bad_calls_throw_with_the_cause_and_leave_the_model_usable(folder):
    expected = {
        "{ input_ids: [1, 100] }": "BAD_INDEX An index, such as a token id, lies outside its table.",
        "{ input_ids: [2n ** 32n] }": "BAD_INDEX",
        "{ input_ids: Array(65).fill(1) }": "BAD_SHAPE",
        "{ input_ids: [[[1]]] }": "BAD_SHAPE input_ids has rank 3",
        "{ input_ids: [[1, 2], [3]] }": "BAD_SHAPE The rows of input_ids differ in length",
        "{ input_ids: { data: [1, 2], shape: [1, 3] } }": "BAD_SHAPE input_ids has 2 values",
        "{ input_ids: { data: [1, 2], shape: [-1, -2] } }": "BAD_SHAPE input_ids has the shape [-1,-2]",
        "{ input_ids: [1.5] }": "BAD_ARGUMENT input_ids holds 1.5",
        "{ input_ids: [2n ** 64n] }": "BAD_ARGUMENT input_ids holds 18446744073709551616",
        "{ input_ids: 'hello' }": 'BAD_ARGUMENT input_ids holds "hello"',
        "{ ids: [1] }": "BAD_ARGUMENT The model has no input ids",
        "{}": "BAD_ARGUMENT The model needs the input input_ids",
        "[1]": "BAD_ARGUMENT Give the inputs by name",
    }
    body = f"""
        const good = () => plain(model.run({{ input_ids: [1, 2] }}).pooler_output), before = good();
        const messages = [];
        for (const inputs of [{", ".join(expected)}]) messages.push(await failure(() => model.run(inputs)));
        const after = good();
        model.close();
        return [before, after, messages, await failure(good)];
    """
    before, after, messages, closed = evaluate(folder, body)
    assert before == after
    assert closed == "BAD_ARGUMENT The model is closed."
    for message, start in zip(messages, expected.values(), strict=True):
        assert message.startswith(start)


def test_a_bare_path_does_not_open_the_default_model(folder):
    assert "open takes an object" in evaluate(folder, 'return await failure(() => Model.open("other"));')


def test_a_shape_that_outgrows_32_bits_is_refused(folder):
    body = """
        const zeros = { data: new BigInt64Array(2 ** 23), shape: [2 ** 17, 64] };
        return failure(() => model.run({ input_ids: zeros, attention_mask: zeros, token_type_ids: zeros }));
    """
    assert "outgrows the address space" in evaluate(folder, body)


def test_memory_grows_for_a_larger_call_and_for_nothing_else(folder):
    body = """
        const call = (rows) => model.run({ input_ids: Array(rows).fill(Array(64).fill(7)) }).pooler_output;
        const kept = call(1), copy = plain(kept), small = model.memoryBytes;
        const last = plain(call(40)).data.slice(-32), large = model.memoryBytes;
        for (let turn = 0; turn < 300; turn++) call(1), await failure(() => model.run({ input_ids: [100] }));
        return [copy, plain(kept), last, small, large, model.memoryBytes];
    """
    copy, kept, last, small, large, at_last = evaluate(folder, body)
    assert kept == copy
    assert last == pytest.approx(copy["data"], abs=1e-4)
    assert small < large == at_last


def test_damaged_files_are_refused_by_name(folder):
    body = """
        const open = (damaged, change) => failure(async () => (await Model.open({
            read: (name) => (name === damaged ? change : (bytes) => bytes)(fs.readFileSync(name)),
        })).selfTest());
        const flipped = (bytes) => ((bytes[bytes.length >> 1] ^= 64), bytes);
        const doubled = (bytes) => Buffer.concat([bytes, bytes]), cut = (bytes) => bytes.subarray(0, 100);
        return Promise.all([
            open("bert.weights", flipped), open("bert.weights", cut), open("bert.weights", doubled),
            open("bert.wasm", cut), open("model.json", cut), open("checks.npz", (bytes) => bytes.fill(0)),
            failure(() => Model.open({ folder: "nowhere" })),
        ]);
    """
    causes = ["fail their checksum", "have 100 bytes", "cut off, or from another", "bert.wasm is damaged"]
    causes += ["model.json is damaged", "WRONG_ANSWER", "Can't read model.json"]
    for message, cause in zip(evaluate(folder, body), causes, strict=True):
        assert cause in message


def test_state_is_carried_and_special_values_are_pytorchs(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

        def forward(self, x, keep):
            return {"logs": x.log_softmax(-1) * self.calls.add_(1), "kept": keep & (x > 0)}

    model, keep = Counter().eval(), torch.tensor([True, False, True])
    intarsia.export(optimize(model, (torch.randn(2, 3), keep)), tmp_path, "wasm32")
    body = """
        const inputs = { x: [[1, 2, -3], [NaN, 1, Infinity]], keep: [true, false, true] };
        const outputs = [model.run(inputs), model.run(inputs)][1];
        const refused = await failure(() => model.run({ ...inputs, keep: Uint8Array.of(1, 2, 0) }));
        return [Object.values(outputs).map(({ data }) => Array.from(data, String)), refused];
    """
    (logs, kept, calls), refused = evaluate(tmp_path, body)
    x = torch.tensor([[1, 2, -3], [torch.nan, 1, torch.inf]])
    expected = [model(x, keep), model(x, keep)][1]
    assert list(map(float, logs)) == pytest.approx(expected["logs"].flatten().tolist(), nan_ok=True)
    assert (list(map(int, kept)), calls) == (expected["kept"].flatten().tolist(), ["2"])
    assert refused.startswith("BAD_ARGUMENT keep holds 2")


def test_the_self_test_and_the_example_run_from_anywhere(folder):
    tested, example = node(folder / "self_test.mjs"), node(folder / "example.mjs")
    assert (tested.returncode, tested.stdout[:6]) == (0, "passed")
    assert example.stdout.startswith("last_hidden_state [2, 56, 32]")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_gives_pytorchs_answers(bert, folder):
    ids, handler = torch.randint(100, (2, 50)), partial(SimpleHTTPRequestHandler, directory=folder)
    script = f"""async (input_ids) => {{
        {HELPERS}
        const {{ Model }} = await import("./model.mjs");
        const missing = await failure(() => Model.open({{ folder: "nowhere" }}));
        return [plain((await Model.open()).run({{ input_ids }}).last_hidden_state), missing];
    }}"""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            shown = page.get_by_text("Self-test").inner_text()
            output, missing = page.evaluate(script, ids.tolist())
        finally:
            server.shutdown()
    assert shown.startswith("Self-test passed")
    assert error_of(output, bert(ids).last_hidden_state) < 1e-3
    assert "the status 404" in missing
