"""The Grafana dashboard, against the server's own metrics and a real Prometheus."""

import contextlib
import http.client
import json
import math
import re
import urllib.parse

import pytest
from prometheus_client import start_http_server

from orchestrator.metrics import Metrics
from sliceway.v1 import inference_pb2 as pb
from tests.deploy.helm import CHART, EXAMPLES, render
from tests.deploy.programs import daemon
from tests.support.processes import free_port, wait_until

DASHBOARD = json.loads((CHART / "dashboards" / "sliceway.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = {"$job": "llm", "$model": "org/model", "$__rate_interval": "1m", "$__range": "1m"}


@pytest.fixture
def metrics():
    """Of a server that gets some more of everything at each scrape."""

    def status():
        for value in vars(made).values():
            if hasattr(value, "observe"):
                value.observe(0.1)
        for counter in (made.prefix_queries, made.prefix_hits, made.errors("INTERNAL")):
            counter.inc()
        made.note_draft(num_drafted=2, accepted=1)
        return pb.GetStatusResponse(model=VARIABLES["$model"], workers=[{"stage": 1}])

    made = Metrics(VARIABLES["$model"], status)
    return made


def test_queries_name_only_series_and_labels_that_the_server_has(metrics):
    series = {
        sample.name: {"job", *sample.labels}
        for family in metrics.registry.collect()
        for sample in family.samples
    }
    pickers = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    for query in [each["expr"] for each in TARGETS] + [each["query"] for each in pickers]:
        names = re.findall(r"\w+:\w+", query)
        assert names and set(names) <= set(series), query
        assert set(re.findall(r"([\w:]+)\{", query)) <= set(names), query
        grouped = ", ".join(re.findall(r"by \((.*?)\)", query))
        labels = {*re.findall(r'(\w+)="', query), *re.findall(r"\w+", grouped)}
        assert labels <= series[names[0]], query
        assert all(labels - {"position"} <= series[name] for name in names), query


def test_prometheus_has_an_answer_for_every_panel(metrics, tmp_path):
    port = free_port()

    def get(path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
            link.request("GET", path)
            reply = link.getresponse()
            return reply.status, reply.read()

    def ask(query):
        query = re.sub(r"\$\w+", lambda found: VARIABLES[found[0]], query)
        status, body = get("/api/v1/query?" + urllib.parse.urlencode({"query": query}))
        assert status == 200, body
        return json.loads(body)["data"]["result"]

    server, _ = start_http_server(0, "127.0.0.1", metrics.registry)
    with contextlib.ExitStack() as stack:
        stack.callback(server.server_close)
        stack.callback(server.shutdown)
        targets = [{"targets": [f"127.0.0.1:{server.server_port}"]}]
        job = {"job_name": VARIABLES["$job"], "scrape_interval": "500ms", "static_configs": targets}
        (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = {"config.file": "prometheus.yml", "web.listen-address": f"127.0.0.1:{port}"}
        stack.enter_context(
            daemon("prometheus", flags, tmp_path, lambda: get("/-/ready")[0] == 200)
        )
        wait_until(lambda: ask("count_over_time(sliceway:ready_replicas[1m]) >= 3"))
        for target in TARGETS:
            answers = ask(target["expr"])
            assert answers, target["expr"]
            for answer in answers:
                assert math.isfinite(float(answer["value"][1])), target["expr"]
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= {*answer["metric"]}


def test_the_chart_hands_it_to_grafana_unchanged():
    objects = render(EXAMPLES["cpu-trial"], dashboard={"enabled": True})
    (found,) = (each for each in objects if "grafana_dashboard" in each["metadata"]["labels"])
    assert json.loads(found["data"]["sliceway.json"]) == DASHBOARD
