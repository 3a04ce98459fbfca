"""The extension's GPU branch on the CUDA emulator. test_gpu.py runs this in its own process."""

import gc
import importlib.util
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from reference import assert_pill_of

(LIBRARY,) = (Path(__file__).parents[2] / "build/tests/python").glob("emulated_native*.so")


def load(name):
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, LIBRARY))


def loaded(name):
    module = load(name)
    module.__spec__.loader.exec_module(module)
    return module


native = sys.modules["healthpill._native"] = loaded("healthpill._native")
emulator = loaded("emulator")

import healthpill  # noqa: E402
from healthpill._outbox import Outbox  # noqa: E402
from healthpill._records import Outcome, Part, Reading, Record, Role  # noqa: E402

VALUES = np.random.default_rng(0).normal(size=(60, 70)).astype(np.float32)
VALUES[3, 4] = np.nan


class OnGpu:
    """A view of VALUES, as an array library with GPUs would export it."""

    dtype = VALUES.dtype

    def __init__(self, view, device=1, base=VALUES):
        self.view, self.shape, self.device = view, view.shape, device
        self.address = emulator.upload(base.tobytes(), device) + view.ctypes.data - base.ctypes.data

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream=None):
        strides = [stride // 4 for stride in self.view.strides]
        return emulator.float32_view(self.address, self.device, self.shape, strides)

    def copy(self):
        compact = self.view.copy()
        return OnGpu(compact, self.device, compact)


def record(pill):
    return Record("x", Role.ACTIVATION, Reading(pill, "float32", (), "cuda:1"), 0, None)


@pytest.mark.parametrize(
    "view",
    [VALUES, VALUES.T, VALUES[::-2, 3:9], VALUES[:, ::2], np.broadcast_to(VALUES[3], (5, 70))],
)
def test_any_layout_is_reduced_by_one_launch_on_its_own_gpu(view):
    launches = emulator.launches()
    assert_pill_of(view, healthpill.pill(OnGpu(view)))
    assert 1 <= emulator.launches() - launches <= 2  # Tiles, and then their sum.
    assert emulator.devices_with_a_context() == 0b010


def test_nothing_waits_for_a_busy_gpu_until_a_field_is_read():
    array, stream = OnGpu(VALUES), emulator.new_stream(1)
    healthpill.pill(array)
    allocations = emulator.allocations()
    outbox = Outbox(1, 1)
    emulator.hold(1, True)
    pill = native.reduce(array.__dlpack__(), "", stream)
    outbox.put(Part(0, 0, [record(pill)], Outcome.APPLIED))
    assert not native.is_ready(pill)
    assert not outbox.take(100)

    threading.Timer(0.05, emulator.hold, (1, False)).start()  # Which needs the GIL.
    assert_pill_of(VALUES, pill)
    outbox.sort()
    assert len(outbox.take(100)) == 1
    assert emulator.allocations() == allocations


def test_an_array_lives_until_the_gpu_has_read_it():
    array = OnGpu(VALUES)
    alive = weakref.ref(array)
    other = OnGpu(VALUES)
    emulator.hold(1, True)
    pill = healthpill.pill(array)
    del array
    gc.collect()
    assert alive()
    emulator.hold(1, False)
    assert pill.nan == 1
    assert healthpill.pill(other).nan == 1
    assert not alive()


def test_pills_of_two_gpus_merge():
    halves = [healthpill.pill(OnGpu(VALUES[:9], 1)), healthpill.pill(OnGpu(VALUES[9:], 2))]
    assert_pill_of(VALUES, native.merge(*halves))


def test_a_gpu_fault_becomes_a_record_of_the_failure():
    pill = healthpill.pill(OnGpu(VALUES, 2))
    emulator.break_call(3)  # The first on that device.
    outbox = Outbox(1, 1)
    outbox.put(Part(0, 0, [record(pill)], Outcome.APPLIED))
    assert isinstance(outbox.take(100)[0].records[0].reading, str)
    with pytest.raises(RuntimeError):
        _ = pill.nan
