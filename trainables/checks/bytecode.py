"""Reads a function's bytecode, without what depends on its formatting, comments and docstring."""

import bisect
import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any

Operation = tuple[str, Any]

_IGNORED_OPERATIONS = ("NOP", "NOT_TAKEN", "EXTENDED_ARG", "RESUME", "PUSH_NULL")
_CLASS_METADATA = ("__doc__", "__firstlineno__")
_MUTATING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end"),
    *("pop", "popitem", "popleft", "remove", "setdefault", "update"),
}
_CONSTRUCTORS = ("__init__", "__post_init__")


def generate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and the code of the functions and classes that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from generate_code_objects(constant)


def _split_instruction(instruction: dis.Instruction) -> list[Operation]:
    """Undo the optimisations that depend on line breaks, or on the rest of the module."""
    name, argument = instruction.opname, instruction.argval
    name = name.replace("_BORROW", "").removesuffix("_CHECK").replace("_SMALL_INT", "_CONST")
    if name.count("_FAST") == 2:  # Two operations on one line.
        first, _, second = name.partition("_FAST_")
        return [(f"{first}_FAST", argument[0]), (second, argument[1])]
    return [] if name in _IGNORED_OPERATIONS else [(name, argument)]


@functools.lru_cache(maxsize=4096)
def list_operations(code: CodeType) -> list[Operation]:
    """Return the operations and their arguments. Jump targets and local variables are indices."""
    offsets: list[int] = []
    operations: list[Operation] = []
    jumps = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME" and instruction.argval in _CLASS_METADATA:
            del offsets[-1], operations[-1]
            continue
        if instruction.opcode in dis.hasjrel:
            jumps.add(len(operations))
        operations += (parts := _split_instruction(instruction))
        offsets += [instruction.offset] * len(parts)
    for index, (name, argument) in enumerate(operations):
        if index in jumps:
            operations[index] = name, bisect.bisect_left(offsets, argument)
        elif "_FAST" in name and argument in code.co_varnames:
            operations[index] = name, code.co_varnames.index(argument)
    return operations


@functools.lru_cache(maxsize=4096)
def find_mutated_names(code: CodeType) -> frozenset[str]:
    """Return the names that `code` rebinds or changes in place, other than its local variables.

    An attribute's name starts with a dot.
    """
    names, last_name = set(), ""
    names_by_start: dict[object, str] = {}
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        span = instruction.positions or dis.Positions()
        start = span.lineno, span.col_offset
        if operation == "STORE_GLOBAL" or (
            operation == "STORE_DEREF" and argument in code.co_freevars
        ):
            names.add(argument)
        elif operation == "STORE_ATTR" and code.co_name not in _CONSTRUCTORS:
            names.add(f".{argument}")
        elif operation == "STORE_SUBSCR":  # `cache[key]` starts where `cache` does.
            names.add(names_by_start.get(start, ""))
        elif operation == "LOAD_ATTR" and argument in _MUTATING_METHODS:
            names.add(last_name)
        last_name = ""
        if operation in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            last_name = f".{argument}" if operation == "LOAD_ATTR" else argument
            names_by_start[start] = last_name
    return frozenset(names - {""})
