"""The source of a class or a function, with the statements of its file that it needs."""

import ast
import inspect
import linecache
import textwrap
from typing import Any

from healthpill._replay.file import ReplayError
from healthpill._source import Owner, owner_of_file

_PLAIN = (type(None), bool, int, float, str)


def source_of(definition: Any) -> tuple[str, str]:
    """Statements, and the name that they give it. A library's is only imported."""
    functions = _functions_in(definition)
    if not functions:
        raise ReplayError(f"{definition!r} has no source")
    code, name = functions[0].__code__, definition.__name__
    if owner_of_file(code.co_filename) != Owner.USER:
        return f"from {definition.__module__} import {name}", name

    text = "".join(linecache.getlines(code.co_filename))
    tree = ast.parse(text)
    kinds = (ast.ClassDef, ast.FunctionDef)
    alike = [each for each in ast.walk(tree) if isinstance(each, kinds) and each.name == name]
    if not alike:
        raise ReplayError(f"{code.co_filename} no longer defines {name}")
    root = min(alike, key=lambda each: abs(each.lineno - code.co_firstlineno))
    values: dict[str, Any] = {}
    for function in functions:
        values |= function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)

    needed, constants = _needed_by(root, tree, values)
    segments = [_segment(text, each) for each in sorted(needed, key=lambda each: each.lineno)]
    imports = [each for each in segments if each.startswith(("import ", "from "))]
    numbers = [f"{key} = {literal(value)}" for key, value in constants.items()]
    rest = [each for each in segments if each not in imports]
    return "\n\n\n".join(filter(None, ["\n".join(imports), "\n".join(numbers), *rest])), name


def literal(value: Any) -> str:
    is_special = isinstance(value, float) and repr(value) in ("nan", "inf", "-inf")
    return f'float("{value}")' if is_special else repr(value)


def _functions_in(definition: Any) -> list[Any]:
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    found = (inspect.unwrap(getattr(each, "__func__", each)) for each in members)
    return list(filter(inspect.isfunction, found))


def _needed_by(
    root: ast.stmt, tree: ast.Module, values: dict[str, Any]
) -> tuple[list[ast.stmt], dict[str, Any]]:
    """Statements; and plain values, which are given as they were, however they were computed."""
    needed, constants = [root], {}
    names = {getattr(root, "name", "")}
    known: set[str] = set()
    for statement in needed:  # It grows.
        names |= _free_names(statement)
        for name in sorted(names - known):
            known.add(name)
            if type(values.get(name, root)) in _PLAIN:
                constants[name] = values[name]
            else:
                needed += (each for each in tree.body if _binds(each, name) and each not in needed)
    return needed, constants


def _free_names(statement: ast.stmt) -> set[str]:
    nodes = list(ast.walk(statement))
    names = [each for each in nodes if isinstance(each, ast.Name)]
    own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    own |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    return {each.id for each in names} - own


def _binds(statement: ast.stmt, name: str) -> bool:
    """Or registers something with it, as `op.register_autograd(...)` does."""
    match statement:
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return any((each.asname or each.name.partition(".")[0]) == name for each in aliases)
        case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)):
            return target == name
        case ast.Expr(value=ast.Call() as call):
            return ast.unparse(call).startswith(f"{name}.register_")
        case ast.FunctionDef() | ast.ClassDef():
            marks = map(ast.unparse, statement.decorator_list)
            return statement.name == name or any(e.startswith(f"{name}.register_") for e in marks)
    return False


def _segment(text: str, statement: ast.stmt) -> str:
    first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
    return textwrap.dedent("\n".join(text.split("\n")[first - 1 : statement.end_lineno]))
