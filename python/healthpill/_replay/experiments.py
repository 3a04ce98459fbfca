"""Finds what a failure depends on, by changing one thing at a time."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from healthpill._replay.file import Failure, Unit
from healthpill._replay.running import AS_SAVED, Run, Variant, can_use
from healthpill._replay.side_effects import side_effects_of
from healthpill._torch import compat

_REPEATS = 3


class Evidence(NamedTuple):
    experiment: str
    fails: bool | None  # None if it could not be run.
    outcome: str


@dataclass
class Conclusion:
    cause: str
    unit: Unit | None
    evidence: list[Evidence] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # Why it is inconclusive.

    @property
    def has_failed_again(self) -> bool:
        return self.cause not in ("inconclusive", "not_reproduced")


def conclude(failure: Failure, calls: list[Conclusion]) -> Conclusion:
    """From each unit's own. A block shows more than its op, whose operand may have underflowed."""
    failed = [each for each in calls if each.has_failed_again]
    if failed:
        return next((each for each in failed if each.cause != "repeatable"), failed[0])
    if not calls:
        return Conclusion("inconclusive", None, doubts=failure.unsaved)
    return next((each for each in calls if each.cause == "not_reproduced"), calls[0])


def examine(failure: Failure, unit: Unit) -> Conclusion:
    attempt = functools.partial(_attempt, unit, failure.origin)
    graphs = compat.compiled_graphs()
    repeats = [attempt("as saved", AS_SAVED) for _ in range(_REPEATS)]
    is_compiled = compat.compiled_graphs() > graphs
    failures = [each for each in repeats if each.fails]
    if len(failures) < _REPEATS:
        doubts = list(_doubts(failure, unit, is_compiled, repeats[0]))
        outcome = f"fails in {len(failures)} of {_REPEATS} runs" if failures else repeats[0].outcome
        evidence = [repeats[0]._replace(outcome=outcome)]
        return Conclusion("inconclusive" if doubts else "not_reproduced", unit, evidence, doubts)
    evidence = repeats[:1]
    variants = list(_variants(unit, is_compiled))
    if variants and side_effects_of(unit).draws_from_torch:
        evidence.append(attempt("with other random numbers", replace(AS_SAVED, draws_anew=True)))
        if not evidence[-1].fails:  # The compiler and other backends draw others too.
            variants = [each for each in variants if each[0] == "precision"]
    for cause, experiment, variant in variants:
        evidence.append(attempt(experiment, variant))
        if evidence[-1].fails is False:
            return Conclusion(cause, unit, evidence)
    return Conclusion("repeatable", unit, evidence)


def _variants(unit: Unit, is_compiled: bool) -> Iterator[tuple[str, str, Variant]]:
    if is_compiled:
        yield "compiler", "eagerly", Variant()
    with _OpNames() as seen, contextlib.suppress(Exception):
        Run(unit, Variant()).results()
    if any("scaled_dot_product" in each for each in seen.names):
        yield "backend", "with SDPA's math backend", Variant(attention=["MATH"])
    if any(each.startswith(("convolution", "mkldnn", "_cudnn", "cudnn")) for each in seen.names):
        yield "backend", "without cuDNN and oneDNN", Variant(around=_without_vendors_libraries)
    if any(each != "cpu" and can_use(each) for each in unit.devices):
        yield "backend", "on the CPU", Variant(is_on_cpu=True)
    if seen.has_narrow_floats:
        yield "precision", "in float32", Variant(is_float32=True)


def _attempt(unit: Unit, origin: dict[str, Any], experiment: str, variant: Variant) -> Evidence:
    run = Run(unit, variant)
    try:
        results = run.results()
    except Exception as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        return Evidence(experiment, None, f"could not run: {reason}")
    # A block may give a mask.
    counts_masks = unit.is_backward or not unit.is_block or bool(origin["neg_inf"])
    for what, tensor in results:
        if not tensor.is_floating_point() and not tensor.is_complex():
            continue
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor.double()
        infinite = values.isinf() if counts_masks else values.isposinf()
        counts = {"NaN": int(values.isnan().sum()), "Inf": int(infinite.sum())}
        if found := " and ".join(f"{count} {kind}" for kind, count in counts.items() if count):
            return Evidence(experiment, True, f"fails: {found} in {what}")
    return Evidence(experiment, False, "finite")


def _doubts(failure: Failure, unit: Unit, is_compiled: bool, first: Evidence) -> Iterator[str]:
    yield from unit.doubts
    if first.fails is None:
        yield "it could not run alone"
    here = torch.cuda.get_device_name() if failure.card and can_use("cuda") else ""
    if here != failure.card_model or not all(map(can_use, unit.devices)):
        was = failure.card_model or "another kind of device"
        yield f"it failed on {was}, and this ran on {here or 'the CPU'}"
    if failure.torch_version != torch.__version__:
        yield f"it failed on PyTorch {failure.torch_version}, and this is {torch.__version__}"
    if is_compiled:
        yield "it was compiled anew, which may give other kernels than training had"
    effects = side_effects_of(unit)
    if effects.changes_state:
        yield "it changes its own inputs or state, and was saved only after that"
    if effects.draws_from_others or (effects.draws_from_torch and not unit.context.random):
        yield "it draws random numbers, and their state was not saved"


@contextlib.contextmanager
def _without_vendors_libraries() -> Iterator[None]:
    with torch.backends.cudnn.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False):
        yield


class _OpNames(compat.TorchDispatchMode):
    """Tells which experiments could make a difference."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.has_narrow_floats = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(op.__name__)
        result = op(*args, **(kwargs or {}))
        for each in (result, *args):
            if isinstance(each, torch.Tensor) and each.is_floating_point():
                self.has_narrow_floats |= each.itemsize < 4
        return result
