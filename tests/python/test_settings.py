import os
import socket

import pytest

from healthpill._settings import resolve


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    variables = {}
    monkeypatch.setattr(os, "environ", variables)
    return variables


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        (None, "localhost:6064"),
        (" GRPC://Node7:7000/ ", "node7:7000"),
        ("http://node7:7000", "node7:7000"),
        ("node7", "node7:6064"),
        (":7000", "localhost:7000"),
        (7000, "localhost:7000"),
        ("[::1]:7000", "[::1]:7000"),
        (" GRPCS://Node7/ ", "grpcs://node7:6062"),
        ("grpcs://[::1]:7000", "grpcs://[::1]:7000"),
        ("https://node7:7000", "grpcs://node7:7000"),
    ],
)
def test_addresses_as_people_type_them(typed, clean):
    assert resolve(typed).address == clean


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"address": "node7:7000/exp1"}, "run="),
        ({"address": "node7:http"}, "HOST:PORT"),
        ({"address": "::1:7000"}, "IPV6"),
        ({"address": "node7", "logdir": "logs"}, "not both"),
        ({"on_failure": "stop"}, "'report', 'raise', 'skip' or a function"),
        ({"every": 0}, "every is 0"),
        ({"send_every": -1}, "send_every is -1"),
        ({"include": "("}, "not a regular expression"),
    ],
)
def test_a_mistake_is_named_at_once(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        resolve(**arguments)


def test_the_environment_fills_in_what_arguments_leave(environment):
    environment.update(HEALTHPILL_ADDRESS="a:1", HEALTHPILL_RUN=" r ", RANK="3", SLURM_PROCID="0")
    settings = resolve()
    assert (settings.address, settings.run, settings.rank) == ("a:1", "r", 3)
    settings = resolve("b:2", "s", rank=0)
    assert (settings.address, settings.run, settings.rank) == ("b:2", "s", 0)


@pytest.mark.parametrize(
    ("text", "disabled"), [("1", True), ("True", True), ("0", False), ("", False)]
)
def test_disabling(environment, text, disabled):
    environment["HEALTHPILL_DISABLE"] = text
    assert resolve().disabled == disabled


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, ""),
        ({"SLURM_JOB_ID": "77", "TORCHELASTIC_RUN_ID": "per-node", "WORLD_SIZE": "16"}, "slurm-77"),
        ({"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "2", "SLURM_STEP_NUM_TASKS": "4"}, "slurm-77.2"),
        ({"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4"}, ""),  # In salloc's shell.
        ({"SLURM_JOB_ID": "77", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "4000"}, ""),
        (
            {"SLURM_JOB_ID": "77", "TORCHELASTIC_RUN_ID": "none"}
            | {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"},
            f"slurm-77-torchrun-{socket.gethostname()}-{os.getppid()}",
        ),
        ({"TORCHELASTIC_RUN_ID": "abc"}, "torchrun-abc"),
        (
            {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}
            | {"MASTER_ADDR": "node0", "MASTER_PORT": "29500"},
            "job-node0-29500",
        ),
    ],
)
def test_a_job_names_itself(environment, variables, name):
    environment.update(variables)
    assert resolve().fallback_run == name


def test_each_command_of_a_batch_script_has_a_run_that_it_keeps_when_requeued(
    environment, monkeypatch
):
    def name_of(*command):
        monkeypatch.setattr("sys.argv", list(command))
        return resolve().fallback_run

    environment.update(SLURM_JOB_ID="77", ENVIRONMENT="BATCH")
    first = name_of("train.py", "--lr=1")
    assert first.startswith("slurm-77-")
    assert name_of("train.py", "--lr=2") != first == name_of("train.py", "--lr=1")


def test_the_models_of_a_process_share_a_run_except_in_a_notebook(monkeypatch):
    def runs():
        return {resolve(logdir="logs", is_of_model=True).run for _ in range(2)}

    assert len(runs()) == 1
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    assert len(runs()) == 2


def test_a_token_that_cannot_be_sent_is_refused_and_not_shown(monkeypatch):
    monkeypatch.setenv("HEALTHPILL_TOKEN", "sécret")
    with pytest.raises(ValueError, match="printable ASCII") as caught:
        resolve()
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize("text", ["secret", " secret\r\n", "\N{BYTE ORDER MARK}secret\n"])
def test_a_token_is_trimmed_as_the_server_does_and_not_shown(environment, text):
    environment["HEALTHPILL_TOKEN"] = text
    assert resolve().token == "secret"
    assert "secret" not in repr(resolve())


@pytest.mark.parametrize(
    ("typed", "meant"), [(None, "auto"), ("", "auto"), ("Auto", "auto"), (" FULL ", "full")]
)
def test_detail_is_taken_as_people_give_it(typed, meant):
    assert resolve(detail=typed).detail == meant


@pytest.mark.parametrize("typed", ["light", True, False])
def test_another_detail_is_refused_with_the_choices(typed):
    with pytest.raises(ValueError, match=f"detail is {typed!r}, and must be 'auto' or 'full'"):
        resolve(detail=typed)
