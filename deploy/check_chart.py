"""Installs and upgrades the Helm chart on a Kubernetes API server of its own, on loopback. No pod runs.

Needs etcd, kube-apiserver, kubectl, helm and openssl on the PATH, and epd installed.
"""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.distributed.run import parse_args as parse_torchrun

from epd.cli import build_parser

CHART = str(Path(__file__).resolve().parent / "chart")
LEAST = {"image": "registry.example/epd:1"}
MOST = LEAST | {
    "imagePullSecrets": [{"name": "registry"}],
    "model": "/models/mimo",
    "args": ["--dtype=bfloat16"],
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
    "volumeMounts": [{"name": "models", "mountPath": "/models"}],
    "encrypt": True,
    "cache": {"size": "500Gi", "storageClassName": "shared"},
    "llm": {
        "gpus": 8,
        "args": ["--tp=8"],
        "resources": {"limits": {"memory": "200Gi"}},
        "pod": {"nodeSelector": {"card": "h100"}},
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
    },
    "encoder": {
        "gpus": 1,
        "autoscaling": {
            "enabled": True,
            "queuedSeconds": 0.5,
            "behavior": {"scaleDown": {"stabilizationWindowSeconds": 600}},
        },
    },
}
SPLIT = LEAST | {"prefill": {"enabled": True}}
SPANNING = LEAST | {
    "llm": {"replicas": 2, "hosts": 3, "gpus": 8, "args": ["--tp=8", "--pp=3"]},
    "prefill": {"enabled": True, "hosts": 2, "args": ["--pp=2"]},
}
OWN = LEAST | {"existingSecret": "own-key", "cache": {"existingClaim": "own-cache"}, "encoder": {"enabled": False}}


def run(command: str, *arguments: str, text: str = "") -> str:
    return subprocess.run([*command.split(), *arguments], input=text, text=True, capture_output=True, check=True).stdout


def expect(holds: object, what: str) -> None:
    print("ok    " if holds else "FAILED", what)
    if not holds:
        sys.exit(1)


@contextlib.contextmanager
def api_server() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        for name in [name for name in os.environ if name.startswith("HELM_")]:
            del os.environ[name]  # some name a cluster
        os.environ["KUBECONFIG"] = os.path.abspath("kubeconfig")
        with contextlib.ExitStack() as held:
            store, peer, api = (
                held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in "123"
            )
        token = secrets.token_hex()
        store_url = f"http://127.0.0.1:{store}"
        Path("tokens").write_text(f"{token},admin,admin,system:masters\n")
        run("openssl genrsa -out accounts.key 2048")
        log = stack.enter_context(open("log", "w"))
        for command in (
            f"etcd --listen-client-urls={store_url} --advertise-client-urls={store_url}"
            f" --listen-peer-urls=http://127.0.0.1:{peer}",
            f"kube-apiserver --etcd-servers={store_url} --bind-address=127.0.0.1 --secure-port={api} --cert-dir=."
            " --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24"
            " --token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=check"
            " --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key",
        ):
            process = stack.enter_context(subprocess.Popen(command.split(), stdout=log, stderr=log))
            stack.callback(process.kill)
        run(f"kubectl config set-cluster check --server=https://127.0.0.1:{api} --certificate-authority=apiserver.crt")
        run(f"kubectl config set-credentials check --token={token}")
        run("kubectl config set-context check --cluster=check --user=check --namespace=check")
        run("kubectl config use-context check")
        deadline = time.monotonic() + 120
        while subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True).returncode:
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The API server did not start:\n{Path('log').read_text()[-3000:]}")
            time.sleep(1)
        run("kubectl create namespace check")
        run("kubectl label namespace check pod-security.kubernetes.io/warn=restricted")
        yield


def validate(values: dict[str, Any]) -> None:
    manifest = run("helm template trial -f -", CHART, text=json.dumps(values))
    run("kubectl create --dry-run=server --validate=strict --warnings-as-errors -f -", text=manifest)


def install(values: dict[str, Any]) -> dict[str, Any]:
    """The release's objects as the server stores them, by kind and name."""
    validate(values)
    run("helm upgrade --install epd -f -", CHART, text=json.dumps(values))
    found = run("kubectl get deploy,sts,services,secrets,pvc,hpa -l app.kubernetes.io/instance=epd -o json")
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in json.loads(found)["items"]}


def pod(objects: dict[str, Any], stage: str) -> Any:
    return objects[f"Deployment/epd-{stage}"]["spec"]["template"]


def flags(objects: dict[str, Any], stage: str) -> Any:
    return build_parser().parse_args(pod(objects, stage)["spec"]["containers"][0]["args"])


def check() -> None:
    try:
        validate(LEAST | {"llm": {"pod": {"nodeSelecter": {}}}})
        refusal = ""
    except subprocess.CalledProcessError as error:
        refusal = error.stderr
    expect("unknown field" in refusal, "the server refuses a misspelt field")

    least = install(LEAST)
    service = least["Service/epd-encoder"]["spec"]
    expect(service["clusterIP"] == "None", "the encoders' service is headless")
    expect(service["selector"] == pod(least, "encoder")["metadata"]["labels"], "it selects the encoders")
    expect(flags(least, "llm").encoder == ["tcp://epd-encoder.check.svc:5555"], "the language service dials it")
    expect(not flags(least, "encoder").encrypt, "CURVE is off by default")

    most = install(MOST)
    expect(most["Secret/epd-key"]["data"] == least["Secret/epd-key"]["data"], "an upgrade keeps the key")
    expect(flags(most, "llm").encrypt and flags(most, "encoder").encrypt, "CURVE is on in both stages")
    limits = pod(most, "llm")["spec"]["containers"][0]["resources"]["limits"]
    expect(limits == {"nvidia.com/gpu": "8", "memory": "200Gi"}, "GPUs join the other limits")
    (metric,) = (one["pods"] for one in most["HorizontalPodAutoscaler/epd-encoder"]["spec"]["metrics"])
    target = metric["metric"]["name"], metric["target"]["averageValue"]
    expect(target == ("epd_encoder_queued_seconds", "500m"), "encoders scale on queued seconds")
    expect("PersistentVolumeClaim/epd-cache" in most, "the cache has a claim")
    run("kubectl scale deployment epd-encoder --replicas=5")
    expect(install(MOST)["Deployment/epd-encoder"]["spec"]["replicas"] == 5, "an upgrade keeps the autoscaler's count")

    own = install(OWN)
    key, cache = pod(own, "llm")["spec"]["volumes"][:2]
    names = key["secret"]["secretName"], cache["persistentVolumeClaim"]["claimName"]
    expect(names == ("own-key", "own-cache") and "Secret/epd-key" not in own, "an existing key and cache are used")
    expect("Deployment/epd-encoder" not in own and not flags(own, "llm").encoder, "encoders can be left out")


def check_prefill_and_groups() -> None:
    split = install(SPLIT)
    expect(split["Service/epd-prefill"]["spec"]["clusterIP"] == "None", "the prefill workers' service is headless")
    expect(flags(split, "llm").prefill == ["tcp://epd-prefill.check.svc:5555"], "the language service dials it")
    expect(flags(split, "prefill").encoder == flags(split, "llm").encoder, "both dial the encoders")

    spanning = install(SPANNING)
    sizes = {name: item["spec"]["replicas"] for name, item in spanning.items() if item["kind"] == "StatefulSet"}
    wanted = {"StatefulSet/epd-llm-0": 3, "StatefulSet/epd-llm-1": 3, "StatefulSet/epd-prefill-0": 2}
    expect(sizes == wanted and "Deployment/epd-llm" not in spanning, "each replica that spans hosts is a StatefulSet")
    group = spanning["StatefulSet/epd-llm-1"]["spec"]
    (container,) = group["template"]["spec"]["containers"]
    words = [word.replace("$(HOST_INDEX)", "2") for word in container["command"][1:] + container["args"]]
    torchrun = parse_torchrun(words)
    place = torchrun.nnodes, torchrun.node_rank, torchrun.nproc_per_node, torchrun.module, torchrun.training_script
    expect(place == ("3", 2, "8", True, "epd"), "torchrun starts a rank on each GPU")
    expect(build_parser().parse_args(torchrun.training_script_args).pp == 3, "the stage's flags pass through it")
    hosts = spanning[f"Service/{group['serviceName']}"]["spec"]
    is_named = torchrun.master_addr == f"epd-llm-1-0.{group['serviceName']}.check.svc"
    expect(is_named and hosts["publishNotReadyAddresses"], "the hosts meet at their own first pod")
    selectors = [spanning[f"Service/epd-{stage}"]["spec"]["selector"] for stage in ("llm", "prefill")]
    expect(all(one["apps.kubernetes.io/pod-index"] == "0" for one in selectors), "only that pod gets requests")
    probe = subprocess.run(container["livenessProbe"]["exec"]["command"], env=os.environ | {"HOST_INDEX": "2"})
    expect(probe.returncode == 0, "the other pods, which serve nothing, pass their probes")


def check_router() -> None:
    routed = install(LEAST | {"llm": {"replicas": 2}, "router": {"enabled": True}})
    selector = routed["Service/epd-router"]["spec"]["selector"]
    expect(selector == pod(routed, "router")["metadata"]["labels"], "the router has a service")
    account = f"--as=system:serviceaccount:check:{pod(routed, 'router')['spec']['serviceAccountName']}"

    def may(action: str) -> bool:
        return not subprocess.run(
            ["kubectl", "auth", "can-i", *action.split(), account], capture_output=True
        ).returncode

    expect(may("watch pods") and not may("get secrets"), "it may watch the pods, and not read the key")


if __name__ == "__main__":
    try:
        with api_server():
            check()
            check_prefill_and_groups()
            check_router()
    except subprocess.CalledProcessError as error:
        sys.exit(f"{' '.join(error.cmd)} failed:\n{error.stderr}")
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is not on the PATH.")
