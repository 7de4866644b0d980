"""The Kubernetes launcher and the emitted manifests, on a real control plane with no kubelet."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys

import fleets
import kubernetes
import pytest
import yaml
from fleets import model
from helpers import eventually
from urllib3.exceptions import HTTPError

import intarsia
from intarsia.fleet.deployment.targets import emit
from intarsia.fleet.serving.launcher_choice import launcher_for
from intarsia.fleet.serving.reports import status_of

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "openssl")
pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, PROGRAMS)), reason=f"it needs {', '.join(PROGRAMS)}"
)
LARGE = model("big", "org--large.json", requests_per_s=0.2, ttft_ms=8000, tpot_ms=400)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    folder, (store, peers, port) = tmp_path_factory.mktemp("cluster"), free_ports(3)
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"token": "token"}}],
        "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own"}}],
        "current-context": "own",
    }
    (path := folder / "kubeconfig").write_text(yaml.safe_dump(config))
    with contextlib.ExitStack() as stack, (folder / "log").open("w") as log:

        def start(arguments):
            stack.callback(
                stack.enter_context(
                    subprocess.Popen(arguments.split(), cwd=folder, stdout=log, stderr=log)
                ).kill
            )

        def answers():
            with contextlib.suppress(
                kubernetes.client.ApiException, kubernetes.config.ConfigException, HTTPError
            ):
                return core(path).read_namespace("default")

        url = f"http://127.0.0.1:{store}"
        start(
            f"etcd --listen-client-urls {url} --advertise-client-urls {url} --listen-peer-urls "
            f"http://127.0.0.1:{peers} --unsafe-no-fsync"
        )
        start(
            f"kube-apiserver --etcd-servers {url} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
            f"--secure-port {port} --cert-dir . --token-auth-file tokens --service-account-issuer own "
            "--service-account-key-file key --service-account-signing-key-file key "
            "--service-cluster-ip-range 10.96.0.0/24 --endpoint-reconciler-type none "
            "--disable-admission-plugins ServiceAccount"
        )
        eventually(answers)
        common = "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false"
        start(f"kube-controller-manager {common} --controllers deployment,replicaset,garbagecollector")
        start(f"kube-scheduler {common}")
        yield path


def core(kubeconfig):
    return kubernetes.client.CoreV1Api(kubernetes.config.new_client_from_config(str(kubeconfig)))


@pytest.fixture
def cluster(kubeconfig, request):
    """The APIs, and the settings for a namespace of the test's own."""
    api, name = core(kubeconfig), request.node.name.replace("_", "-")[:40].strip("-")
    api.create_namespace({"metadata": {"name": name}})
    return (
        api,
        kubernetes.client.AppsV1Api(api.api_client),
        {"kubeconfig": str(kubeconfig), "namespace": name},
    )


def names(listing):
    return sorted(own.metadata.name for own in listing.items)


def test_the_launcher_creates_scales_and_removes_only_its_own(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "for-the-engines")
    api, apps, settings = cluster
    planner, plan = fleets.planned(
        tmp_path, [LARGE], serve={"kubernetes": settings}, available={"medium": 9, "*": 0}
    )
    ours, theirs = (
        launcher_for(planner.scenario, tmp_path / "fleet.db", fleet) for fleet in ("ours", "theirs")
    )
    replica, namespace = plan.replicas[0], settings["namespace"]
    for launcher, id in ((ours, "one"), (ours, "two"), (theirs, "other")):
        launcher.start(id, replica)
    eventually(lambda: len(api.list_namespaced_pod(namespace).items) == 3 * len(replica.instances) > 3)
    assert {id: own.url for id, own in ours.observe().items()} == {"one": None, "two": None}
    (pod,) = api.list_namespaced_pod(namespace, label_selector="intarsia/replica=one,intarsia/node=0").items
    running = {"status": {"phase": "Running", "podIP": "127.0.0.9", "podIPs": [{"ip": "127.0.0.9"}]}}
    api.patch_namespaced_pod_status(pod.metadata.name, namespace, running)
    assert ours.observe()["one"].url == "http://127.0.0.9:8000"
    assert ours.observe()["one"].key == "for-the-engines" and "for-the-engines" not in str(pod)
    api.patch_namespaced_pod_status(
        pod.metadata.name, namespace, {"status": {"phase": "Failed", "reason": "Evicted"}}
    )
    policies = kubernetes.client.NetworkingV1Api(api.api_client).list_namespaced_network_policy
    assert names(policies(namespace)) == ["one", "other", "two"]
    ours.stop("other")
    ours.stop("two")
    scales = {
        own.metadata.name: own.spec.replicas for own in apps.list_namespaced_deployment(namespace).items
    }
    assert (scales["one-0"], scales["two-0"], scales["other-0"]) == (1, 0, 1)
    eventually(lambda: [ours.stop(id) for id in ours.observe()] == [])
    assert names(api.list_namespaced_service(namespace)) == list(theirs.observe()) == ["other"]
    assert names(apps.list_namespaced_deployment(namespace)) == [
        f"other-{n}" for n in range(len(replica.instances))
    ]
    assert eventually(lambda: names(policies(namespace)) == ["other"])
    with pytest.raises(intarsia.IntarsiaError, match="already exists"):
        ours.start("other", replica)


def test_pods_that_find_no_node_spill_and_a_crash_doubles_nothing(cluster, tmp_path, monkeypatch):
    api, apps, settings = cluster
    namespace, state = settings["namespace"], tmp_path / "fleet.db"
    labels = {"node.kubernetes.io/instance-type": "large"}
    node = api.create_node({"metadata": {"name": "only", "labels": labels}})
    api.patch_node_status(
        node.metadata.name, {"status": {"allocatable": {"pods": "9", "nvidia.com/gpu": "1"}}}
    )
    api.patch_node(node.metadata.name, [{"op": "remove", "path": "/spec/taints"}])
    serve = {"kubernetes": settings | {"unschedulable_s": 4}, "check_s": 0.2}
    path = fleets.write_fleet(
        tmp_path,
        [model(requests_per_s=1)],
        serve=serve,
        available={"east": {"medium": 1}, "large": 1, "*": 0},
    )
    arguments = [sys.executable, "-m", "intarsia", "fleet", "serve", path, "--port", "0", "--json"]
    refused = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert refused.returncode == 2 and "VLLM_API_KEY" in refused.stderr and not state.exists()
    monkeypatch.setenv("VLLM_API_KEY", "for-the-engines")

    def bound():
        return [pod for pod in api.list_namespaced_pod(namespace).items if pod.spec.node_name]

    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as first:
        try:
            (pod,) = eventually(bound)
            (replica,) = eventually(lambda: len(own := status_of(state)["replicas"]) == 1 and own)
        finally:
            first.kill()
    assert replica["instances"] == ("large",) and "no capacity for medium" in json.dumps(
        status_of(state)["changes"]
    )
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as second:
        try:
            second.stdout.readline()
            started = status_of(state)["updated_at"]
            eventually(
                lambda: (
                    (own := status_of(state))["updated_at"] > started + 2
                    and own["demand"]["chat"]["planned_per_s"]
                )
            )
            assert names(apps.list_namespaced_deployment(namespace)) == [f"{replica['id']}-0"]
        finally:
            second.terminate()
        # There is no kubelet to confirm that the pod has ended.
        eventually(lambda: bound()[0].metadata.deletion_timestamp)
        api.delete_namespaced_pod(pod.metadata.name, namespace, grace_period_seconds=0)
    assert second.returncode == 0
    assert (
        not apps.list_namespaced_deployment(namespace).items
        and not api.list_namespaced_service(namespace).items
    )


def test_the_server_takes_the_emitted_manifests(cluster, tmp_path):
    api, apps, settings = cluster
    planner, plan = fleets.planned(tmp_path, [model("7B: Chat"), LARGE], available={"medium": 12, "*": 0})
    creates = {"Service": api.create_namespaced_service, "Deployment": apps.create_namespaced_deployment}
    creates["NetworkPolicy"] = kubernetes.client.NetworkingV1Api(
        api.api_client
    ).create_namespaced_network_policy
    for path in emit("k8s", plan, planner.scenario, tmp_path / "out", pytest.fail):
        for own in yaml.safe_load_all(path.read_text()):
            creates[own["kind"]](settings["namespace"], own, field_validation="Strict")
    nodes = sum(own.count * len(own.instances) for own in plan.replicas)
    assert eventually(lambda: len(api.list_namespaced_pod(settings["namespace"]).items) == nodes)


def test_the_cluster_must_be_named(tmp_path):
    with pytest.raises(intarsia.IntarsiaError, match="either a kubeconfig or in_cluster"):
        fleets.planned(tmp_path, serve={"kubernetes": {"namespace": "own"}})
