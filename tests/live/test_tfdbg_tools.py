"""What stands in for the old debug server's routes and files, for dumps, and for tf_debug."""

import json
import shutil
import subprocess
from collections import Counter

import numpy as np
import pytest
import requests
import tensorflow.compat.v1 as tf
from conftest import HEALTHPILL
from models import Classifier
from tensorflow.python import debug as tf_debug

PILLS = "/data/plugin/debugger/health_pills"
ALERTS = "/data/plugin/debugger/numerics_alert_report"
STEPS = 6


def healthpill(*arguments):
    return subprocess.run([HEALTHPILL, *arguments], capture_output=True, text=True)


def pills(logdir):
    return [
        json.loads(line)
        for line in healthpill("pills", "--format=jsonl", "--logdir", logdir).stdout.splitlines()
    ]


def diagnose(logdir):
    return json.loads(healthpill("diagnose", "--format=json", "--logdir", logdir).stdout)


def facts(rows):
    """All that a record says of its tensor, whenever and by whichever way it came."""
    fields = (
        "tensor",
        "dtype",
        "shape",
        "nan",
        "neg_inf",
        "negative",
        "zero",
        "positive",
        "min",
        "max",
    )
    return Counter(
        str([row[field] for field in fields]) for row in rows if row["count"] is not None
    )


def diverge(wrap):
    model = Classifier(10.0)
    return model.run(wrap(model), STEPS)


def live(server, op="DebugIdentity"):
    watch = tf_debug.WatchOptions(debug_ops=[op], tolerate_debug_op_creation_failures=True)
    return diverge(
        lambda model: tf_debug.GrpcDebugWrapperSession(
            model.session(), server.address, lambda *_: watch
        )
    )


def summary_of(value):
    return tf.raw_ops.DebugNumericSummary(input=value, tensor_name="x:0").numpy()


@pytest.mark.parametrize("op", ["DebugIdentity", "DebugNumericSummary"])
def test_the_old_routes_have_the_old_fields(serve, op):
    server = serve()
    values = live(server, op)
    names = json.dumps(["hidden", "loss", *(f"unknown{number}" for number in range(2000))])
    form = {"node_names": names, "run": "__debugger_data__"}
    answer = requests.post(server.url + PILLS, form).json()
    assert {node: len(found) for node, found in answer.items()} == {"hidden": STEPS, "loss": STEPS}
    pill = answer["hidden"][1]
    np.testing.assert_allclose(pill.pop("value"), summary_of(values[1]["hidden:0"]), 1e-5, 1e-7)
    row = server.pills("--tensor", "^hidden$")[1]
    assert pill == {
        "wall_time": pytest.approx(row["wall_time"] * 1e6, abs=1),
        "step": row["step"],
        "device_name": "/job:localhost/replica:0/task:0/device:CPU:0",
        "output_slot": 0,
        "node_name": "hidden",
        "dtype": "tf.float32",
        "shape": [16, 16],
    }
    multipart = {key: (None, str(value)) for key, value in (form | {"step": row["step"]}).items()}
    assert [
        each["step"] for each in requests.post(server.url + PILLS, files=multipart).json()["loss"]
    ] == [row["step"]]

    report = requests.get(server.url + ALERTS).json()
    times = [alert["first_timestamp"] for alert in report]
    assert times == sorted(times)
    (loss,) = (alert for alert in report if alert["tensor_name"] == "loss:0")
    losses = np.array([each["loss:0"] for each in values])
    counts = [loss[f"{kind}_event_count"] for kind in ("nan", "neg_inf", "pos_inf")]
    assert counts == [np.isnan(losses).sum(), 0, np.isposinf(losses).sum()]


def test_the_old_routes_have_the_old_status_codes(serve):
    url = serve().url
    assert requests.get(url + PILLS).status_code == 405
    assert requests.post(url + ALERTS).status_code == 405
    for form in ({}, {"node_names": "["}, {"node_names": "{}"}, {"node_names": "[]", "step": "x"}):
        assert requests.post(url + PILLS, form).status_code == 400
    assert requests.post(url + PILLS, {"node_names": '["a"]', "run": "none"}).json() == {}
    assert (
        requests.post(url + PILLS, {"node_names": "[]", "run": "none", "step": 1}).status_code
        == 404
    )
    assert requests.get(url + ALERTS).json() == []


def test_tensorflow_reads_our_events_files_and_so_do_we(serve, tmp_path):
    server = serve(port_flag="--debugger_data_server_grpc_port")
    values = live(server)
    (path,) = (server.logdir / "__debugger_data__").glob("events.debugger.*")
    version, *events = tf.train.summary_iterator(str(path))
    assert version.file_version == "brain.Event:2"
    assert len(events) == facts(server.pills()).total()
    hidden = [e for e in events if e.summary.value[0].node_name == "hidden:0:DebugNumericSummary"]
    assert [e.step for e in hidden] == [row["step"] for row in server.pills("--tensor", "^hidden$")]
    np.testing.assert_allclose(
        tf.make_ndarray(hidden[0].summary.value[0].tensor),
        summary_of(values[0]["hidden:0"]),
        1e-5,
        1e-7,
    )

    for _ in range(2):
        assert healthpill("import", server.logdir, "--logdir", tmp_path / "again").returncode == 0
        assert facts(pills(tmp_path / "again")) == facts(server.pills())

    torn = tmp_path / "torn" / path.name
    torn.parent.mkdir()
    torn.write_bytes(path.read_bytes()[:-3])
    result = healthpill("import", torn.parent, "--logdir", tmp_path / "part")
    assert (result.returncode, path.name in result.stderr) == (1, True)
    assert len(pills(tmp_path / "part")) == len(events) - 1


def by_hook(model, folder):
    with model.graph.as_default():
        return tf.train.MonitoredSession(hooks=[tf_debug.DumpingDebugHook(folder)])


class WithOptions:
    """A session whose every run has these options."""

    def __init__(self, session, options):
        self.run = lambda *arguments: session.run(*arguments, options=options)


def by_url(model, folder):
    options = tf.RunOptions()
    tf_debug.watch_graph(options, model.graph, debug_urls=f"file://{folder}")
    return WithOptions(model.session(), options)


@pytest.mark.parametrize(
    "dump",
    [
        by_hook,
        by_url,
        lambda model, folder: tf_debug.DumpingDebugWrapperSession(model.session(), folder),
    ],
)
def test_an_imported_dump_is_as_good_as_a_live_run(serve, tmp_path, dump):
    server, folder, logdir = serve(), tmp_path / "my dumps", tmp_path / "imported"
    live(server)
    diverge(lambda model: dump(model, str(folder)))
    assert healthpill("import", folder, "--logdir", logdir).returncode == 0
    rows = pills(logdir)
    assert {(row["run"], row["attempt"]) for row in rows} == {("my dumps", 0)}
    named = [
        [row for row in each if row["tensor"] in ("hidden:0", "log:0", "loss:0")]
        for each in (rows, server.pills())
    ]
    assert facts(named[0]) == facts(named[1])
    ours, theirs = diagnose(logdir)["origin"], server.diagnose()["origin"]
    assert {ours["why"], theirs["why"]} <= {"the log of a zero", "a division by zero"}
    assert ours["iteration"] == theirs["iteration"]

    moved = shutil.move(folder, tmp_path / "moved")
    assert (
        healthpill("import", f"{moved}/", "--logdir", logdir, "--run", "my dumps").returncode == 0
    )
    assert pills(logdir) == rows


def test_torn_and_foreign_files_are_named_and_cost_only_themselves(tmp_path):
    folder = tmp_path / "job"
    for rank in range(2):
        diverge(lambda model, rank=rank: by_url(model, folder / f"rank{rank}"))
    healthpill("import", folder, "--logdir", tmp_path / "whole")
    assert {(row["run"], row["rank"]) for row in pills(tmp_path / "whole")} == {
        ("job", 0),
        ("job", 1),
    }

    torn, empty = sorted(folder.glob("rank0/*/hidden_0_*"))[:2]
    torn.write_bytes(torn.read_bytes()[:-100])
    empty.write_bytes(b"")
    (folder / "notes.txt").write_text("hello")
    for _ in range(2):
        result = healthpill("import", folder, "--logdir", tmp_path / "part")
        assert result.returncode == 1
        assert [name in result.stderr for name in (torn.name, empty.name, "notes.txt")] == [
            True
        ] * 3
        assert len(pills(tmp_path / "part")) == len(pills(tmp_path / "whole")) - 2
        assert "times" not in healthpill("runs", "--logdir", tmp_path / "part").stdout

    for nothing in (tmp_path / "missing", tmp_path / "whole"):
        assert healthpill("import", nothing, "--logdir", tmp_path / "none").returncode == 2
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize("as_text", [False, True])
def test_run_options_watch_a_graph_with_no_tf_debug_and_show_a_shape_mismatch(
    serve, tmp_path, as_text
):
    server, graph = serve(), tf.Graph()
    with graph.as_default():
        x = tf.placeholder(tf.float32, [None, None], "x")
        _, second = tf.split(tf.maximum(x, -np.inf), 2, name="halves")
        product = tf.matmul(
            tf.tanh(second, "hidden"), tf.Variable(np.ones([3, 2], "f4")), name="product"
        )
        session = tf.Session()
        session.run(tf.global_variables_initializer())
    path = tf.io.write_graph(graph, str(tmp_path), "graph.pb", as_text=as_text)
    command = [HEALTHPILL, "run-options", path, "--address", f" GRPC://{server.address}/"]
    result = subprocess.run(command, capture_output=True, check=True)
    assert result.stderr == b""
    options = tf.RunOptions.FromString(result.stdout)

    value = session.run(product, {x: np.ones([4, 3])}, options=options)
    assert server.pills("--tensor", "^product$")[0]["max"] == value.max()
    assert server.pills("--tensor", "^halves:1$")[0]["shape"] == [2, 3]
    with pytest.raises(tf.errors.InvalidArgumentError):
        session.run(product, {x: np.ones([4, 5])}, options=options)
    while not (unfinished := server.diagnose()["unfinished"]) or not unfinished[0]["stuck"]:
        pass
    (stuck,) = unfinished[0]["stuck"]
    assert (stuck["node"], [each["shape"] for each in stuck["inputs"]]) == (
        "product",
        [[2, 5], [3, 2]],
    )


def test_run_options_name_what_is_wrong(tmp_path):
    (junk := tmp_path / "junk.pb").write_text("node { name: ")
    for arguments, cause in [
        ([junk], "line 1"),
        ([tmp_path], "directory"),
        ([junk, "--address", "a:b"], "HOST:PORT"),
    ]:
        result = healthpill("run-options", *arguments)
        assert (result.returncode, result.stdout, cause in result.stderr) == (2, "", True)
