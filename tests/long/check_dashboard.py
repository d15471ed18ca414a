"""A real Prometheus scrapes a target and a drafter, and must answer every query of a dashboard.

It needs `prometheus` on the PATH. Name further Grafana files, such as vLLM's, to check them too:

    python -m tests.long.check_dashboard [DASHBOARD.json ...]
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.long.soak import DRAFTER, MODEL, TARGET
from tests.support.servers import Server, eventually, free_address

OURS = Path(__file__).parents[2] / "monitoring" / "grafana.json"
BUSY_S = 15
VARIABLES = {"$__rate_interval": "1m", "$model_name": "big", "$model": "big", "$instance": ".*"}


@contextlib.contextmanager
def prometheus(folder, servers):
    scraped = [server.url.removeprefix("http://") for server in servers]
    job = {
        "job_name": "minispec",
        "scrape_interval": "1s",
        "static_configs": [{"targets": scraped}],
    }
    (folder / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    address = free_address().removeprefix("tcp://")
    command = ["prometheus", "--config.file=config.yml", f"--web.listen-address={address}"]
    with (
        subprocess.Popen([*command, "--log.level=error"], cwd=folder) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False) as http,
    ):

        def values(query):
            with contextlib.suppress(httpx.ConnectError):
                answer = http.get("/api/v1/query", params={"query": query})
                found = answer.json()["data"]["result"] if answer.is_success else []
                return [n for each in found if math.isfinite(n := float(each["value"][1]))]

        try:
            eventually(lambda: values("up") == [1] * len(servers))
            yield values
        finally:
            process.terminate()


def queries(panels):
    for panel in panels:
        yield from queries(panel.get("panels", ()))
        for target in panel.get("targets", ()):
            query = target["expr"]
            for variable, value in VARIABLES.items():
                query = query.replace(variable, value)
            yield panel["title"], query


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dashboards", nargs="*", type=Path)
    dashboards, empty = [OURS, *parser.parse_args().dashboards], 0
    with tempfile.TemporaryDirectory() as folder:
        link = f"ipc://{folder}/link"
        flags = ["--draft-listen", link, "--served-model-name=big", *TARGET]
        with (
            Server("target", MODEL, *flags) as target,
            Server("draft", MODEL, "--target", link, *DRAFTER) as drafter,
            prometheus(Path(folder), [target, drafter]) as values,
        ):
            target.wait_for_drafters(1)
            until_s = time.monotonic() + BUSY_S
            while time.monotonic() < until_s:
                target.complete([[5, 6, 7], [8, 9]], 60), drafter.complete([5], 20)
                target.post(prompt=[5], top_p=2)
            for path in dashboards:
                asked = list(queries(json.loads(path.read_text())["panels"]))
                lacking = [(title, query) for title, query in asked if not values(query)]
                print(f"{path.name}: {len(asked) - len(lacking)} of {len(asked)} queries have data")
                for title, query in lacking:
                    print(f"  no data for {title}: {query}")
                empty += len(lacking)
    sys.exit(bool(empty))


if __name__ == "__main__":
    main()
