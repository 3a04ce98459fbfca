"""What trainers send stays text, and is all that is served."""

import csv
import io
import json
import math
import struct
import subprocess
import unicodedata

import requests
from conftest import HEALTHPILL, send, wait_until


def failing_batch(name, file, source=None):
    """A run in which `name` turns to NaN, with that text wherever a trainer may put its own."""
    tensor = {"dtype": "float32", "shape": [1], "device": name}
    steps = [
        {
            "number": step,
            "tensors": [
                tensor | {"name": name + "in", "role": "ROLE_ACTIVATION", "pill": {"zero": 1}},
                tensor | {"name": name, "role": "ROLE_ACTIVATION", "data": struct.pack("f", value)},
                tensor
                | {"name": name + "w", "role": "ROLE_WEIGHT", "data": struct.pack("f", value)},
                {"name": name + "lost", "failure": name},
                {"name": name + "odd", "dtype": name},
            ],
        }
        for step, value in enumerate([1, 1, math.nan, math.nan])
    ]
    node = {"op": name, "through": [name], "file": file, "line": 1}
    return {
        "trainer": {"run": name, "include": name},
        "steps": steps,
        "nodes": [
            node | {"name": name, "inputs": [name + "in"]},
            node | {"name": name + "w", "inputs": [name]},
        ],
        "source_files": [{"path": file, "text": source}] if source else [],
    }


def test_source_comes_from_trainers_and_never_from_the_disk(serve, tmp_path):
    server, file = serve(), tmp_path / "private.py"
    file.write_text("on_disk = 1\n")
    for name, sent in [("unsent", None), ("sent", "over_the_wire = 1")]:
        send(server, failing_batch(name, str(file), sent))
        query = {"run": name, "name": name}
        for text in [
            requests.get(server.url + "/page/tensor", query).text,
            requests.get(server.url + "/page/diagnosis", query).text,
            server.command("show", name, "--run", name).stdout,
            server.command("diagnose", "--run", name).stdout,
        ]:
            assert "private.py" in text
            assert ("over_the_wire" in text, "on_disk" in text) == (bool(sent), False)
    for path in (file, f"/..%2f..%2f..%2f..%2f..{file}", "/healthpill.db"):
        assert requests.get(f"{server.url}{path}").status_code == 404


HOSTILE = "mark\x1b]0;title\x07\x9b2J\x85\x7f\r\x08\u202e\u2066\u200f\u2028"


def controls_in(text):
    kinds = ("Cc", "Cf", "Zl")
    return {letter for letter in text if unicodedata.category(letter) in kinds} - {"\n"}


def test_no_name_can_steer_a_terminal(serve):
    server = serve("--keep", ".")
    send(server, failing_batch(HOSTILE, HOSTILE, HOSTILE))
    wait_until(lambda: "went wrong" in server.log())
    outputs = {"log": server.log()}
    for command in [
        ["runs"],
        *(["pills", "--format", form] for form in ("table", "csv", "jsonl")),
        *(["diagnose", "--format", form] for form in ("text", "json")),
        ["diagnose", "--run", "none"],
        ["show", HOSTILE],
        ["show", "mark"],
        ["runs", HOSTILE],
        *(
            ["debug", *words, "--format", form]
            for words in (["break", HOSTILE], ["value"], ["value", HOSTILE], ["value", HOSTILE * 2])
            for form in ("text", "json")
        ),
        ["delete", HOSTILE],
    ]:
        place = ["--server", server.url] if command[0] == "debug" else ["--logdir", server.logdir]
        result = subprocess.run([HEALTHPILL, *command, *place], capture_output=True)
        outputs[ascii(command)] = (result.stdout + result.stderr).decode()
        if "jsonl" in command:
            assert json.loads(result.stdout.split(b"\n")[0])["run"] == HOSTILE
    assert [name for name, text in outputs.items() if "mark" not in text] == []
    assert [name for name, text in outputs.items() if controls_in(text)] == []


def test_no_cell_of_a_csv_is_a_formula(serve):
    names = [space + sign + "1+1" for space in ["", "  ", "\t", "\n", "\xa0"] for sign in "=+-@"]
    server = serve()
    tensors = [{"name": name, "device": name, "dtype": "string"} for name in names]
    send(server, {"trainer": {"run": "=1+1"}, "steps": [{"tensors": tensors}]})
    rows = list(csv.DictReader(io.StringIO(server.command("pills", "--format", "csv").stdout)))
    cells = [row[key] for row in rows for key in ("run", "device", "tensor")]
    assert [cell.endswith("1+1") for cell in cells] == [True] * 3 * len(names)
    assert [cell for cell in cells if cell.lstrip()[0] in "=+-@"] == []
