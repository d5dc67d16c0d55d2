"""A real Prometheus scrapes the agent, and runs the queries of dashboards and alerts."""

import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from gpulet.sim.node import SimulatedNode
from tests.support import http_get, shared, write_config

from .harness import run, wait_until
from .harness.agent import free_port

FILES = Path(__file__).parents[2] / "deploy/chart/files"
SELECTOR = '{instance=~"$instance", gpu=~"$gpu"}'
NVIDIA_DASHBOARD = [
    "label_values(DCGM_FI_DEV_GPU_TEMP, instance)",
    "label_values(DCGM_FI_DEV_GPU_TEMP, gpu)",
    f"avg(DCGM_FI_DEV_GPU_TEMP{SELECTOR})",
    f"sum(DCGM_FI_DEV_POWER_USAGE{SELECTOR})",
    f"DCGM_FI_DEV_SM_CLOCK{SELECTOR} * 1000000",
    f"DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{SELECTOR}",
    *(f"DCGM_FI_DEV_{n}{SELECTOR}" for n in ("GPU_TEMP", "POWER_USAGE", "GPU_UTIL", "FB_USED")),
]


class Prometheus:
    def __init__(self):
        self.address = f"127.0.0.1:{free_port()}"

    def api(self, path, **parameters):
        try:
            status, body = http_get(self.address, f"/api/v1/{path}?{urlencode(parameters)}")
        except OSError:
            return None
        assert status in (200, 503), body
        return json.loads(body)["data"] if status == 200 else None

    def query(self, expression):
        """Takes what Grafana takes, with everything selected."""
        expression = re.sub(r"\$(instance|gpu)", ".+", expression).replace("$__rate_interval", "1m")
        if variable := re.fullmatch(r"label_values\((.*), (\w+)\)", expression):
            return self.api(f"label/{variable[2]}/values", **{"match[]": variable[1]})
        return (self.api("query", query=expression) or {}).get("result")

    def wait_for(self, expression):
        return wait_until(f"Prometheus finds {expression}", lambda: self.query(expression))


@pytest.fixture
def agent(cluster, start_agent, tmp_path):
    config = write_config(tmp_path / "config.yaml", shared(2, devices=[0], rename="gpu.shared"))
    agent = start_agent("--collect-interval=500", "--config-file", config)
    agent.wait_until_ready()
    cluster.wait_for_gpus(7)
    return agent


@pytest.fixture
def prometheus(agent, tmp_path):
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(FILES / "alerts.yaml")],
        "scrape_configs": [
            {"job_name": "gpulet", "static_configs": [{"targets": [agent.http_address]}]}
        ],
    }
    server = Prometheus()
    command = [
        "prometheus",
        f"--config.file={write_config(tmp_path / 'prometheus.yaml', config)}",
        f"--storage.tsdb.path={tmp_path / 'data'}",
        f"--web.listen-address={server.address}",
        "--log.level=warn",
    ]
    with subprocess.Popen(command) as process:
        yield server
        process.kill()


def test_prometheus_finds_pods_and_every_query_has_an_answer(cluster, agent, prometheus):
    owner = cluster.create_pod(gpus=1)
    sharer = cluster.run_pod(limits={"nvidia.com/gpu.shared": 1})
    owner.wait_until_running()
    (uuid,) = owner.device_ids()
    # The lab's cgroups name no pod, so the process is made up. Its pod's UID is the real one.
    uid = sharer.get()["metadata"]["uid"]
    SimulatedNode(agent.state_dir).add_process("0", 4_100_001, 512 << 20, pod_uid=uid)
    agent.cli("sim", "xid", "0", "79")

    of_owner = f'namespace="default", pod="{owner.name}", container="main", Hostname="lab"'
    (power,) = prometheus.wait_for(f"DCGM_FI_DEV_POWER_USAGE{{{of_owner}}}")
    assert power["metric"]["UUID"] == uuid
    prometheus.wait_for(f'DCGM_FI_DEV_FB_USED{{pod="{sharer.name}"}} == 512')
    prometheus.wait_for('ALERTS{alertname="GpuOutOfService", gpu="0"}')

    dashboard = json.loads((FILES / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [
        each["query"] for each in dashboard["templating"]["list"] if each["type"] == "query"
    ]
    for query in queries + NVIDIA_DASHBOARD:
        prometheus.wait_for(query)
    for name in set(re.findall(r"gpulet_\w+", (FILES / "alerts.yaml").read_text())):
        assert prometheus.query(name), f"an alert reads {name}, which the agent lacks"


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    """Each case is an hour and a half of series, a minute apart, and when its alert fires."""
    gpu = 'gpu="0", UUID="GPU-0"'
    xids, healthy = f'gpulet_xid_errors_total{{{gpu}, xid="13"}}', f"gpulet_gpu_healthy{{{gpu}}}"
    cases = [
        ("GpuOutOfService", {'gpulet_gpu_fault{reason="Xid"}': "_x20 1x20 stale"}, (21, 41)),
        ("GpuOutOfService", {'gpulet_gpu_fault{reason="Disabled"}': "1x90"}, None),
        ("GpuShowsWarnings", {"gpulet_gpu_warnings": "0x19 1x20 0x50"}, (35, 41)),
        ("GpuRaisedXid", {xids: "_x20 1x70", healthy: "1x90"}, (20, 30)),
        ("GpuRaisedXid", {xids: "1x19 2x70", healthy: "1x90"}, (20, 30)),
        ("GpuRaisedXid", {xids: "_x20 5x70", healthy: "_x20 1x70"}, None),
        ("GpuAllocatedButIdle", {"gpulet_allocated_idle_seconds": "0+60x69 0x20"}, (61, 70)),
        ("GpuLeak", {"gpulet_leaks": "0x19 1x20 0x50"}, (25, 41)),
        ("GpuletDown", {"up": "1x19 0x20 1x50", "gpulet_build_info": "1x19 stale"}, (25, 41)),
        ("GpuletDown", {"up": "0x90"}, None),
        ("GpuletNotReady", {"gpulet_ready": "0x4 1x14 0x20 1x50"}, (30, 41)),
        ("GpuletConfigRefused", {"gpulet_config_valid": "1x19 0x20 1x50"}, (25, 41)),
        ("GpuletDegraded", {"gpulet_problems": "0x19 2x20 0x50"}, (35, 41)),
        (
            "GpuletRefusesAllocations",
            {
                'gpulet_allocations_total{outcome="refused"}': "0x19 1x70",
                'gpulet_allocations_total{outcome="granted"}': "0+1x90",
            },
            (20, 30),
        ),
    ]
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": text} for name, text in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"value": 1}] if minute in range(*firing or [0]) else [],
                }
                for minute in range(90)
            ],
        }
        for alert, series, firing in cases
    ]
    suite = {"rule_files": [str(FILES / "alerts.yaml")], "tests": tests}
    run("promtool", "test", "rules", write_config(tmp_path / "suite.yaml", suite))

    (group,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    assert {rule["alert"] for rule in group["rules"]} == {alert for alert, _, _ in cases}
