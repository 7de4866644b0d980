"""Models' shapes, the cost model, and the files that the fleet reads."""

import csv
import json
from dataclasses import replace

import fleets
import pytest
import torch
import transformers
from helpers import command, command_json, python

import intarsia
from intarsia.fleet.costs.calibration import constants_for
from intarsia.fleet.costs.setups import Setup
from intarsia.fleet.inputs.prices import read_offers
from intarsia.fleet.inputs.traces import read_trace
from intarsia.hardware.catalog import load_catalog
from intarsia.inputs.model_families import FAMILIES
from intarsia.inputs.model_shape import load_shape, shape_of

CATALOG = load_catalog()
# These have no class of their own in transformers, or none without a vision tower.
CHECKED = sorted(
    set(FAMILIES) - {"kimi_k2", "internlm2", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"}
)
SETTINGS = {
    "ministral": {"head_dim": 128},
    "gemma4": {"hidden_size_per_layer_input": 0},
    "deepseek_v2": {"num_experts_per_tok": 2},
}


@pytest.mark.parametrize("family", CHECKED)
def test_a_shape_counts_the_parameters_that_transformers_makes(family):
    name = f"{family}_text" if f"{family}_text" in transformers.CONFIG_MAPPING else family
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=6, **SETTINGS.get(family, {}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    counted = sum(
        p.numel() for name, p in model.named_parameters() if "wpe" not in name and "positions" not in name
    )
    assert shape_of(json.loads(config.to_json_string(use_diff=False))).parameters == pytest.approx(
        counted, rel=0.004
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_the_cache_of_a_long_sequence_has_its_known_size(family):
    document = transformers.AutoConfig.for_model(family).to_dict()
    shape = shape_of({"model_type": "wrapper", "text_config": document})
    shard = Setup(shape, CATALOG.find("H100"), 1, 1, 1, 1).shard
    expected = {
        "llama": 32 * 10_000 * 2 * 4096,
        "gemma2": 13 * (10_000 + 4096) * 2 * 4 * 256,
        "deepseek_v3": 61 * 10_000 * 576,
    }
    assert shape.layers * shard.cache_bytes(10_000) == pytest.approx(2 * expected[family])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba2"}, "not one whose costs are known"),
        ({"intermediate_size": None}, "intermediate_size is missing"),
        ({"hidden_size": "4096"}, "whole number"),
        ({"layer_types": ["conv"] * 32}, "layer_types"),
        ({"index_topk": 2048}, "index_topk"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "quantization_config"),
    ],
)
def test_what_is_not_understood_is_refused(changes, message):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        shape_of(fleets.llama(**changes))


def test_a_shape_comes_from_the_hub_and_quantized_weights_are_smaller():
    assert load_shape("HuggingFaceTB/SmolLM2-135M-Instruct").parameters == pytest.approx(134.5e6, rel=1e-3)
    plain, awq = (
        shape_of(fleets.llama(quantization_config=own)) for own in (None, {"quant_method": "awq", "bits": 4})
    )
    assert (plain.weight_bytes, awq.weight_bytes) == pytest.approx((16.06e9, 6.02e9), rel=0.01)


@pytest.mark.parametrize("gpu", CATALOG.sheets, ids=lambda sheet: sheet.name)
def test_no_estimate_beats_the_datasheet(gpu):
    setup = Setup(shape_of(fleets.llama(2048, 24)), gpu, 1, 1, 4096, 100)
    alone, crowded = (replace(setup, batch=batch).predict(constants_for(gpu)) for batch in (1, 16))
    assert crowded.tpot_ms > alone.tpot_ms > 2 * setup.shape.dense / (gpu.memory_gb_per_s * 1e6)
    assert crowded.ttft_ms > alone.ttft_ms > 2 * setup.shape.dense * 4096 / (gpu.fp16_tflops * 1e9)


def test_a_table_gets_predictions_that_ignore_its_measured_columns(tmp_path):
    fleets.write_fleet(tmp_path)
    (tmp_path / "rows.csv").write_text(
        "Model;config;GPU;tp;batch;input_len;output_len;ttft_ms;remark\n"
        "a;org--small.json;H100-SXM-80GB;1;8;1024;128;1,5;=1+1\n"
        "a;org--small.json;h100;1;8;1024;128;;\n"
        "b;missing.json;H100;1;8;1024;128;;\n"
    )
    summary = command_json("fleet", "estimate", "--table", tmp_path / "rows.csv", "-o", tmp_path / "out.csv")
    first, second, third = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    one = command_json(
        "fleet",
        "estimate",
        tmp_path / "org--small.json",
        *["--gpu", "H100", "--batch", "8", "--output-tokens", "128"],
    )
    assert (summary["rows"], summary["predicted"], first["remark"]) == (3, 2, "'=1+1")
    for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert (
            float(first[f"predicted_{name}"])
            == float(second[f"predicted_{name}"])
            == pytest.approx(one[name], rel=1e-5)
        )
    assert not third["predicted_tpot_ms"] and "missing.json" in third["prediction_note"]
    assert command("fleet", "estimate", tmp_path / "org--large.json", "--gpu", "L4").returncode == 1


def test_a_users_benchmark_overrides_the_model(tmp_path):
    (tmp_path / "bench.txt").write_text(
        "==== Serving Benchmark Result ====\nSuccessful requests:  10\nTotal input tokens:  10000\n"
        "Total generated tokens:  2010\nRequest throughput (req/s):  0.3125\nMean TTFT (ms):  400\nMean TPOT "
        "(ms):  78\n"
    )
    load = [
        "--gpu",
        "L40S",
        "--batch",
        "5",
        "--input-tokens",
        "1000",
        "--output-tokens",
        "201",
        "--measurements",
    ]
    _, usual = fleets.planned(tmp_path, available={"medium": 99, "*": 0})
    near = command_json("fleet", "estimate", tmp_path / "org--small.json", *load, tmp_path / "bench.txt")
    assert (near["ttft_ms"], near["tpot_ms"]) == pytest.approx((400, 78), rel=0.01)
    own = [{"file": "bench.txt", "gpu": "L40S"}]
    _, slower = fleets.planned(tmp_path, available={"medium": 99, "*": 0}, measurements=own)
    assert slower.usd_per_hour > 1.5 * usual.usd_per_hour
    assert "L40S: no measurement" in " ".join(usual.notes) and "L40S: your measurements" in " ".join(
        slower.notes
    )


def offers_in(text, tmp_path, encoding="utf-8"):
    (tmp_path / "prices.csv").write_text(text, encoding)
    notes = []
    offers = read_offers([tmp_path / "prices.csv"], CATALOG, notes)
    return {o.instance_type: (o.kind.gpu.name, o.kind.gpus, o.usd_per_hour) for o in offers}, " ".join(notes)


def test_prices_are_read_as_a_spreadsheet_saves_them(tmp_path):
    text = "Our prices;;;\r\n\r\nInstance Type;GPU;GPU count;USD per hour\r\n"
    text += "a;L4;1;0,805\r\n;;;\r\nb;h100;8;1.234,50 $\r\nc;L4;2;1,861\r\n"
    assert offers_in(text, tmp_path, "utf-16")[0] == {
        "a": ("L4", 1, 0.805),
        "b": ("H100", 8, 1234.5),
        "c": ("L4", 2, 1.861),
    }


def test_no_gpu_is_free_and_googles_rows_add_up(tmp_path):
    offers, notes = offers_in(
        "InstanceType,AcceleratorName,AcceleratorCount,GpuInfo,Region,Price\n"
        "a2-ultragpu-2g,,,,r,2\n,A100-80GB,2,,r,4\ng2-standard-24,,,,r,1\n,L4,2,,r,\n"
        "zero,T4,1,,r,0\nblank,T4,1,,r,\npart,A10,0.5,,r,1\nold,M60,1,,r,1\n"
        "big,A100,8,\"{'SizeInMiB': 81920}\",r,9\n",
        tmp_path,
    )
    assert offers == {"a2-ultragpu-2g": ("A100-80GB", 2, 6), "big": ("A100-80GB", 8, 9)}
    assert (
        "zero price: g2-standard-24, zero, blank" in notes and "M60" in notes and "whole GPUs: part" in notes
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,L4,1,0,80", "more cells"),
        ('a,L4,1,"1,861"', "decimal mark"),
        ("a,L4,1,cheap", "line 2"),
        ('"a,L4,1,2', "never closed"),
    ],
)
def test_a_doubtful_price_is_refused(row, message, tmp_path):
    with pytest.raises(intarsia.IntarsiaError, match=message):
        offers_in(f"instance_type,gpu,gpu_count,usd_per_hour\n{row}\n", tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "t.csv",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:59.0000000,1200,7\n2023-11-17 "
            "00:00:01.5,30,9",
        ),
        (
            "t.csv",
            "timestamp,contexttokens,generatedtokens\n"
            '11/16/2023 11:59:59 PM,"1,200",7\n11/17/2023 12:00:01.5 AM,30,9',
        ),
        (
            "t.csv",
            "TIMESTAMP;ContextTokens;GeneratedTokens\n17.11.2023 00:00:01,5;30;9\n16.11.2023 "
            "23:59:59;1.200;7",
        ),
        ("t.csv", "TIMESTAMP,ContextTokens,GeneratedTokens\n45246.5,1200,7\n45246.5000289352,30,9"),
        ("t.csv", "time,input_tokens,output_tokens\n1700000000000000,1200,7\n1700000002500000,30,9"),
        ("t.csv", "Timestamp,Model,Request tokens,Response tokens\n5,a,1200,7\n7.5,a,30,9"),
        (
            "t.jsonl",
            '{"timestamp": 0, "input_length": 1200, "output_length": 7}\n\n'
            '{"timestamp": 2500, "input_length": 30, "output_length": 9}',
        ),
    ],
)
def test_each_layout_of_a_trace_reads_alike(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    trace = read_trace(tmp_path / name)
    assert trace.arrivals_s.tolist() == pytest.approx([0, 2.5], abs=1e-3)
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1200, 30], [7, 9])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("17:03.9,1,1\n17:04.0,1,1", "format the column"),
        ("1/2/2024 1:00:01,1,1\n2/2/2024 1:00:02,1,1", "day or the month"),
        ("40000,1,1\n40100.5,1,1", "dates or seconds"),
        ("1,-5,1", "line 2"),
    ],
)
def test_a_doubtful_trace_is_refused(rows, message, tmp_path):
    (tmp_path / "t.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    with pytest.raises(intarsia.IntarsiaError, match=message):
        read_trace(tmp_path / "t.csv")


def test_planning_never_imports_torch(tmp_path):
    arguments = ["fleet", "plan", fleets.write_fleet(tmp_path), "--report", tmp_path / "plan.html"]
    done = python("-X", "importtime", "-m", "intarsia", *arguments)
    assert done.returncode == 0 and "highspy" in done.stderr and " torch\n" not in done.stderr
