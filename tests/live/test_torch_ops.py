"""The op, line and reason of a failure, and that noting ops changes nothing."""

import gc
import inspect
import math
import threading
import weakref

import pytest
import torch
from torch import nn
from torch_models import Net, batch, huge_at, mlp, same_weights, train

import diagnosis_score
import healthpill


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def origin_of(server, loss_of, **options):
    """`loss_of` takes the model's output, and whether this is the step that is to fail."""
    model = mlp()
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, server.address, **options):
        for step in range(3):
            loss_of(model(batch(step)), step == 2).backward()
            optimizer.step()
    return server.diagnose()["origin"]


def test_every_failing_program_gets_its_line_and_a_reason_that_fits(files):
    for program in diagnosis_score.programs():
        origin = diagnosis_score.origin_of(program, files.logdir, bad_step=3)
        line = origin["source"]["file"], origin["source"]["line"]
        assert (origin["step"], line) == (3, diagnosis_score.faulty_line(program)), program
        fault = inspect.getsource(program).partition("# Fault:")[2].splitlines()[0]
        for word in ("overflow", "negative number", "masked", "derivative"):
            assert word not in fault or word in (origin["why"] or word), (fault, origin["why"])
        assert origin["why"], program


def test_a_value_that_was_absorbed_is_not_blamed(serve):
    def loss_of(out, is_bad):
        harmless = torch.where(out > 0, out.detach().sqrt(), 0)
        return (harmless + out / (0.0 if is_bad else 1.0)).sum()

    origin = origin_of(serve(), loss_of)
    assert (origin["op"], origin["why"]) == ("div", "a division by zero")


def test_no_op_is_named_for_what_unseen_code_computed(serve):
    def loss_of(out, is_bad):
        with torch._C.DisableTorchFunction():
            hidden = out * (math.nan if is_bad else 1)
        return hidden.exp().log().sum()

    origin = origin_of(serve(), loss_of)
    assert (origin["tensor"], origin["op_output"], origin["why"]) == ("loss", None, None)


def test_a_bad_target_is_named_with_its_row_and_the_models_input(serve):
    def loss_of(out, is_bad):
        target = torch.zeros(out.shape).numpy()
        target[1, 2, 0] = math.nan if is_bad else 0
        return nn.functional.mse_loss(out, torch.from_numpy(target))

    origin = origin_of(serve(), loss_of)
    assert (origin["why"], origin["rows"]) == ("bad input data: a non-finite target", [1])
    assert [each["tensor"] for each in origin["model_inputs"]] == ["input"]


def test_memory_stays_under_its_cap_where_views_keep_their_bases_alive(serve):
    model, storages = mlp(), []
    with healthpill.watch(model, sgd(model), serve().address):
        for _ in range(40):
            shard = torch.empty(1 << 23)
            storages.append(weakref.ref(shard.untyped_storage()))
            shard[:8].exp()
        assert 1 < sum(each() is not None for each in storages) <= 10


def test_noted_tensors_keep_no_graph_alive(serve):
    model = mlp()
    with healthpill.watch(model, sgd(model), serve().address):
        saved = torch.ones(2, 3, 2)
        alive = weakref.ref(saved)
        result = (model(batch(0)) * saved).sum()
        healthpill.pill(result)
        result = nn.Identity()(result).exp()
        model(batch(0)).sum().backward()
        del saved, result
        gc.collect()
        assert alive() is None


def test_without_ops_there_is_no_mode_and_the_module_is_named(serve):
    server, model = serve(), Net()
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, server.address, ops=False):
        assert torch._C._len_torch_function_stack() == 0
        train(model, optimizer, 3, huge_at(2))
    origin = server.diagnose()["origin"]
    assert (origin["tensor"], origin["op"], origin["why"]) == ("log", "Log", "the log of a zero")


def test_a_healthy_step_stores_only_its_loss_more_and_trains_to_the_same_bits(serve):
    server, models = serve(), {}
    for ops in (True, False):
        model = models[ops] = Net()
        optimizer = sgd(model)
        with healthpill.watch(model, optimizer, server.address, str(ops), ops=ops):
            train(model, optimizer, 3)
    assert same_weights(*models.values())
    with_ops, without = (server.pills("--run", str(ops)) for ops in models)
    assert [row["tensor"] for row in with_ops if row["tensor"] != "loss"] == [
        row["tensor"] for row in without
    ]


def test_the_users_own_modes_come_and_go_as_before(serve):
    server, model = serve(), mlp()
    optimizer = sgd(model)
    with torch.device("meta"):
        watcher = healthpill.watch(model, optimizer, server.address, every=2)
    assert torch.ones(1).device.type == "cpu"
    torch.set_default_device("cpu")
    try:
        with torch.overrides.BaseTorchFunctionMode():
            train(model, optimizer, 3)
    finally:
        torch.set_default_device(None)
    watcher.close()
    assert torch._C._len_torch_function_stack() == 0
    assert len(server.pills("--tensor", "^loss$")) == 2


@pytest.mark.parametrize("when", ["before", "after", "as a number", "by another name"])
def test_a_loss_that_the_user_logs_too_has_one_record(serve, when):
    server, model, scaler = serve(), mlp(), torch.amp.GradScaler("cpu")
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, server.address) as watcher:
        loss = model(batch(0)).square().mean()
        if when in ("before", "by another name"):
            watcher.log("loss" if when == "before" else "train/loss", loss)
        scaler.scale(loss).backward()
        if when in ("after", "as a number"):
            watcher.log("loss", loss if when == "after" else loss.item())
        scaler.step(optimizer)
        scaler.update()
    assert [row["max"] for row in server.pills("--tensor", "loss")] == [loss.item()]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_with_no_optimizer_each_call_is_a_step(serve, context):
    server, model = serve(), Net().eval()
    with healthpill.watch(model, address=server.address), context():
        for step in range(5):
            model(huge_at(3)(step))
    report = server.diagnose()
    origin = report["origin"]
    assert (report["steps"], origin["step"], origin["tensor"]) == (5, 3, "log")
    assert origin["why"] == "the log of a zero"


def test_an_evaluation_names_the_op_inside_the_model(serve):
    server, model = serve(), Net()
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, server.address):
        train(model, optimizer, 2)
        with torch.no_grad():
            nn.Sequential(model)(batch(0))
            model.log.register_forward_hook(lambda module, inputs, output: output * 0, prepend=True)
            model(batch(0) * 1000)
    origin = server.diagnose()["origin"]
    assert (origin["tensor"], origin["source"]["text"]) == ("eval:Net", "return torch.log(x)")


def test_a_model_on_another_thread_has_a_blind_spot(serve):
    server, model = serve(), mlp()
    optimizer = sgd(model)
    with healthpill.watch(model, optimizer, server.address):
        thread = threading.Thread(target=train, args=(model, optimizer, 2))
        thread.start()
        thread.join()
    assert ["another thread" in spot for spot in server.diagnose()["blind_spots"]] == [True]
