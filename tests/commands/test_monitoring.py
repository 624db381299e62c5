"""The chart's alerts and Grafana dashboard, against a real Prometheus that scrapes the demo."""

import json
import re
import subprocess
from pathlib import Path

import aiohttp
import yaml

from kvroute_router.admin import verdicts
from support.processes import find_program, free_port
from support.waiting import until

FILES = Path(__file__).parents[2] / "charts/kvroute/files"
INSTALL = "sudo apt-get install prometheus"


def rules():
    (group,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule["expr"] for rule in group["rules"]}


def panels():
    return json.loads((FILES / "grafana-dashboard.json").read_text())["panels"]


def filled_in(query):
    return re.sub(r"\$(namespace|model)", ".*", query.replace("$__rate_interval", "1m"))


def queries():
    drawn = [target["expr"] for panel in panels() for target in panel["targets"]]
    return map(filled_in, [*rules().values(), *drawn])


def test_the_alerts_have_the_dashboards_limits():
    limits = {name: query.rpartition(">")[2].strip() for name, query in rules().items()}
    assert limits["KvrouteRequestsFailing"] == str(verdicts.FAILING_SHARE)
    assert limits["KvrouteRequestsQueueing"] == str(verdicts.LONG_WAIT_SECONDS)


def test_promtool_accepts_the_rules_and_sees_them_fire():
    promtool = find_program("promtool", INSTALL)
    cases = Path(__file__).with_name("alert-cases.yaml")
    for arguments in (["check", "rules", FILES / "alerts.yaml"], ["test", "rules", cases]):
        result = subprocess.run([promtool, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


async def test_every_query_is_valid_and_names_metrics_that_exist(demo, processes, tmp_path):
    target = {"targets": [f"127.0.0.1:{demo.admin_port}"], "labels": {"model": "demo"}}
    job = {"job_name": "kvroute", "scrape_interval": "1s", "static_configs": [target]}
    config = tmp_path / "prometheus.yaml"
    config.write_text(yaml.safe_dump({"scrape_configs": [job]}))
    port = free_port()
    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"]
    program = find_program("prometheus", INSTALL)
    processes.spawn("prometheus", [program, *flags, f"--storage.tsdb.path={tmp_path}/data"])

    async with aiohttp.ClientSession() as http:

        async def ask(query):
            url = f"http://127.0.0.1:{port}/api/v1/query"
            async with http.get(url, params={"query": query}) as reply:
                if reply.status == 503:
                    return None
                assert reply.status == 200, f"{query}: {await reply.text()}"
                return (await reply.json())["data"]["result"]

        # These series appear with the first refusal and the first fallback.
        for body in ({"model": "nope"}, {"model": "demo", "messages": 7}):
            await http.post(f"{demo.url}/v1/chat/completions", json=body)
        await until(lambda: ask("kvroute_fallbacks_total"), "a scrape", 90)
        for query in queries():
            await ask(query)
            for name in re.findall(r"kvroute_\w+", query):
                assert await ask(name), f"{name} does not exist"
        for panel, answer in zip(panels(), ("Serving", "Working"), strict=False):
            (result,) = await ask(filled_in(panel["targets"][0]["expr"]))
            (words,) = panel["fieldConfig"]["defaults"]["mappings"]
            assert words["options"][result["value"][1]]["text"] == answer
