"""Kubernetes objects for replicas. They use only built-in kinds, so the cluster needs no operator."""

from collections.abc import Mapping
from typing import Any

from intarsia import files
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE, PORT, REQUIRE_KEY, command_for, slug
from intarsia.fleet.plan import Replica
from intarsia.fleet.scenario import Scenario

MANAGED = {"app.kubernetes.io/managed-by": "intarsia"}
REPLICA_LABEL = "intarsia/replica"
_MODEL_LABEL = "intarsia/model"
NODE_LABEL = "intarsia/node"
KEY_SECRET = {"name": "vllm", "key": "api-key"}
_CLIENT = {"intarsia/client": "true"}
_STARTUP_S = 3600
Manifest = dict[str, Any]


def workloads(
    replica: Replica, name: str, count: int, scenario: Scenario, labels: Mapping[str, str]
) -> list[Manifest]:
    """A Service for the first node, a NetworkPolicy, and a Deployment for each node.

    With several nodes, `count` must be 1.
    """
    replica_labels = {**MANAGED, **labels, REPLICA_LABEL: name, _MODEL_LABEL: model_label(replica.model)}
    service = _service(name, replica_labels)
    if len(replica.instances) > 1:
        # The other nodes must find the first one before it is ready.
        service["spec"] |= {"clusterIP": "None", "publishNotReadyAddresses": True}
    deployments = []
    for node in range(len(replica.instances)):
        pod_labels = {**replica_labels, NODE_LABEL: str(node)}
        spec = {
            "replicas": count,
            # A rolling update would wait for a spare GPU.
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": pod_labels},
            "template": {"metadata": {"labels": pod_labels}, "spec": _pod(replica, node, name, scenario)},
        }
        deployments.append(_object("apps/v1", "Deployment", f"{name}-{node}", replica_labels, spec))
    return [service, _policy(name, replica_labels), *deployments]


def is_pinned(image: str) -> bool:
    tag = image.rpartition("/")[2].partition(":")[2]
    return "@" in image or not (tag in ("", "nightly") or tag.startswith("latest"))


def model_service(model: str) -> Manifest:
    """It spreads requests evenly over the model's replicas, whatever their rates."""
    return _service(model_label(model), {**MANAGED, _MODEL_LABEL: model_label(model)})


def model_label(model: str) -> str:
    return model if slug(model) == model else f"{slug(model)}-{files.digest(model)[:6]}"


def _object(version: str, kind: str, name: str, labels: Mapping[str, str], spec: Manifest) -> Manifest:
    metadata = {"name": name, "labels": dict(labels)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}


def _service(name: str, labels: Mapping[str, str]) -> Manifest:
    """For the first nodes with these labels."""
    ports = [{"name": "http", "port": PORT, "targetPort": PORT}]
    return _object("v1", "Service", name, labels, {"selector": {**labels, NODE_LABEL: "0"}, "ports": ports})


def _policy(name: str, labels: Mapping[str, str]) -> Manifest:
    """vLLM's key guards neither `/invocations` nor the ports between its nodes.

    Whoever can start a pod in the namespace can read the key anyway.
    """
    peers = {key: value for key, value in labels.items() if key != REPLICA_LABEL}
    clients = [{"podSelector": {}}, {"namespaceSelector": {}, "podSelector": {"matchLabels": _CLIENT}}]
    ingress = [
        {"from": clients, "ports": [{"protocol": "TCP", "port": PORT}]},
        {"from": [{"podSelector": {"matchLabels": peers}}]},
    ]
    spec = {"podSelector": {"matchLabels": dict(labels)}, "policyTypes": ["Ingress"], "ingress": ingress}
    return _object("networking.k8s.io/v1", "NetworkPolicy", name, labels, spec)


def _pod(replica: Replica, node: int, service: str, scenario: Scenario) -> Manifest:
    offer, command = scenario.offer_at[replica.places[node]], command_for(replica, node, scenario)
    resource = f"{offer.kind.gpu.vendor}.com/gpu"
    # Kubernetes would expand $(NAME) in a user's text.
    arguments = [argument.replace("$", "$$") for argument in command.arguments]
    if node == 0:
        arguments += ["--host", "0.0.0.0", "--port", str(PORT)]
    if len(replica.instances) > 1:
        arguments += ["--master-addr", service if node else "$(POD_IP)"]
    pod_address = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    token = {"name": "hugging-face", "key": "token", "optional": True}
    environment = [
        *({"name": name, "value": value} for name, value in command.environment.items()),
        {"name": "POD_IP", **pod_address},
        *([{"name": "VLLM_NIXL_SIDE_CHANNEL_HOST", **pod_address}] if replica.phase != "both" else []),
        {"name": ENGINE_KEY_VARIABLE, "valueFrom": {"secretKeyRef": KEY_SECRET}},
        {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token}},
    ]
    health = {"httpGet": {"path": "/health", "port": PORT}, "periodSeconds": 5}
    probes = {"startupProbe": {**health, "failureThreshold": _STARTUP_S // 5}, "readinessProbe": health}
    container = {
        "name": "vllm",
        "image": scenario.settings.image,
        "command": ["sh", "-c", f'{REQUIRE_KEY}; exec "$@"', "sh", "vllm", "serve"],
        "args": arguments,
        "env": environment,
        "resources": {"limits": {resource: str(offer.kind.gpus)}},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
        **({"ports": [{"containerPort": PORT}], **probes} if node == 0 else {}),
    }
    region = {"topology.kubernetes.io/region": offer.region} if offer.cloud else {}
    return {
        "nodeSelector": {"node.kubernetes.io/instance-type": offer.instance_type.partition("+")[0], **region},
        "tolerations": [{"key": resource, "operator": "Exists", "effect": "NoSchedule"}],
        # Its variables for a Service named vllm would override vLLM's own.
        "enableServiceLinks": False,
        "containers": [container],
        "volumes": [{"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
