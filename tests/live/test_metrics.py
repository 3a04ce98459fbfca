"""/metrics and /healthz, against known traffic."""

import math

import numpy as np
import requests
from conftest import send, wait_until
from prometheus_client.parser import text_string_to_metric_families

import healthpill


def scrape(server):
    """Each sample's value, by its name without the prefix, and its backend if it has one."""
    answer = requests.get(server.url + "/metrics")
    assert answer.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    values = {}
    for family in text_string_to_metric_families(answer.text):
        assert family.documentation
        for name, labels, value, *_ in family.samples:
            assert name.startswith("healthpill_")
            assert family.type == ("counter" if name.endswith("_total") else "gauge")
            values[" ".join([name.removeprefix("healthpill_"), *labels.values()])] = value
    return values


def nonzero(server):
    return {name: value for name, value in scrape(server).items() if value}


def test_a_new_server_is_healthy_and_has_every_documented_metric_at_zero(serve, docs):
    server = serve("--device", "cpu")
    assert requests.get(server.url + "/healthz").text == "ok\n"
    values = scrape(server)
    assert set(values.values()) == {0}
    assert {"bytes_total cuda", "pills_total cuda", "queue_depth", "gpu_fallbacks_total"} < {
        *values
    }
    assert [name for name in values if f"`healthpill_{name.split()[0]}`" not in docs] == []


def test_raw_tensors_pills_and_rejects_are_each_counted(serve):
    server = serve("--device", "cpu")
    whole = {"name": "x", "dtype": "float32", "shape": [1000], "data": bytes(4000)}
    send(server, {"steps": [{"tensors": [whole, whole, whole | {"data": b"short"}]}]})
    wait_until(lambda: "queue_depth" not in nonzero(server))
    counts = nonzero(server)
    assert 8000 <= counts.pop("bytes_total cpu") <= 8005
    assert counts == {"pills_total cpu": 2, "records_total": 2, "rejects_total": 1}

    before = scrape(server)
    with healthpill.Client(server.address) as client:
        for step in range(5):
            client.log(step, {"x": np.ones(100)})
    wait_until(lambda: scrape(server) == before | {"records_total": 7})


def test_a_run_goes_wrong_once_whatever_its_ranks_and_steps(serve):
    server = serve()
    for run, rank, loss in [
        ("good", 0, 1),
        ("a", 0, math.nan),
        ("a", 1, math.nan),
        ("b", 0, math.nan),
    ]:
        with healthpill.Client(server.address, run, rank=rank) as client:
            for step in range(4):
                client.log(step, {"loss": loss if step > 1 else 1.0})
    wait_until(lambda: all(f"Run {run} went wrong" in server.log() for run in "ab"))
    assert scrape(server)["runs_gone_wrong_total"] == 2
