"""What Python adds to the native recorder, which tests/service/recorder tests by itself."""

import math
import threading
import weakref

import pytest

import healthpill
from healthpill import _native
from healthpill._failure.election import _File, _head_start_of_others
from healthpill._native import Outcome, Reading, Role, Row
from healthpill._recorder import Recorder, open_native
from healthpill._settings import resolve
from healthpill._tensors import read
from healthpill.v1.collector_pb2 import Batch


def sent(*rows):
    """The tensors of a step, as a server would get them. Nothing is connected."""
    recorder, _ = open_native(resolve("localhost"))
    recorder.add(rows)
    recorder.end_step(Outcome.APPLIED)
    assert recorder.await_pills(60)
    return Batch.FromString(recorder.link.await_batch()).steps[0].tensors


def promised(is_done, result):
    return Row("x", Role.ACTIVATION, Reading(_native.lazy_pill(is_done, result), "float64", (), ""))


def test_a_row_has_its_time_and_its_scale_and_a_name_that_is_valid_text():
    scaled, text = sent(
        Row("größe \udc80", Role.LOCAL_GRADIENT, read(16.0), healthpill.pill(8.0)),
        Row("text", Role.OTHER, read("a")),
    )
    assert (scaled.name, scaled.pill.max, text.dtype) == ("größe \\udc80", 2, "string")
    assert 0 < scaled.wall_time_us <= text.wall_time_us


def test_a_lazy_pill_that_fails_becomes_a_record_of_the_failure():
    (tensor,) = sent(promised(lambda: 1 / 0, lambda: 1 / 0))
    assert tensor.failure == "division by zero"


def test_a_bad_lazy_pill_raises_its_alarm_while_the_trainer_does_nothing(tmp_path):
    done, fetched = threading.Event(), threading.Event()
    recorder = Recorder(resolve(logdir=tmp_path))
    recorder.add(promised(done.is_set, lambda: fetched.set() or healthpill.pill(math.inf)))
    assert recorder.count_alarms() == 0
    done.set()
    assert fetched.wait(60)
    assert recorder.flush()
    assert recorder.count_alarms() == 1
    recorder.close()


@pytest.mark.parametrize(
    ("options", "is_light"),
    [({}, True), ({"detail": "full"}, False), ({"every": 5}, False), ({"include": "x"}, False)],
)
def test_a_late_step_is_light_only_by_default(tmp_path, options, is_light):
    recorder = Recorder(resolve(logdir=tmp_path, **options), has_blocks=True)
    for step in range(71):
        recorder.begin_step(step)
        recorder.record("x", Role.ACTIVATION, 1.0)
    assert recorder.is_light == is_light
    recorder.close()


def test_a_client_is_always_full(tmp_path):
    with healthpill.Client(logdir=tmp_path) as client:
        for step in range(71):
            client.log(step, {"x": 1.0})
        assert not client._recorder.is_light


def test_only_a_bad_steps_inputs_are_held_and_at_once(tmp_path):
    class Inputs:
        is_held = False

        def hold(self):
            self.is_held = True

    recorder = Recorder(resolve(logdir=tmp_path))
    recorder.inputs = Inputs()
    healthy = weakref.ref(recorder.inputs)
    recorder.record("x", Role.ACTIVATION, 1.0)
    recorder.begin_step(1)
    assert healthy() is recorder.inputs is None
    recorder.inputs = Inputs()
    # As a native hook does.
    assert recorder.native.add([Row("x", Role.ACTIVATION, read(math.inf))])
    recorder.native.await_alarms()
    assert recorder.inputs.is_held
    recorder.close()


def test_a_rank_whose_data_was_bad_lets_one_that_made_a_bad_value_go_first():
    def head_start(tensor, *operands, **fields):
        origin = {"tensor": tensor, "role": "activation", "inputs": operands, "why": "a reason"}
        origin |= {"model_inputs": [{"tensor": "input"}], "is_from_another_rank": False}
        return _head_start_of_others(origin | fields)

    assert head_start("head", {"tensor": "mask", "nan": 0, "neg_inf": 3}, {"tensor": "x"}) == 0
    assert head_start("input") == head_start("loss", {"tensor": "target", "nan": 1}) == 1
    assert head_start("input", role="gradient") > 1
    assert 0 < head_start("head", why=None) < 1 < head_start("head", is_from_another_rank=True)


def test_ranks_agree_on_a_report_however_many_files_each_has(tmp_path):
    """As after an elastic resize, or an early death."""
    (tmp_path / "job").mkdir()
    for name in ("rank0-a.pills", "rank0-b.pills", "rank1-c.pills", "failure.earlier.json"):
        (tmp_path / "job" / name).touch()
    boards = [
        _File(resolve(run="job", rank=rank, logdir=tmp_path), "failure", "step3") for rank in (0, 1)
    ]
    assert [board.post(b"mine") for board in boards] == [True, False]
