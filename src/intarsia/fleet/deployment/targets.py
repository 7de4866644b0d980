"""Writing a plan as shell scripts, Kubernetes manifests or SkyPilot tasks."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from intarsia import files, progress
from intarsia.errors import InputError, suggest
from intarsia.fleet.deployment import manifests
from intarsia.fleet.deployment.commands import (
    ENGINE_KEY_VARIABLE,
    PORT,
    REQUIRE_KEY,
    VLLM_VERSION,
    Command,
    can_run,
    command_for,
    name_of,
)
from intarsia.fleet.inputs.scenario import Scenario
from intarsia.fleet.plan import FleetPlan, Replica
from intarsia.units import plural

_MARK = "# Written by `intarsia fleet plan`, which replaces or removes it the next time."
_SKY_NAMES = {
    "A100-40GB": "A100",
    "A100-PCIe-40GB": "A100",
    "A100-PCIe-80GB": "A100-80GB",
    "H100-PCIe": "H100",
}
Files = Iterator[tuple[str, str]]


def check_target(kind: str, folder: Path) -> None:
    if kind not in _WRITERS:
        raise InputError(f"--emit has no format {kind!r}. {suggest(kind, _WRITERS)}")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"Can't write into {folder}: it is a file. Name a folder.")


def emit(
    kind: str, plan: FleetPlan, scenario: Scenario, folder: Path, warn: Callable[[str], None]
) -> list[Path]:
    """An earlier plan's files are removed, or applying the folder would start both."""
    if not plan.replicas:
        warn(f"The plan has no replicas, so {folder} is left as it is.")
        return []
    for replica in plan.replicas:
        if not can_run(replica):
            warn(
                f"Nothing is written for {replica.model} on {replica.describe_instances()}, which vLLM "
                "can't run."
            )
        elif replica.phase != "both":
            warn(f"{name_of(replica)} does only {replica.phase}, and needs a proxy, such as vLLM's router.")
    if kind == "k8s" and not manifests.is_pinned(scenario.settings.image):
        warn(f"The image {scenario.settings.image} names no version, so replicas may differ. Add a tag.")
    written = dict(_WRITERS[kind]([replica for replica in plan.replicas if can_run(replica)], scenario))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = {
            path for path in folder.glob("*.sh" if kind == "vllm" else "*.yaml") if _is_ours(path, kind)
        }
    except OSError as error:
        raise files.disk_error(f"Can't write into {folder}", error) from error
    if taken := [name for name in written if (folder / name).exists() and folder / name not in earlier]:
        raise InputError(
            f"{folder / taken[0]} is there, and was not written for {kind} by Intarsia. Name another folder."
        )
    for name, text in written.items():
        with files.atomic_path(folder / name) as scratch:
            scratch.write_text(
                f"{'#!/bin/sh' + chr(10) if kind == 'vllm' else ''}{_MARK} ({kind})\n{text}", encoding="utf-8"
            )
            scratch.chmod(0o755 if kind == "vllm" else 0o644)
    for path in earlier - {folder / name for name in written}:
        path.unlink()
        progress.say(f"Removed {path}, which an earlier plan wrote")
    return [folder / name for name in written]


def _is_ours(path: Path, kind: str) -> bool:
    with path.open("rb") as file:
        return f"{_MARK} ({kind})".encode() in file.read(200)


def _shell(command: Command, extra: str) -> str:
    variables = "".join(
        f"export {name}={shlex.quote(value)}\n" for name, value in command.environment.items()
    )
    serve = f"exec {shlex.join(['vllm', 'serve', *command.arguments])} {extra}".rstrip()
    return f"{REQUIRE_KEY}\n{variables}{serve}\n"


def _scripts(replicas: Sequence[Replica], scenario: Scenario) -> Files:
    for replica in replicas:
        is_spread = len(replica.instances) > 1
        for node, instance in enumerate(replica.instances):
            extra = [f'--host "${{HOST:-127.0.0.1}}" --port "${{PORT:-{PORT}}}"'] if node == 0 else []
            if is_spread:
                extra.append('--master-addr "${MASTER_ADDR:?the address of node 0}"')
            where = f"# Run it on {replica.count} x {instance!a} in {replica.region!a}.\n"
            yield (
                f"{name_of(replica)}-node{node}.sh" if is_spread else f"{name_of(replica)}.sh",
                where + _shell(command_for(replica, node, scenario), " ".join(extra)),
            )


def _kubernetes(replicas: Sequence[Replica], scenario: Scenario) -> Files:
    for replica in replicas:
        name = name_of(replica)
        groups = (
            {name: replica.count}
            if len(replica.instances) == 1
            else {f"{name}-{n}": 1 for n in range(replica.count)}
        )
        yield (
            f"{name}.yaml",
            _yaml(
                [
                    manifest
                    for n, count in groups.items()
                    for manifest in manifests.workloads(replica, n, count, scenario, {})
                ]
            ),
        )
    whole = dict.fromkeys(
        replica.model
        for replica in replicas
        if all(other.phase == "both" for other in replicas if other.model == replica.model)
    )
    if whole:
        yield "services.yaml", _yaml(list(map(manifests.model_service, whole)))


def _skypilot(replicas: Sequence[Replica], scenario: Scenario) -> Files:
    """A task has one shape of node, so a mixed pipeline is a task for each.

    None has `ports`, or a `service`, which needs them: SkyPilot opens those to the internet.
    """
    for replica in replicas:
        nodes, name = range(len(replica.instances)), name_of(replica)
        is_uniform = len(set(replica.instances)) == 1
        how = (
            f"# Launch it on {plural(replica.count, 'cluster')}: "
            f"sky launch -c CLUSTER --secret {ENGINE_KEY_VARIABLE} FILE\n"
            f"# It opens no port. Reach it through: ssh -L {PORT}:localhost:{PORT} CLUSTER\n"
        )
        master = (
            '"$(echo "$SKYPILOT_NODE_IPS" | head -n 1)"'
            if is_uniform
            else '"${MASTER_ADDR:-$SKYPILOT_NODE_IPS}"'
        )
        scripts = []
        for node in nodes:
            extra = [f'--host "$SERVE_HOST" --port {PORT}'] if node == 0 else []
            if len(nodes) > 1:
                extra.append(f"--master-addr {master}")
            scripts.append(_shell(command_for(replica, node, scenario), " ".join(extra)))
        if not is_uniform:
            for node in nodes:
                task = _task(f"{name}-node{node}", replica, node, scripts[node], scenario)
                task["envs"] |= {"MASTER_ADDR": None} if node else {}
                yield (f"{name}-node{node}.yaml", f"{how}# Launch node 0 before the others.\n{_yaml([task])}")
            continue
        cases = "".join(f"{node})\n{script};;\n" for node, script in enumerate(scripts))
        task = _task(
            name,
            replica,
            0,
            f'case "$SKYPILOT_NODE_RANK" in\n{cases}esac\n' if len(nodes) > 1 else scripts[0],
            scenario,
        )
        yield f"{name}.yaml", how + _yaml([task | {"num_nodes": len(nodes)}])


def _task(name: str, replica: Replica, node: int, run: str, scenario: Scenario) -> dict[str, Any]:
    offer, shape = scenario.offer_at[replica.places[node]], scenario.demand_for(replica.model).service.shape
    gpu = _SKY_NAMES.get(offer.kind.gpu.name, offer.kind.gpu.name.replace("RTX-PRO-", "RTXPRO"))
    # An instance type implies its GPUs, except on Google's cloud.
    place = {"infra": f"{offer.cloud}/{offer.region}", "instance_type": offer.instance_type.partition("+")[0]}
    resources: dict[str, Any] = (place if offer.cloud else {}) | (
        {"accelerators": f"{gpu}:{offer.kind.gpus}"} if offer.cloud in ("", "gcp") else {}
    )
    resources["disk_size"] = 100 + 2 * math.ceil(shape.weight_bytes / 2**30)
    return {
        "name": name,
        "resources": resources,
        "envs": {"SERVE_HOST": "127.0.0.1"},
        "secrets": {ENGINE_KEY_VARIABLE: None},
        "setup": f"pip install vllm=={VLLM_VERSION}\n",
        "run": run,
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more words as numbers or truth values than PyYAML does.
        is_plain = len(data) > 1 and data[0].isalpha()
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, "|" if "\n" in data else None if is_plain else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_str)


def _yaml(documents: Sequence[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=200)


_WRITERS: dict[str, Callable[[Sequence[Replica], Scenario], Files]] = {
    "k8s": _kubernetes,
    "skypilot": _skypilot,
    "vllm": _scripts,
}
