"""Watches `model.fit` in Keras 3."""

import functools
import inspect
import operator
import os
import re
import traceback
from collections.abc import Callable
from typing import Any

import keras

from healthpill import _settings
from healthpill._keras.patches import Patches
from healthpill._keras.steps import Steps
from healthpill._keras.taps import harmless
from healthpill._recorder import Recorder

__all__ = ["Callback"]


class Callback(keras.callbacks.Callback):
    """Sends the pills of a model's inputs, activations, loss, gradients, weights and optimizer.

    Args:
        address: The server's, by default $HEALTHPILL_ADDRESS or else localhost:6064.
        run: The run's name, by default $HEALTHPILL_RUN or else one that the job's ranks share.
        rank: By default from torch.distributed, torchrun, SLURM or MPI, or else 0.
        first_step: The first batch's number. The count goes on across epochs and calls of `fit`.
        every: Only each Nth step is watched.
        send_every: Of the healthy steps that are watched, only each Nth is sent.
        include: Only names in which this regular expression is found are watched.
        logdir: A folder to write to in place of a server, by default $HEALTHPILL_LOGDIR.
        on_failure: "report" logs the diagnosis. "raise" also ends `fit` with a TrainingFailure,
            after the batch. A function also gets the diagnosis.
        detail: With "auto", a file keeps most steps of a long run as summaries. "full" keeps all.
    """

    def __init__(
        self,
        address: str | None = None,
        run: str | None = None,
        *,
        rank: int | None = None,
        first_step: int = 0,
        every: int = 1,
        send_every: int = 1,
        include: str | re.Pattern[str] | None = None,
        logdir: str | os.PathLike[str] | None = None,
        on_failure: _settings.OnFailure | None = None,
        detail: str = "auto",
    ) -> None:
        super().__init__()
        self._settings = _settings.resolve(
            address,
            run,
            rank=rank,
            every=every,
            send_every=send_every,
            include=include,
            logdir=logdir,
            on_failure=on_failure,
            detail=detail,
            is_of_model=True,
        )
        self._next_step = operator.index(first_step)
        self._recorder: Recorder | None = None
        self._steps: Steps | None = None
        self._fitted: Any = None  # The model, during `fit`. On JAX, `self.model` is slow.
        self._guards = Patches()
        self._interception = Patches()

    def on_train_begin(self, logs: Any = None) -> None:
        if self._settings.disabled:
            return
        self._restore()
        if self._recorder is None:
            self._recorder = Recorder(self._settings, self._next_step)
            self._recorder.close_with(self)
        self._fitted = self.model
        # Keras tells no callback that `fit` has failed, so we stand round all that it calls.
        if (callbacks := _calling_callback_list()) is not None:
            for name in dir(keras.callbacks.Callback):
                if name.startswith("on_"):
                    self._guards.wrap(callbacks, name, self._guarded)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        batches = (self.params or {}).get("steps")
        left_in_epoch = None if batches is None else batches - batch
        self._intercept("train_function", functools.partial(self._train, left_in_epoch))

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._intercept("test_function", _call)

    def on_train_end(self, logs: Any = None) -> None:
        self._restore()
        if self._recorder is not None:
            self._recorder.flush()

    def _intercept(self, name: str, around: Callable[..., Any]) -> None:
        """For the one call that comes next. So other callbacks save the model as it was."""

        def once(function: Any, *arguments: Any) -> Any:
            self._interception.undo()
            return self._guarded(around, function, *arguments)

        self._interception.undo()
        if self._fitted is not None and getattr(self._fitted, name, None) is not None:
            self._interception.wrap(self._fitted, name, once)

    def _train(self, left_in_epoch: int | None, function: Any, *arguments: Any) -> Any:
        steps = self._steps_for(function)
        if steps is None:
            return function(*arguments)
        steps.next_step = self._next_step
        try:
            logs = steps.execute(left_in_epoch, *arguments)
        finally:
            self._next_step = steps.next_step
        if self._recorder is not None and self._recorder.judge.raises:
            self._recorder.judge.raise_if_failed()
        return logs

    def _steps_for(self, function: Any) -> Steps | None:
        """Compiling a model gives it another function, and maybe another optimizer."""
        if self._recorder and (self._steps is None or self._steps.function is not function):
            self._steps = None
            with harmless(self._recorder):
                self._steps = Steps(self._fitted, function, self._recorder)
        return self._steps

    def _guarded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            if not _is_end_of_data(error):
                self._fail()
            raise

    def _fail(self) -> None:
        self._restore()
        if self._recorder is not None:
            self._recorder.close(failed=True)
        self._recorder = self._steps = None

    def _restore(self) -> None:
        self._interception.undo()
        self._guards.undo()
        self._fitted = None


def _call(function: Any, *arguments: Any) -> Any:
    return function(*arguments)


def _is_end_of_data(error: BaseException) -> bool:
    return isinstance(error, StopIteration) or type(error).__name__ == "OutOfRangeError"


def _calling_callback_list() -> Any:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "on_train_begin":
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.callbacks.CallbackList):
                return caller
    return None
