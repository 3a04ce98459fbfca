"""A replay's conclusion, as JSON and as text."""

from typing import Any

from healthpill._diagnosis import lay_out
from healthpill._replay.experiments import Conclusion
from healthpill._replay.file import Failure

_HEADLINES = {
    "inconclusive": "The replay of step {step} is inconclusive.",
    "not_reproduced": "Step {step} does not fail again, so suspect a race or the machine.",
    "compiler": "Step {step} fails only when it is compiled.",
    "backend": "Step {step} fails only with this backend.",
    "precision": "Step {step} fails only in low precision.",
    "repeatable": "Step {step} fails each time, on these values.",
}
_REMEDIES = {
    "inconclusive": "replay it on the machine that trained, or train again and save all of it",
    "not_reproduced": "test or drain {machine}. If it recurs on others, look for a race, for "
    "uninitialized memory, or for global state that this code reads",
    "compiler": "leave this block uncompiled, with torch.compiler.disable, and report the bug to "
    "PyTorch with --script",
    "backend": "choose the backend that is finite, as with torch.nn.attention.sdpa_kernel, and "
    "report the bug with --script",
    "precision": "compute this in float32, with autocast off and .float() on its inputs",
    "repeatable": "the code cannot take these values: guard the op, or mend the data that led here",
}


def to_json(
    failure: Failure, conclusion: Conclusion, origin: dict[str, Any], script: str | None
) -> dict[str, Any]:
    cause, unit = conclusion.cause, conclusion.unit
    remedy = _REMEDIES[cause].format(machine=_machine(failure.host, failure.card))
    if cause == "repeatable":
        remedy = origin["remedy"] or remedy
    return {
        "cause": cause,
        "headline": _HEADLINES[cause].format(step=origin["step"]),
        "run": failure.run,
        "origin": origin,
        "unit": unit
        and {
            "kind": "block" if unit.is_block else "op",
            "name": unit.name,
            "is_backward": unit.is_backward,
        },
        "evidence": [each._asdict() for each in conclusion.evidence],
        "doubts": conclusion.doubts,
        "remedy": remedy,
        "host": failure.host,
        "card": failure.card or None,
        "script": script,
    }


def to_text(result: dict[str, Any]) -> str:
    origin, unit = result["origin"], result["unit"]
    width = max((len(each["experiment"]) for each in result["evidence"]), default=0)
    source = origin["op_output"] and origin["source"]
    sections = {
        "Cause": [result["cause"]],
        "Replayed": [
            f"the {'backward' if unit['is_backward'] else 'forward'} pass of the {unit['kind']} "
            f"{unit['name']}, from rank {origin['rank']} of run {result['run']}"
        ]
        if unit
        else [],
        "Evidence": [
            f"{each['experiment']:{width}}  {each['outcome']}" for each in result["evidence"]
        ],
        "Because": result["doubts"],
        "Op": [origin["op"] + (f": {origin['why']}" if origin["why"] else "")]
        if origin["op_output"]
        else [],
        "Source": [f"{source['file']}:{source['line']}", f"  {source['text'] or ''}"]
        if source
        else [],
        "Machine": [_machine(result["host"], result["card"])]
        if result["cause"] == "not_reproduced"
        else [],
        "Remedy": [result["remedy"]],
        "Script": [result["script"]] if result["script"] else [],
    }
    return lay_out(result["headline"], list(sections.items()))


def _machine(host: str, card: str | None) -> str:
    return f"{host}, {card}" if card else host
