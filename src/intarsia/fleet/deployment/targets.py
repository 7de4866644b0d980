"""Writing a plan as shell scripts, Kubernetes manifests or SkyPilot tasks."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from intarsia import files, progress
from intarsia.errors import InputError, suggest
from intarsia.fleet.deployment import commands, manifests
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE, PORT, can_run, command_for, name_of
from intarsia.fleet.plan import FleetPlan, Replica
from intarsia.fleet.scenario import Scenario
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
    pattern, shebang, mode = ("*.sh", "#!/bin/sh\n", 0o755) if kind == "vllm" else ("*.yaml", "", 0o644)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = {path for path in folder.glob(pattern) if _is_ours(path, kind)}
    except OSError as error:
        raise files.disk_error(f"Can't write into {folder}", error) from error
    if taken := [name for name in written if (folder / name).exists() and folder / name not in earlier]:
        raise InputError(
            f"{folder / taken[0]} is there, and was not written for {kind} by Intarsia. Name another folder."
        )
    for name, text in written.items():
        with files.atomic_path(folder / name) as scratch:
            scratch.write_text(f"{shebang}{_MARK} ({kind})\n{text}", encoding="utf-8")
            scratch.chmod(mode)
    for path in earlier - {folder / name for name in written}:
        path.unlink()
        progress.say(f"Removed {path}, which an earlier plan wrote")
    return [folder / name for name in written]


def _is_ours(path: Path, kind: str) -> bool:
    with path.open("rb") as file:
        return f"{_MARK} ({kind})".encode() in file.read(200)


def _shell(replica: Replica, node: int, scenario: Scenario, listening: str, master: str) -> str:
    """`listening` has the first node's flags, and `master` is its address. The shell expands both."""
    command = command_for(replica, node, scenario)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in command.environment.items()]
    serve = f"exec {shlex.join(['vllm', 'serve', *command.arguments])}"
    if node == 0:
        serve += f" {listening}"
    if len(replica.instances) > 1:
        serve += f' --master-addr "{master}"'
    return "\n".join([commands.REQUIRE_KEY, *exports, serve, ""])


def _scripts(replicas: Sequence[Replica], scenario: Scenario) -> Files:
    listening = f'--host "${{HOST:-127.0.0.1}}" --port "${{PORT:-{PORT}}}"'
    for replica in replicas:
        for node, instance in enumerate(replica.instances):
            name = f"{name_of(replica)}-node{node}" if len(replica.instances) > 1 else name_of(replica)
            script = _shell(replica, node, scenario, listening, "${MASTER_ADDR:?the address of node 0}")
            yield f"{name}.sh", f"# Run it on {replica.count} x {instance!a} in {replica.region!a}.\n{script}"


def _kubernetes(replicas: Sequence[Replica], scenario: Scenario) -> Files:
    for replica in replicas:
        name, objects = name_of(replica), []
        if len(replica.instances) == 1:
            objects = manifests.workloads(replica, name, replica.count, scenario, {})
        else:
            for number in range(replica.count):
                objects += manifests.workloads(replica, f"{name}-{number}", 1, scenario, {})
        yield f"{name}.yaml", _yaml(objects)
    split = {replica.model for replica in replicas if replica.phase != "both"}
    if whole := dict.fromkeys(replica.model for replica in replicas if replica.model not in split):
        yield "services.yaml", _yaml(list(map(manifests.model_service, whole)))


def _skypilot(replicas: Sequence[Replica], scenario: Scenario) -> Files:
    """A task has one shape of node, so a mixed pipeline is a task for each.

    None has `ports`, or a `service`, which needs them: SkyPilot opens those to the internet.
    """
    listening = f'--host "$SERVE_HOST" --port {PORT}'
    for replica in replicas:
        nodes, name = range(len(replica.instances)), name_of(replica)
        is_uniform = len(set(replica.instances)) == 1
        how = (
            f"# Launch it on {plural(replica.count, 'cluster')}: "
            f"sky launch -c CLUSTER --secret {ENGINE_KEY_VARIABLE} FILE\n"
            f"# It opens no port. Reach it through: ssh -L {PORT}:localhost:{PORT} CLUSTER\n"
        )
        master = '$(echo "$SKYPILOT_NODE_IPS" | head -n 1)'
        if not is_uniform:
            master = "${MASTER_ADDR:-$SKYPILOT_NODE_IPS}"
        scripts = [_shell(replica, node, scenario, listening, master) for node in nodes]
        if is_uniform:
            cases = "".join(f"{node})\n{script};;\n" for node, script in enumerate(scripts))
            run = f'case "$SKYPILOT_NODE_RANK" in\n{cases}esac\n' if len(nodes) > 1 else scripts[0]
            task = _task(name, replica, 0, run, scenario) | {"num_nodes": len(nodes)}
            yield f"{name}.yaml", how + _yaml([task])
            continue
        for node in nodes:
            task = _task(f"{name}-node{node}", replica, node, scripts[node], scenario)
            task["envs"] |= {"MASTER_ADDR": None} if node else {}
            yield f"{name}-node{node}.yaml", f"{how}# Launch node 0 before the others.\n{_yaml([task])}"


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
        "setup": f"pip install vllm=={commands.VLLM_VERSION}\n",
        "run": run,
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads more words as numbers or truth values than PyYAML does.
        is_plain = len(data) > 1 and data[0].isalpha()
        style = "|" if "\n" in data else None if is_plain else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def _yaml(documents: Sequence[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=200)


_WRITERS = {"k8s": _kubernetes, "skypilot": _skypilot, "vllm": _scripts}
