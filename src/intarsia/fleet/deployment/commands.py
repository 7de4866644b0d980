"""The vLLM command that each node of a replica runs."""

import json
import re
from collections import Counter
from dataclasses import dataclass

from intarsia.fleet.plan import Replica
from intarsia.fleet.scenario import Scenario

PORT = 8000
VLLM_VERSION = "0.35.0"
ENGINE_KEY_VARIABLE = "VLLM_API_KEY"
# With an empty key, vLLM would answer anyone.
REQUIRE_KEY = f': "${{{ENGINE_KEY_VARIABLE}:?set it to the key that clients must send}}"'
_LONGEST_SLUG = 24
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


@dataclass(frozen=True)
class Command:
    """`arguments` follow `vllm serve`. Each deployment adds the address to serve on, and the first node's."""

    arguments: list[str]
    environment: dict[str, str]


def can_run(replica: Replica) -> bool:
    """Split phases run too, but only behind a proxy that joins them."""
    widths = {tp for stage in replica.stages for tp in stage.tensor_parallel}
    stages_on = Counter(node for stage in replica.stages for node in stage.nodes)
    per_node = {stages_on[node] for node in range(len(replica.instances))}
    is_plain = len(widths) == len(per_node) == 1 and all(len(stage.nodes) == 1 for stage in replica.stages)
    return is_plain and (replica.phase != "decode" or len(replica.stages) == 1)


def command_for(replica: Replica, node: int, scenario: Scenario) -> Command:
    demand = scenario.demand_for(replica.model)
    offers = [scenario.offer_at[place] for place in replica.places]
    demand.check_weights()
    options: dict[str, object] = {
        "served-model-name": replica.model,
        "tensor-parallel-size": replica.stages[0].tensor_parallel[0],
        "pipeline-parallel-size": len(replica.stages) if len(replica.stages) > 1 else None,
        "data-parallel-size": replica.copies if replica.copies > 1 else None,
        "max-model-len": demand.service.max_tokens,
        "max-num-seqs": replica.max_sequences,
        # vLLM's budget for a step counts the decoding sequences too.
        "max-num-batched-tokens": replica.chunk_tokens + replica.max_sequences,
        "dtype": None if all(offer.kind.gpu.has_bf16 for offer in offers) else "float16",
        "quantization": "fp8" if demand.quantizes_to == "fp8" else None,
        "kv-cache-dtype": "fp8" if demand.service.cache_format == "fp8" else None,
    }
    environment = {}
    if len(replica.stages) > 1:
        environment["VLLM_PP_LAYER_PARTITION"] = ",".join(str(stage.layers) for stage in replica.stages)
    if len(offers) > 1:
        options |= {"distributed-executor-backend": "mp", "nnodes": len(offers), "node-rank": node}
    if replica.phase in _ROLES:
        transfer = {"kv_connector": "NixlConnector", "kv_role": _ROLES[replica.phase]}
        options["kv-transfer-config"] = json.dumps(transfer)
    given = {name: value for name, value in options.items() if value is not None}
    flags = [word for name, value in given.items() for word in (f"--{name}", str(value))]
    if node > 0:
        flags.append("--headless")
    return Command([demand.weights, *flags], environment)


def slug(text: str) -> str:
    """Fit for a file's name, and for the start of a Kubernetes name."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower())[:_LONGEST_SLUG].strip("-")
    return plain if plain[:1].isalpha() else f"m-{plain}".rstrip("-")


def name_of(replica: Replica) -> str:
    return f"{slug(replica.model)}-{replica.identity}"
