"""An .onnx file as the model, against ONNX Runtime and against the module that it was exported from."""

import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from helpers import command_json, in_process, optimize, relative_error, reloaded, tiny_bert, word_tokenizer
from torch import nn
from torch.nn import functional as F

import intarsia
from intarsia.api.module_runner import ModuleRunner
from intarsia.api.predictions import predict
from intarsia.errors import InputError
from intarsia.graph.capture import capture
from intarsia.graph.signature import Signature
from intarsia.inputs.items import Item
from intarsia.onnx_models.model import read_onnx


def exported(path, model, inputs, opset, dynamic, outputs=("y",)):
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": dynamic}
        torch.onnx.export(
            model.eval(), tuple(inputs.values()), path, dynamo=False, opset_version=opset, **names
        )
    return path


def written(folder, text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def captured(path):
    """Capture itself compares the graph with ONNX Runtime, at the example and at the ends of the ranges."""
    model = read_onnx(path)
    return capture(model, Signature.of(model), [model.made_up_call()], model.dynamic_shapes)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Hardswish(), nn.MaxPool2d(2)
        )
        self.middle = nn.Sequential(
            nn.ReflectionPad2d(1), nn.Conv2d(16, 16, 3, groups=4), nn.GroupNorm(4, 16)
        )
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        features = self.middle(self.down(x))
        mask = F.interpolate(features, x.shape[2:], mode="bilinear") + F.interpolate(features, scale_factor=2)
        return mask[:, :2].sigmoid(), self.head(features.mean((2, 3)))


def test_a_picture_model_runs_natively_at_any_batch_without_its_file(tmp_path):
    model, x = Segmenter(), torch.randn(3, 3, 24, 24)
    path = exported(
        tmp_path / "m.onnx", model, {"input.1": x}, 13, {"input.1": {0: "batch"}}, ("mask", "logits")
    )
    fast = optimize(path, samples=[{"input_1": torch.randn(1, 3, 24, 24).numpy()} for _ in range(3)])
    path.unlink()
    result = reloaded(fast, tmp_path)(x)
    assert list(result) == ["mask", "logits"]
    for got, want in zip(result.values(), model(x), strict=True):
        assert relative_error(got, want) < 1e-3
    assert {piece.backend for piece in fast.plan.pieces} == {"native"}, fast.plan.refusals


def test_a_text_model_keeps_its_tokenizer_its_labels_and_its_layers(tmp_path):
    class Logits(nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = tiny_bert("BertForSequenceClassification", 1, id2label={0: "no", 1: "yes"})

        def forward(self, input_ids, attention_mask):
            return self.bert(input_ids, (1.0 - attention_mask[:, None, None].float()) * -1e9).logits

    model, tokenizer = Logits().eval(), word_tokenizer()
    inputs = dict(tokenizer(["one two three"], return_tensors="pt", return_token_type_ids=False))
    (tmp_path / "onnx").mkdir()
    dynamic = {name: {0: "batch", 1: "length"} for name in inputs}
    path = exported(tmp_path / "onnx/model.onnx", model, inputs, 14, dynamic, ["logits"])
    model.bert.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    command_json("optimize", path, "-o", tmp_path / "m.intarsia", "--backends", "native", "--budget", "10")
    fast = intarsia.load(tmp_path / "m.intarsia")
    kinds = {node.kind for node in fast._entry_points["forward"].entry.graph.nodes}
    assert {"aten.scaled_dot_product_attention", "aten.layer_norm"} <= kinds
    assert {piece.backend for piece in fast.plan.pieces} == {"native"}
    (prediction,) = predict(ModuleRunner(fast), [Item("text", "text", "one two three")])
    scores = {each["label"]: each["score"] for each in prediction.reading["labels"]}
    assert [scores["no"], scores["yes"]] == pytest.approx(model(**inputs)[0].softmax(0).tolist(), abs=1e-4)
    ids = torch.randint(5, 50, (3, 17))
    mask = (torch.arange(17) < torch.tensor([[17], [9], [4]])).long()
    assert relative_error(fast(ids, mask)["logits"], model(ids, mask)) < 1e-3


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers_keep_their_gates(tmp_path, kind):
    class Outputs(kind):
        def forward(self, x):
            return super().forward(x)[0]

    model, x = Outputs(6, 9, 2, bidirectional=True), torch.randn(5, 1, 6)
    graph = captured(exported(tmp_path / "m.onnx", model, {"x": x}, 14, {}))
    assert relative_error(graph.reference.interpret([x])[0], model(x)) < 1e-5


def test_what_other_exporters_write(tmp_path):
    text = """
    g (float[n, 2, 9, 8] x) => (float[n,?,?,?] a, float[n,?,?,?] b, float[n,?] c, float[n,?,?,?] d) {
        same = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)
        a = AveragePool <kernel_shape = [2, 2], pads = [0, 0, 1, 1]> (same)
        scales = Constant <value = float[4] {1, 1, 1.5, 0.6}> ()
        none = Constant <value = float[0] {}> ()
        b = Resize <mode = "linear", coordinate_transformation_mode = "asymmetric"> (x, none, scales)
        soft = Softmax <axis = 2> (x)
        at = Constant <value = int64[2] {-1, 0}> ()
        picked = Gather <axis = 3> (soft, at)
        c = Flatten (picked)
        start = Constant <value = int64[1] {-2}> ()
        end = Constant <value = int64[1] {-9223372036854775807}> ()
        axis = Constant <value = int64[1] {2}> ()
        back = Slice (x, start, end, axis, start)
        d = MaxPool <kernel_shape = [3, 3], pads = [2, 0, 1, 2]> (back)
    }"""
    graph = captured(written(tmp_path, text, 11, w=torch.randn(8, 2, 3, 3).numpy()))
    assert graph.reference.matches_graph([torch.randn(4, 2, 9, 8)])
    assert graph.entry.graph.ranges["n"].low == 1


def test_a_half_file_is_judged_in_fp32(tmp_path):
    weight, x = torch.randn(16, 8).half(), torch.randn(2, 16)
    text = "g (float16[n, 16] x) => (float16[n, 8] y) { y = MatMul (x, w) }"
    model = read_onnx(written(tmp_path, text, w=weight.numpy()))
    assert relative_error(model(x)["y"], x.double() @ weight.double()) < 1e-6


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("i = NonZero (x)\n y = Cast <to = 1> (i)", "can't convert: NonZero"),
        ("q, s, z = DynamicQuantizeLinear (x)\n y = DequantizeLinear (q, s, z)", "quantized already"),
        (
            "f = ReduceMax <keepdims = 0> (x)\n k = Cast <to = 7> (f)\n y = Trilu (x, k)",
            "Trilu node 'y' has a k that depends on the values",
        ),
    ],
)
def test_what_cant_be_converted_is_named(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        optimize(written(tmp_path, f"g (float[2, 4] x) => (float[?, ?] y) {{ {body} }}"))


@pytest.mark.parametrize("content", [b"", b"a page that was downloaded in its place\n", None])
def test_a_file_that_is_no_model_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"m\.onnx"):
        intarsia.optimize(str(tmp_path / "m.onnx"))


def test_weights_outside_the_files_folder_are_not_read(tmp_path):
    (tmp_path / "inner").mkdir()
    np.ones(128, np.float32).tofile(tmp_path / "other")
    text = "g (float[128] x) => (float[128] y) { y = Add (x, w) }"
    model = onnx.load(path := written(tmp_path / "inner", text, w=np.zeros(128, np.float32)))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../other")
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="must lie beside it"):
        read_onnx(path)


@pytest.mark.parametrize("name", ["optimize", "export"])
def test_the_file_is_never_replaced_by_what_is_made_of_it(tmp_path, name):
    path = written(tmp_path, "g (float[4] x) => (float[4] y) { y = Relu (x) }")
    with pytest.raises(InputError, match="is the model"):
        in_process(name, path, "-o", path)
