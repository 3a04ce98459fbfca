"""Writes a Python file that shows a failure with PyTorch alone."""

import base64
import io
import re
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from healthpill._failure import disk
from healthpill._replay import context, definitions
from healthpill._replay.file import Failure, ReplayError, Unit
from healthpill._replay.running import AS_SAVED, Run, Variant
from healthpill._torch import compat

_MOST_EMBEDDED_BYTES = 1 << 20  # More go into a file beside the script.
_FAILED = "NOT FINITE"

_ENDING = f"""
for name, tensor in results:
    if tensor is not None and not tensor.isfinite().all():
        counts = f"{{tensor.isnan().sum()}} NaN and {{tensor.isinf().sum()}} Inf"
        print(f"{_FAILED}: {{name}} has {{counts}} among {{tensor.numel()}} values")
"""


def write(path: Path, units: list[Unit], failure: Failure, cause: str) -> None:
    """Of the first unit whose script does fail when it is run."""
    problem = "the failure does not repeat"
    data_path = path.with_name(f"{path.stem}.data.pt")
    for unit in units:
        for describe in (_as_graph,) if unit.is_block else (_as_call, _as_graph):
            try:
                text, data = _compose(unit, describe, failure, cause, data_path.name)
                _check(text, data, data_path.name)
            except Exception as error:
                problem = str(error)
                continue
            try:
                _write_privately(path, text.encode())
                if data:
                    _write_privately(data_path, data)
            except OSError as error:
                raise ReplayError(f"cannot write {error.filename}: {error.strerror}") from None
            return
    raise ReplayError(f"no script was written, since {problem}")


class _Script:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.preamble: list[str] = []
        self.tensors: dict[str, Any] = {}  # By their names in the script.

    def expression(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            known = (name for name, each in self.tensors.items() if each is value)
            self.tensors[name := next(known, f"x{len(self.tensors)}")] = value
            return name
        if isinstance(value, tuple | list):
            items = ", ".join(map(self.expression, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, type(None) | bool | int | float | str | dict | torch.dtype):
            return definitions.literal(value)
        return self._function(value)

    def call(self, function: str, args: Any, kwargs: dict[str, Any]) -> str:
        keywords = (f"{key}={self.expression(each)}" for key, each in kwargs.items())
        return f"{function}({', '.join([*map(self.expression, args), *keywords])})"

    def _function(self, function: Any) -> str:
        if isinstance(function, compat.OPS):
            name = compat.name_of_op(function)
            if definition := compat.definition_of_op(name):
                self.preamble.append(definitions.source_of(definition.function)[0])
            return f"torch.ops.{name}"
        if isinstance(owner := getattr(function, "__self__", None), type):
            return f"{self._function(owner)}.{function.__name__}"
        if known := torch.overrides.resolve_name(function):
            return str(known)
        source, name = definitions.source_of(function)
        self.preamble.append(source)
        return name


def _as_call(script: _Script, cause: str) -> str:
    function, args, kwargs, _ = script.run.call
    return script.call(script.expression(function), args, kwargs)


def _as_graph(script: _Script, cause: str) -> str:
    """PyTorch's own ops stand in for the user's classes, and its casts for autocast."""
    run = script.run
    given = run.call.gradients or []
    leaves = [each for each in run.tensors.values() if not any(each is one for one in given)]
    with compat.without_compiling(), compat.tracing_compiled_code():
        graph = make_fx(lambda *_: run.forward())(*leaves)
    for each in graph.graph.nodes:
        if isinstance(each.target, compat.OPS):
            script.expression(each.target)
    code = re.sub(r";  .* = None$", "", graph.code.strip(), flags=re.MULTILINE)
    code = code.replace("(self, ", "(", 1).replace("torch.ops.aten.", "aten.")
    code = re.sub(r"self\.(\w+)", lambda found: script.expression(getattr(graph, found[1])), code)
    imports = "from math import inf, nan\nfrom torch import device\n\naten = torch.ops.aten"
    script.preamble += [imports, code]
    function = "forward"
    if cause == "compiler":
        function = script.call("torch.compile", [], _compile_settings(run)) + "(forward)"
    return script.call(function, leaves, {})


def _compile_settings(run: Run) -> dict[str, Any]:
    for module in run.call.function.modules():
        if isinstance(module, compat.OptimizedModule):
            return compat.compile_settings_of(module)
        if compiled := vars(module).get(compat.COMPILED_CALL):
            return compat.compile_settings_of(compiled)
    return {}


def _compose(
    unit: Unit,
    describe: Callable[[_Script, str], str],
    failure: Failure,
    cause: str,
    data_name: str,
) -> tuple[str, bytes]:
    """The script, and the file that it needs, if any."""
    script = _Script(Run(unit, AS_SAVED))
    call = describe(script, cause)
    settings = failure.backend_settings.items()
    body = [f"torch.backends.{path} = {value!r}" for path, value in settings]
    body += list(_body(script, call, has_autocast=describe is _as_call))
    tensors = script.tensors
    buffer = io.BytesIO()
    torch.save([each.detach().cpu() for each in tensors.values()], buffer)
    data, packed = buffer.getvalue(), base64.b64encode(zlib.compress(buffer.getvalue())).decode()
    if len(packed) <= _MOST_EMBEDDED_BYTES:
        imports, data = "import base64\nimport io\nimport zlib", b""
        source = f'DATA = "{packed}"\nfile = io.BytesIO(zlib.decompress(base64.b64decode(DATA)))'
    else:
        imports = "import pathlib"
        source = f"file = pathlib.Path(__file__).with_name({data_name!r})"
    header = (
        f"# The {'backward' if unit.is_backward else 'forward'} pass below gives values that are "
        f"not finite. A replay found the cause: {cause}.\n"
        f"# Seen with PyTorch {failure.torch_version} on {failure.card_model or 'the CPU'}.\n"
        f"{imports}\n\nimport torch"
    )
    loading = [source, "saved = torch.load(file, weights_only=True)"]
    for index, (name, each) in enumerate(tensors.items()):
        moved = "" if each.is_cpu else f'.to("{each.device.type}")'
        gradient = ".requires_grad_()" if each.requires_grad else ""
        loading.append(f"{name} = saved[{index}]{moved}{gradient}  # {each.dtype}, {[*each.shape]}")
    parts = [header, *dict.fromkeys(script.preamble), "\n".join([*loading, "", *body])]
    return "\n\n\n".join(parts) + _ENDING, data


def _body(script: _Script, call: str, has_autocast: bool) -> Iterator[str]:
    run = script.run
    settings, inputs = run.context, dict(script.tensors)
    probe = Run(run.unit, Variant())
    with probe.settings():
        outputs = probe.forward()
    after = context.now(with_random=True).random
    for device, state in settings.random.items():
        if device in after and not torch.equal(state, after[device]):
            setter = "torch.set_rng_state" if device == "cpu" else "torch.cuda.set_rng_state"
            yield script.call(setter, [state], {})
    managers = [f'torch.autocast("{key}", {each})' for key, each in settings.autocast.items()]
    managers = managers if has_autocast else []
    if settings.attention != context.PLAIN.attention:
        backends = ", ".join(f"torch.nn.attention.SDPBackend.{each}" for each in settings.attention)
        managers.append(f"torch.nn.attention.sdpa_kernel([{backends}])")
    yield f"with {', '.join(managers)}:\n    result = {call}" if managers else f"result = {call}"
    yield "outputs = [result] if torch.is_tensor(result) else [*filter(torch.is_tensor, result)]"
    if not run.unit.is_backward:
        yield 'results = [(f"output {i}", each) for i, each in enumerate(outputs)]'
        return
    given, pairs = run.call.gradients or [], probe.pairing(outputs)
    roots = ", ".join(f"outputs[{i}]" for i, _ in pairs)
    yield f"torch.autograd.backward([{roots}], {script.expression([given[k] for _, k in pairs])})"
    gradients = (
        f'("{key}.grad", {key}.grad)' for key, each in inputs.items() if each.requires_grad
    )
    yield f"results = [{', '.join(gradients)}]"


def _check(text: str, data: bytes, data_name: str) -> None:
    with tempfile.TemporaryDirectory(prefix="healthpill-") as folder:
        Path(folder, "script.py").write_bytes(text.encode())
        Path(folder, data_name).write_bytes(data)
        result = subprocess.run(
            [sys.executable, "script.py"], cwd=folder, capture_output=True, errors="replace"
        )
    if result.returncode != 0:
        last = (result.stderr.strip().splitlines() or ["it was killed"])[-1]
        raise ReplayError(f"it does not run with PyTorch alone: {last}")
    if _FAILED not in result.stdout:
        raise ReplayError("it does not fail with PyTorch alone")


def _write_privately(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=disk.for_owner_only) as file:
        file.write(data)
