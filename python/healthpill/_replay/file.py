"""The file of a failure. It holds plain data and tensors, so that to read it runs no code."""

import dataclasses
import json
import os
import zipfile
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

from healthpill._replay.context import Context

_VERSION = 1


class ReplayError(Exception):
    """Its message is for the user."""


@dataclass
class Unit:
    """One call of an op or a block."""

    name: str  # An op's, or a block's within its model.
    is_block: bool
    is_backward: bool
    call: bytes  # As pickling.py makes it, without its tensors.
    tensors: list[Any]  # On the CPU.
    devices: list[str]  # Each one's, in training.
    context: Context
    doubts: list[str]  # Why it may not fail again, although nothing was wrong with the machine.

    @property
    def size(self) -> int:
        return len(self.call) + sum(each.untyped_storage().nbytes() for each in self.tensors)


@dataclass
class Failure:
    run: str
    origin: dict[str, Any]  # As in a diagnosis.
    units: list[Unit]  # The calls of the op's line, and then the block.
    unsaved: list[str]  # A sentence for each unit that is not here.
    host: str
    card: str  # Empty for the CPU.
    card_model: str
    torch_version: str
    backend_settings: dict[str, Any]
    default_dtype: str
    python_path: list[str]
    libraries: list[str]  # That `torch.ops.load_library` had loaded.

    def save(self, file: BinaryIO) -> None:
        units = [
            {**vars(each), "call": _as_tensor(each.call), "context": tuple(each.context)}
            for each in self.units
        ]
        facts = json.dumps(vars(dataclasses.replace(self, units=[])))
        torch.save({"version": _VERSION, "facts": facts, "units": units}, file)


def load(path: str | os.PathLike[str]) -> Failure:
    try:
        with zipfile.ZipFile(path) as archive:
            if part := archive.testzip():  # PyTorch does not check.
                raise ValueError(f"the checksum of {part} is wrong")
        saved = torch.load(path, weights_only=True)
        if saved["version"] != _VERSION:
            raise ReplayError(f"{path} was saved by a later version of healthpill; upgrade")
        units = [Unit(**each) for each in saved["units"]]
        for unit, each in zip(units, saved["units"], strict=True):
            unit.call, unit.context = each["call"].numpy().tobytes(), Context(*each["context"])
        return Failure(**{**json.loads(saved["facts"]), "units": units})
    except ReplayError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise ReplayError(f"cannot read the saved failure {path}: {error.strerror}") from None
    except Exception as error:
        raise ReplayError(f"the saved failure {path} is damaged: {error}") from None


def _as_tensor(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
