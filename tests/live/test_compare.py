"""`healthpill compare`, on real training."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import run
from torch import nn

import healthpill


def train(logdir, name, steps=6, change=lambda *_: None, autocast=False, activation=nn.GELU):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), activation(), nn.LayerNorm(64), nn.Linear(64, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with healthpill.watch(model, optimizer, logdir=logdir, run=name):
        for step in range(steps):
            change(model, step)
            x = torch.randn(64, 8)
            with torch.autocast("cpu", enabled=autocast):
                output = model(x)
            nn.functional.cross_entropy(output.float(), x[:, :4].argmax(1)).backward()
            optimizer.step()
            optimizer.zero_grad()


def compare(files, *arguments):
    result = files.command("compare", *arguments, "--format", "json")
    comparison = json.loads(result.stdout)
    assert result.returncode == {"same": 0, "different": 1}[comparison["verdict"]]
    return comparison


def log(files, name, tensors_of, steps=range(3), rank=0):
    with healthpill.Client(logdir=files.logdir, run=name, rank=rank) as client:
        for step in steps:
            client.log(step, tensors_of(step))


def test_a_rerun_is_the_same_and_its_further_steps_are_counted(files):
    train(files.logdir, "a")
    train(files.logdir, "b", steps=8)
    comparison = compare(files, "a", "b")
    assert (comparison["verdict"], comparison["first"]) == ("same", None)
    assert comparison["compared"] == {"steps": 6, "pills": len(files.pills("--run", "a"))}
    assert [each["steps"] for each in comparison["unmatched"]] == [0, 2]


def test_another_op_is_named_with_its_line_and_the_rest_is_not_read(files):
    train(files.logdir, "a", steps=30)
    train(files.logdir, "b", steps=30, activation=lambda: nn.GELU("tanh"))
    comparison = compare(files, "a", "b")
    assert comparison["first"] == {"rank": 0, "step": 0, "tensor": "1", "role": "activation"}
    assert comparison["source"]["file"] == __file__
    assert [each["run"] for each in comparison["pills"]] == ["a", "b"]
    assert comparison["growth"]
    assert comparison["compared"]["steps"] < 30
    assert "module 1 differs by" in files.command("compare", "a", "b").stdout


def test_a_tolerance_passes_over_precision_and_still_finds_a_fault(files):
    def fault(model, step):
        if step == 4:
            model[2].weight.data *= 2

    train(files.logdir, "float32")
    train(files.logdir, "bfloat16", autocast=True)
    train(files.logdir, "faulty", autocast=True, change=fault)
    assert compare(files, "float32", "bfloat16")["first"]["tensor"] == "0"
    assert compare(files, "float32", "bfloat16", "--tolerance", "0.05")["verdict"] == "same"
    first = compare(files, "float32", "faulty", "--tolerance", "0.05")["first"]
    assert (first["step"], first["tensor"]) == (4, "2")


def test_the_rank_that_differs_first_in_a_step_is_named(files):
    for name, error in (("a", 0.0), ("b", 1e-12)):
        for rank in range(3):
            own = {"y": np.array([1, 2 + error * (rank == 2)]), "mean": np.array([1 + error])}
            log(files, name, lambda _, own=own: own, rank=rank)
    assert compare(files, "a", "b")["first"]["rank"] == 2


@pytest.mark.parametrize(
    "other", [[1, np.nan], [1, np.inf], [1, 2, 2], [[1, 2]]], ids=["NaN", "Inf", "size", "shape"]
)
def test_no_tolerance_hides_another_shape_or_a_non_finite_value(files, other):
    log(files, "a", lambda _: {"y": np.array([1.0, 2.0])})
    log(files, "b", lambda _: {"extra": 1.0, "y": np.array(other, float)})
    comparison = compare(files, "a", "b", "--tolerance", "0.9")
    assert (comparison["first"]["tensor"], comparison["difference"]) == ("y", "Infinity")
    assert comparison["unmatched"][1]["tensors"] == 1


def test_runs_with_nothing_in_common_are_an_error(files):
    log(files, "a", lambda _: {"y": 1.0})
    log(files, "later", lambda _: {"y": 1.0}, steps=[7])
    log(files, "renamed", lambda _: {"z": 1.0})
    for other, cause in (("later", "no step"), ("renamed", "no tensor"), ("absent", "no run")):
        result = files.command("compare", "a", other)
        assert (result.returncode, result.stdout) == (2, "")
        assert cause in result.stderr


def test_two_logdirs_stand_for_their_latest_runs(files, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        train(folder, "exp", steps=2)
    result = run("compare", *folders)
    assert result.returncode == 0
    assert f"Runs {folders[0]} and {folders[1]} are the same" in result.stdout


def test_one_process_compares_with_fsdp_and_a_spoiled_shard_names_its_rank(files):
    program = Path(__file__).parent / "unaware/same_batches.py"
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", program]
    for name, words in (("one", [program]), ("fsdp", torchrun), ("spoiled", [*torchrun, "spoil"])):
        result = run("watch", "--logdir", files.logdir, "--run", name, "--", sys.executable, *words)
        assert result.returncode == 0, result.stderr
    assert compare(files, "one", "fsdp", "--tolerance", "1e-4")["verdict"] == "same"
    first = {"step": 3, "tensor": "0.weight", "role": "gradient"}
    assert compare(files, "one", "spoiled", "--tolerance", "1e-4")["first"] == first | {"rank": 0}
    assert compare(files, "fsdp", "spoiled")["first"] == first | {"rank": 1}
