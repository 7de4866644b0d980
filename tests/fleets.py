"""Small fleets for the tests."""

import json

import yaml

from intarsia.fleet.planner.replicas import Planner
from intarsia.fleet.scenario import read_scenario
from intarsia.fleet.sizing import make_plan

PRICES = """instance_type,region,gpu,gpu_count,gpu_memory_mib,network_mbps,usd_per_hour
small,east,l4,1,22888,10000,0.8
medium,east,l40s,1,45776,10000,1.9
medium,west,l40s,1,45776,10000,2.1
quad,east,l4,4,22888,50000,4.6
large,west,h100,1,81920,100000,6.9
"""


def llama(hidden=4096, layers=32, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 7 // 2, "num_hidden_layers": layers}
    heads = {"num_attention_heads": hidden // 128, "num_key_value_heads": 8}
    return {
        "model_type": "llama",
        **sizes,
        **heads,
        "vocab_size": 128_000,
        "max_position_embeddings": 32768,
        **more,
    }


def model(name="chat", config="org--small.json", **more):
    demand = {} if "trace" in more else {"requests_per_s": 8, "input_tokens": 1000, "output_tokens": 200}
    return {"name": name, "model": config, **demand, "ttft_ms": 2000, "tpot_ms": 100, **more}


def write_fleet(folder, models=None, **settings):
    (folder / "org--small.json").write_text(json.dumps(llama()))
    (folder / "org--large.json").write_text(json.dumps(llama(8192, 80)))
    (folder / "prices.csv").write_text(PRICES)
    (folder / "fleet.yaml").write_text(
        yaml.safe_dump({"models": models or [model()], "prices": "prices.csv", **settings})
    )
    return folder / "fleet.yaml"


def planned(folder, models=None, all_layouts=False, current=None, **settings):
    planner = Planner(read_scenario(write_fleet(folder, models, **settings)), all_layouts)
    return planner, make_plan(planner, current)
