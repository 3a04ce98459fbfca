"""What a light step reads, and that a failure in one gets the origin that it gets in a full one."""

import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_models import LATE, Stack, batch, origin_in_stack, same_weights, train

import diagnosis_score
import healthpill
from healthpill._torch import names


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def described(origin):
    keys = ("step", "tensor", "role", "op", "source", "why", "rows", "blind_spots")
    return {key: origin[key] for key in keys}


def steps_of(files, tensor, role="activation"):
    return [row["step"] for row in files.pills("--tensor", f"^{tensor}$", "--role", role)]


def test_only_sentinels_are_read_but_in_the_first_steps_and_in_each_64th(files):
    model, plain = Stack(), Stack()
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, logdir=files.logdir, first_step=10):
        train(model, optimizer, 130)
    train(plain, sgd(plain), 130)
    assert same_weights(model, plain)
    for role in ("activation", "gradient"):
        assert steps_of(files, "layers.1.up", role) == [*range(10, 74), 128]
        assert steps_of(files, "layers.1", role) == list(range(10, 140))
    for role in ("local_gradient", "gradient", "weight"):
        assert steps_of(files, "layers.1.up.weight", role) == list(range(10, 140))
    assert steps_of(files, "input") == steps_of(files, "loss") == list(range(10, 140))
    report = files.diagnose()
    assert (report["verdict"], report["warnings"], report["blind_spots"]) == ("healthy", [], [])


def test_with_full_detail_every_step_has_every_tensor(files):
    model = Stack()
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, logdir=files.logdir, detail=" Full"):
        train(model, optimizer, 70)
    assert steps_of(files, "layers.1.up") == list(range(70))


def test_a_leap_has_its_block_read_and_an_alarm_makes_the_next_steps_full(files):
    model = Stack()
    model.head = nn.LayerNorm(8)  # So that the loss does not spike.
    optimizer = torch.optim.SGD(model.parameters(), 0)
    scales = {70: 30, 80: 1e5}
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        train(model, optimizer, 110, lambda step: batch(step) * scales.get(step, 1))
    assert steps_of(files, "layers.0.up")[65:] == [70, *range(80, 97)]


@pytest.mark.parametrize("program", [*diagnosis_score.programs()], ids=lambda each: each.__name__)
def test_each_failing_program_has_the_same_origin_in_a_light_step(files, program):
    light, full = (
        described(diagnosis_score.origin_of(program, files.logdir, LATE, detail))
        for detail in ("auto", "full")
    )
    assert light == full
    line = light["source"]["file"], light["source"]["line"]
    assert (light["step"], line) == (LATE, diagnosis_score.faulty_line(program))


WRAPS = {
    "plain": lambda layer, x: layer(x),
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
}


@pytest.mark.parametrize("seed", range(18))
def test_a_planted_fault_has_the_same_origin_in_a_light_step(files, seed):
    choose = random.Random(seed).choice
    fault = list(Stack.FAULTS)[seed % len(Stack.FAULTS)]
    plan = {
        "layer": choose(range(3)),
        "wrap": list(WRAPS.values())[seed // len(Stack.FAULTS) % len(WRAPS)],
        "microbatches": choose([1, 3]),
    }
    light, full = (
        described(origin_in_stack(files, fault, detail=detail, **plan))
        for detail in ("auto", "full")
    )
    assert light == full
    assert (light["step"], light["op"]) == (LATE, Stack.FAULTS[fault])


def test_without_ops_the_module_is_the_same_or_is_among_the_candidates(files):
    light, full = (
        described(origin_in_stack(files, "sqrt", layer=1, detail=detail, ops=False))
        for detail in ("auto", "full")
    )
    assert light == full
    assert light["op"] is None  # Several ops lie between the two modules' outputs.
    bounds = origin_in_stack(files, "sqrt", layer=1, ops=False)["between"]
    assert bounds[-1]["tensor"] == "layers.1.fault"
    overwritten = origin_in_stack(files, "log", layer=1, ops=False)
    assert [each["op"] for each in overwritten["candidates"]] == ["layers.1.fault", "layers.1.relu"]


def test_evidence_that_is_too_large_to_read_before_it_is_overwritten_gives_candidates(files):
    model = nn.Linear(8, 8)
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        for step in range(LATE + 1):
            x = model(batch(step)).mean().expand(1 << 25 if step == LATE else 2)
            y = x / (0.0 if step == LATE else 1.0)
            y += 1
            y.mean().backward()
            optimizer.step()
    origin = files.diagnose()["origin"]
    assert (origin["step"], origin["why"]) == (LATE, None)
    assert [each["op"] for each in origin["candidates"]] == ["div", "add"]


def test_an_evaluation_reads_a_blocks_ops_only_when_it_fails(files):
    model = Stack()
    with healthpill.watch(model, sgd(model), logdir=files.logdir), torch.no_grad():
        model(batch(0))
        model.layers[1].fault.kind = "log"
        model(batch(1))
    origin = files.diagnose()["origin"]
    assert (origin["tensor"], origin["op"], origin["rows"]) == ("eval:Stack", "log", [1])


def test_an_error_in_a_block_leaves_nothing_held(files):
    model, kept = Stack(), []

    def run_out_of_memory(module, args, output):
        kept.append(torch.multiprocessing.reductions.StorageWeakRef(output.untyped_storage()))
        raise torch.OutOfMemoryError

    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, logdir=files.logdir):
        train(model, optimizer, LATE)
        model.layers[1].up.register_forward_hook(run_out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            model(batch(0))
        assert kept[0].expired()


def test_slices_of_a_data_set_do_not_keep_it_alive(files):
    model = nn.Linear(8, 1)
    with healthpill.watch(model, sgd(model), logdir=files.logdir), torch.no_grad():
        shard = torch.ones(1 << 16, 8)
        storage = torch.multiprocessing.reductions.StorageWeakRef(shard.untyped_storage())
        model(shard[:8])
        del shard
        assert storage.expired()


def test_blocks_are_the_outermost_repeated_modules():
    def unit():
        return nn.TransformerEncoderLayer(4, 1, 4)

    stages = nn.Sequential(*(nn.Sequential(unit(), unit()) for _ in range(2)), nn.Linear(4, 4))
    assert names.blocks_among(list(names.parts(stages))) == {"0.0", "0.1", "1.0", "1.1"}
    assert names.blocks_among(list(names.parts(Stack()))) == {f"layers.{i}" for i in range(3)}
    assert names.blocks_among(list(names.parts(unit()))) == set()


def test_a_collection_of_plain_layers_has_no_blind_spot(files):
    layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 1)])
    optimizer = sgd(layers)
    with healthpill.watch(layers, optimizer, logdir=files.logdir):
        layers[1](layers[0](batch(0))).sum().backward()
        optimizer.step()
    assert files.diagnose()["blind_spots"] == []


def test_a_step_that_every_leaves_out_has_no_mode(files, monkeypatch):
    monkeypatch.setattr("healthpill._torch.compiled.has_met_mode", False)
    model, modes = Stack(), []
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, logdir=files.logdir, every=3):
        for _ in range(5):
            modes.append(torch._C._len_torch_function_stack())
            train(model, optimizer, 1)
    assert modes == [1, 0, 0, 1, 0]
