"""The chart, as Helm renders it. deploy/check_chart.py also installs it on an API server."""

import json
import shutil
import subprocess

import pytest
import yaml

from epd import flags
from epd.cli import build_parser
from epd.peers.translate import translate
from epd.settings import STAGE_OPTIONS
from tests.servers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on the PATH")

STAGES = ("llm", "prefill", "encoder")
PREFILL = {"enabled": True}


def helm(**values):
    command = ["helm", "template", "epd", ROOT / "deploy/chart", "--set=image=epd", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(**values):
    result = helm(**values)
    assert result.returncode == 0, result.stderr
    return {(item["kind"], item["metadata"]["name"]): item["spec"] for item in manifests(result.stdout)}


def manifests(text):
    return (item for item in yaml.safe_load_all(text) if item and "spec" in item)


def pod(objects, stage):
    return (objects.get(("Deployment", f"epd-{stage}")) or objects["StatefulSet", f"epd-{stage}-0"])["template"]["spec"]


def container(objects, stage):
    return pod(objects, stage)["containers"][0]


def variables(objects, stage):
    return {variable["name"]: variable.get("value") for variable in container(objects, stage)["env"]}


@pytest.mark.parametrize(
    ("llm", "encoder", "expected"),
    [
        ({}, {}, [0, 0, 0]),
        ({"gpus": 8}, {}, [8, 1, 1]),
        ({"gpus": 8}, {"gpus": 0}, [8, 1, 0]),
        ({}, {"gpus": 2}, [0, 0, 2]),
    ],
)
def test_workers_get_a_gpu_where_the_language_service_has_some(llm, encoder, expected):
    objects = render(llm=llm, prefill=PREFILL, encoder=encoder)
    limits = [container(objects, stage)["resources"].get("limits", {}) for stage in STAGES]
    assert [limit.get("nvidia.com/gpu", 0) for limit in limits] == expected


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"args": ["--drain-timeout=600"]},
        {"args": ["--drain-timeout", 90.5], "llm": {"hosts": 2, "args": ["--shutdown_timeout", "300"]}},
        {"env": [{"name": "EPD_DRAIN_TIMEOUT", "value": "120"}], "encoder": {"args": ["--drain-timeout=0"]}},
    ],
)
def test_the_grace_period_follows_the_drain_that_each_stage_reads(values):
    objects = render(prefill=PREFILL, **values)
    for stage in STAGES:
        groups = STAGE_OPTIONS[stage]
        given = build_parser().parse_args([stage, *translate(container(objects, stage)["args"][1:], groups).arguments])
        (group,) = (group for group in groups if hasattr(group, "drain_timeout"))
        drain = flags.read(group, given, variables(objects, stage)).drain_timeout
        assert drain + 10 <= pod(objects, stage)["terminationGracePeriodSeconds"] <= drain + 20
        if "command" in container(objects, stage):
            assert int(variables(objects, stage)["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > drain


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 2}}, {"rollingUpdate": {"maxUnavailable": 2}}),
        ({"type": "Recreate"}, {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%"}}),
        ({"type": "OnDelete"}, {"type": "OnDelete"}),
    ],
)
def test_replicas_that_span_hosts_keep_their_strategy(strategy, expected):
    objects = render(llm={"hosts": 2, "replicas": 2, "strategy": strategy})
    assert [objects["StatefulSet", f"epd-llm-{index}"]["updateStrategy"] for index in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"llm": {"gpu": 8}}, "gpu"),
        ({"encoders": {"replicas": 2}}, "encoders"),
        ({"llm": {"args": "--tp=8"}}, "args"),
        ({"llm": {"hosts": 0}}, "hosts"),
        ({"llm": {"autoscaling": {"enabled": True}}}, "autoscaling"),
        ({"prefill": {"autoscaling": {"enabled": True}}}, "autoscaling"),
        ({"llm": {"hosts": 2, "strategy": {"rollingUpdate": {"maxSurge": "25%"}}}}, "maxSurge must be 0"),
    ],
)
def test_a_value_that_would_have_no_effect_is_refused(values, named):
    result = helm(**values)
    assert result.returncode
    assert named in result.stderr


def test_pods_share_models_but_not_compiled_kernels():
    objects = render(cache={"size": "1Ti"}, prefill=PREFILL)
    for stage in STAGES:
        volumes = {volume["name"]: volume for volume in pod(objects, stage)["volumes"]}
        mounts = {mount["mountPath"]: volumes[mount["name"]] for mount in container(objects, stage)["volumeMounts"]}
        assert "persistentVolumeClaim" in mounts["/cache"]
        assert "emptyDir" in mounts[variables(objects, stage)["TRITON_CACHE_DIR"]]


def test_the_router_takes_the_public_service_and_watches_the_pods_that_serve():
    objects = render(router={"enabled": True}, llm={"hosts": 2}, service={"type": "LoadBalancer"})
    assert [objects["Service", f"epd-{name}"]["type"] for name in ("router", "llm")] == ["LoadBalancer", "ClusterIP"]
    words = container(objects, "router")["args"]
    watched = dict(word.split("=") for word in words[words.index("--selector") + 1 :])
    assert watched == objects["Service", "epd-llm"]["selector"]
