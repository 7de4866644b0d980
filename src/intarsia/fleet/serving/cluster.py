"""Engines on Kubernetes. It lists only by this fleet's label, and changes only what it has listed."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import yaml

from intarsia.errors import InputError, import_extra, summarize
from intarsia.fleet.deployment import manifests
from intarsia.fleet.deployment.commands import ENGINE_KEY_VARIABLE, PORT
from intarsia.fleet.inputs import spec
from intarsia.fleet.plan import Replica
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving.launcher import LaunchError, Sighting
from intarsia.hardware.keys import key_in
from intarsia.hardware.sites import format_address

FLEET_LABEL = "intarsia/fleet"
_HOPELESS = ("CrashLoopBackOff", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_TIMEOUT_S = 15
Objects = list[dict[str, Any]]


class ClusterLauncher:
    """A replica has workloads of its own, so that the one which has drained is the one that goes."""

    most_nodes: int | None = None

    def __init__(self, scenario: Scenario, settings: spec.Kubernetes, fleet_id: str) -> None:
        self._scenario, self._settings, self._labels = scenario, settings, {FLEET_LABEL: fleet_id}
        for demand in scenario.demands:
            demand.check_weights()
        kubernetes = import_extra("kubernetes", "serve")
        config = kubernetes.config
        configuration = kubernetes.client.Configuration()
        try:
            # Never the default kubeconfig, whose current context may be any cluster at all.
            if settings.kubeconfig:
                path = str(scenario.path.parent / settings.kubeconfig.expanduser())
                config.load_kube_config(path, settings.context, configuration, persist_config=False)
            else:
                config.load_incluster_config(configuration)
        except Exception as error:
            where = settings.kubeconfig or "the in-cluster setting"
            raise InputError(f"Can't find the cluster through {where}: {summarize(error)}") from error
        configuration.retries = 1
        client, self._refusal = kubernetes.client.ApiClient(configuration), kubernetes.client.ApiException
        self._apps, self._core = kubernetes.client.AppsV1Api(client), kubernetes.client.CoreV1Api(client)
        self._networking = kubernetes.client.NetworkingV1Api(client)
        self._key = key_in(ENGINE_KEY_VARIABLE)

    def engine_name(self, model: str) -> str:
        return model

    def describe(self, id: str, replica: Replica) -> str:
        return yaml.safe_dump_all(json.loads(json.dumps(self._objects(id, replica))), sort_keys=False)

    def start(self, id: str, replica: Replica) -> None:
        def create(method: Any, body: dict[str, Any]) -> Any:
            return self._call(method, body=body, field_validation="Strict")

        service, policy, *deployments = self._objects(id, replica)
        uid = create(self._core.create_namespaced_service, service)["metadata"]["uid"]
        # The cluster removes it with the Service, which goes only after the pods.
        owner = {"apiVersion": "v1", "kind": "Service", "name": id, "uid": uid}
        policy["metadata"]["ownerReferences"] = [owner]
        create(self._networking.create_namespaced_network_policy, policy)
        for deployment in deployments:
            create(self._apps.create_namespaced_deployment, deployment)

    def observe(self) -> dict[str, Sighting]:
        deployments, pods, services = self._listed()
        return {id: self._sighting(deployments[id], pods[id]) for id in {*deployments, *pods, *services}}

    def stop(self, id: str) -> None:
        """It scales to nothing first, and so stays in sight while its pods still hold their GPUs."""
        deployments, pods, services = (by_replica[id] for by_replica in self._listed())
        for deployment in deployments:
            if deployment["spec"]["replicas"]:
                body = {"metadata": {"uid": deployment["metadata"]["uid"]}, "spec": {"replicas": 0}}
                self._change(self._apps.patch_namespaced_deployment, deployment, body)
        # A ReplicaSet leaves behind the pods that have already ended.
        if deployments and any(pod["status"].get("phase") not in ("Failed", "Succeeded") for pod in pods):
            return
        for remove, objects in (
            (self._apps.delete_namespaced_deployment, deployments),
            (self._core.delete_namespaced_service, services),
            (self._core.delete_namespaced_pod, pods),
        ):
            for resource in objects:
                self._change(remove, resource, {"preconditions": {"uid": resource["metadata"]["uid"]}})

    def _objects(self, id: str, replica: Replica) -> Objects:
        return manifests.workloads(replica, id, 1, self._scenario, self._labels)

    def _listed(self) -> list[dict[str, Objects]]:
        """Deployments, pods and Services, each by their replica."""
        apps, core = self._apps, self._core
        listings = apps.list_namespaced_deployment, core.list_namespaced_pod, core.list_namespaced_service
        selector = ",".join(f"{key}={value}" for key, value in {**manifests.MANAGED, **self._labels}.items())
        by_kind: list[dict[str, Objects]] = [defaultdict(list) for _ in listings]
        for listing, by_replica in zip(listings, by_kind, strict=True):
            for resource in self._call(listing, label_selector=selector)["items"]:
                id = resource["metadata"]["labels"].get(manifests.REPLICA_LABEL)
                if id and not _is_overdue(resource):
                    by_replica[id].append(resource)
        return by_kind

    def _sighting(self, deployments: Objects, pods: Objects) -> Sighting:
        if not deployments or not all(deployment["spec"]["replicas"] for deployment in deployments):
            return Sighting(failure="its Deployment was removed or scaled down")
        url = None
        for deployment in deployments:
            for condition in _conditions(deployment, "ReplicaFailure", "True"):
                why = condition.get("message", "its pod can't be made")
                lacking = (_node_of(deployment["spec"]["template"]),) if "exceeded quota" in why else ()
                return Sighting(failure=why, lacking=lacking)
        for pod in pods:
            status = pod.get("status", {})
            for condition in _conditions(pod, "PodScheduled", "False"):
                # An autoscaler needs time to bring a node.
                if _age_s(pod["metadata"]["creationTimestamp"]) > self._settings.unschedulable_s:
                    why = condition.get("message", "its pod can't be scheduled")
                    return Sighting(failure=why, lacking=(_node_of(pod),))
            for container in status.get("containerStatuses", ()):
                if (reason := container.get("state", {}).get("waiting", {}).get("reason")) in _HOPELESS:
                    return Sighting(failure=f"its pod is in {reason}")
            is_live = "deletionTimestamp" not in pod["metadata"] and status.get("phase") == "Running"
            if is_live and _node_of(pod) == 0 and status.get("podIP"):
                url = f"http://{format_address(status['podIP'], PORT)}"
        return Sighting(url, key=self._key)

    def _change(self, method: Any, target: dict[str, Any], body: dict[str, Any]) -> None:
        self._call(method, may_be_gone=True, name=target["metadata"]["name"], body=body)

    def _call(self, method: Any, may_be_gone: bool = False, **arguments: Any) -> Any:
        try:
            result = method(namespace=self._settings.namespace, _request_timeout=_TIMEOUT_S, **arguments)
            return self._core.api_client.sanitize_for_serialization(result)
        except self._refusal as error:
            if may_be_gone and error.status in (404, 409):
                return None
            message = error.reason
            with contextlib.suppress(TypeError, ValueError, KeyError):
                message = json.loads(error.body)["message"]
            raise LaunchError(f"Kubernetes refuses: {message}") from error
        except Exception as error:
            raise LaunchError(f"Kubernetes can't be reached: {summarize(error)}") from error


def _conditions(resource: dict[str, Any], kind: str, status: str) -> Iterator[dict[str, Any]]:
    listed = resource.get("status", {}).get("conditions") or ()
    return (condition for condition in listed if (condition["type"], condition["status"]) == (kind, status))


def _node_of(pod: dict[str, Any]) -> int:
    return int(pod["metadata"]["labels"].get(manifests.NODE_LABEL, 0))


def _age_s(moment: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(moment)).total_seconds()


def _is_overdue(resource: dict[str, Any]) -> bool:
    """Whether it should have gone a minute ago, as a pod should on a node that was lost."""
    metadata = resource["metadata"]
    return "deletionTimestamp" in metadata and _age_s(metadata["deletionTimestamp"]) > 60
