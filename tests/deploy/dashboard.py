"""Checks the Grafana dashboard's queries against the /metrics of running stages."""

import json
import re

import httpx
import promql_parser as promql
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import ROOT

SCRAPED = {"job": "epd", "instance": "a"}  # the labels that Prometheus adds


def check(stages):
    pages = [httpx.get(f"{stage.http_url}/metrics", trust_env=False).text for stage in stages]
    families = [family for page in pages for family in text_string_to_metric_families(page)]
    board = json.loads((ROOT / "deploy/grafana.json").read_text())
    targets = [target for panel in board["panels"] for target in panel.get("targets", [])]
    assert targets
    for target in targets:
        query = target["expr"].replace("$__rate_interval", "1m").replace("$job", SCRAPED["job"])
        labels = _labels(promql.parse(query), families)
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= labels, query
    names = re.search('__name__=~"(.*?)"', board["templating"]["list"][-1]["query"])[1].split("|")
    assert set(names) <= {sample.name for family in families for sample in family.samples}


def _labels(node, families, is_rate=False):
    """Those of the series that an expression gives. Each selector must match a sample of the right type."""
    match node:
        case promql.VectorSelector():
            found = [(family, one) for family in families for one in family.samples if _matches(node, one)]
            assert found, f"no stage exports {node}"
            assert all((family.type != "gauge") == is_rate for family, _ in found), f"{node} is of another type"
            return {*SCRAPED, *found[0][1].labels}
        case promql.AggregateExpr():
            inner = _labels(node.expr, families)
            kept = set(node.modifier.labels if node.modifier else [])
            assert kept <= inner, node
            return kept
        case promql.BinaryExpr():
            labels = _labels(node.lhs, families)
            assert labels == _labels(node.rhs, families), node
            return labels
        case promql.Call() if node.func.name == "rate":
            return _labels(node.args[0].vector_selector, families, is_rate=True)
        case promql.Call() if node.func.name == "histogram_quantile":
            labels = _labels(node.args[1], families)
            assert "le" in labels, node
            return labels - {"le"}
    raise AssertionError(f"This check does not know {node}")


def _matches(selector, sample):
    labels = SCRAPED | sample.labels
    return sample.name == selector.name and all(
        re.fullmatch(matcher.value, labels.get(matcher.name, "")) for matcher in selector.matchers.matchers
    )
