"""The plugin, in a real TensorBoard and a real browser."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
import tensorflow.compat.v1 as tf
import tomllib
from conftest import HEALTHPILL, wait_until
from models import Classifier
from playwright.sync_api import expect
from tensorflow.python import debug as tf_debug

PILLS = "/data/plugin/debugger/health_pills"
ALERTS = "/data/plugin/debugger/numerics_alert_report"


def register_plugins(folder):
    """Declares the package's entry points as pip would."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    plugins = project["entry-points"]["tensorboard_plugins"]
    info = folder / "healthpill-0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: healthpill\nVersion: 0\n")
    lines = [f"{name} = {target}\n" for name, target in plugins.items()]
    (info / "entry_points.txt").write_text("[tensorboard_plugins]\n" + "".join(lines))


class TensorBoard:
    """A TensorBoard process on loopback, for the logdir that `serve` uses."""

    def __init__(self, folder):
        register_plugins(folder / "site")
        (folder / "site/healthpill").symlink_to(Path(HEALTHPILL).resolve())
        environment = os.environ | {"TMPDIR": str(folder), "HEALTHPILL_TOKEN": "for a server"}
        for name in ("PATH", "PYTHONPATH"):
            paths = [str(folder / "site"), environment.get(name)]
            environment[name] = os.pathsep.join(filter(None, paths))
        flags = ["--logdir", folder / "logs", "--host=127.0.0.1", "--port=0", "--load_fast=false"]
        self._log = folder / "tensorboard.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tensorboard.main", *flags, "--reload_interval=1"],
                stderr=log,
                env=environment,
            )

    def url(self):
        """Waits until there is one."""
        while not (found := re.search(r"at (http://127\S+)/ ", self._log.read_text())):
            assert self.process.poll() is None, self._log.read_text()
            time.sleep(0.05)
        return found[1]

    def is_plugin_active(self):
        return requests.get(self.url() + "/data/plugins_listing").json()["debugger"]["enabled"]


@pytest.fixture
def tensorboard(tmp_path):
    board = TensorBoard(tmp_path)
    yield board
    board.process.kill()
    board.process.wait()


def views_of(logdir):
    """The ids of the processes that show this store."""
    command = ["pgrep", "-f", f"^[^ ]*healthpill view --logdir={logdir} "]
    return [int(pid) for pid in subprocess.run(command, capture_output=True).stdout.split()]


def port_of(pid):
    """The one on which that process listens."""
    files = {
        os.path.realpath(file).rpartition("/")[2] for file in Path(f"/proc/{pid}/fd").iterdir()
    }
    sockets = map(str.split, Path(f"/proc/{pid}/net/tcp").read_text().splitlines())
    (address,) = {row[1] for row in sockets if f"socket:[{row[9]}]" in files}
    return int(address.partition(":")[2], 16)


def test_the_graphs_page_draws_pills_and_alerts(browser, serve, tensorboard):
    server, model = serve(), Classifier(10.0)
    values = model.run(tf_debug.TensorBoardDebugWrapperSession(model.session(), server.address), 6)
    with model.graph.as_default():
        tf.summary.FileWriter(str(server.logdir), model.graph).close()
    url = tensorboard.url()
    wait_until(lambda: requests.get(url + "/data/plugin/graphs/info").json())

    with browser.new_page() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)
        page.get_by_text("Show health pills").click()
        loss = page.locator('g.node[data-name="loss"] > .health-pill')
        expect(loss.locator("title")).to_contain_text("#(NaN): 1")
        expect(loss).to_be_visible()
        first_alert = page.locator("#numeric-alerts-body tr").first
        expect(first_alert).to_contain_text(re.compile(r"(just now|ago)log:0"))

        page.locator("tf-graph-debugger-data-card paper-slider").press("Home")
        expect(loss.locator("text")).to_have_text(f"{values[0]['loss:0']:.1f}")

        page.get_by_role("tab", name="Health pills").click()
        expect(page.frame_locator("iframe").locator("body")).to_contain_text("Open Graphs")
        assert errors == []


def test_the_plugin_waits_for_a_store_and_leaves_no_process_behind(serve, tensorboard, tmp_path):
    url, logdir = tensorboard.url(), tmp_path / "logs"
    assert not tensorboard.is_plugin_active()
    assert requests.post(url + PILLS, {"node_names": '["a"]'}).json() == {}
    assert requests.get(url + ALERTS).json() == []
    assert requests.get(url + PILLS).status_code == 405
    assert (logdir.exists(), views_of(logdir)) == (False, [])

    server = serve()
    assert tensorboard.is_plugin_active()
    for method, path, form, status in [
        ("GET", ALERTS, None, 200),
        ("GET", ALERTS + "?rank=x", None, 400),
        ("POST", ALERTS, None, 405),
        ("GET", PILLS, None, 405),
        ("POST", PILLS, {"node_names": "["}, 400),
        ("POST", PILLS, {"node_names": "[]", "run": "none", "step": 1}, 404),
    ]:
        ours, direct = (requests.request(method, at + path, data=form) for at in (url, server.url))
        assert (ours.status_code, ours.json()) == (status, direct.json())

    for headers, status in [
        ({"Origin": url}, 200),
        ({"Origin": "http://board.example", "Host": "board.example"}, 200),
        ({"Origin": "http://other.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
    ]:
        answer = requests.post(url + PILLS, {"node_names": "[]"}, headers=headers)
        assert answer.status_code == status, headers

    (view,) = views_of(logdir)
    assert requests.get(f"http://127.0.0.1:{port_of(view)}{ALERTS}").status_code == 401
    os.kill(view, signal.SIGKILL)
    wait_until(lambda: requests.get(url + ALERTS).ok and views_of(logdir) not in ([], [view]))

    tensorboard.process.kill()
    wait_until(lambda: not views_of(logdir))
