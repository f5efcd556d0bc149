"""Compiles kernels and routines at first use, and caches them on disk."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import cgutils, types
from numba.extending import intrinsic

from trainables.ops import reference
from trainables.ops.cpu.disk_cache import compile_with_cache
from trainables.ops.cpu.memory import Matrix
from trainables.ops.cpu.simd import WIDTH, Intrinsic, inlined

# No `nnan` or `ninf` fast-math: the NaNs of a diverged run must propagate.
_OPTIONS = {"cache": True, "error_model": "numpy"}
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(reference.__file__)]
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:8]

_ARGUMENT_TYPES = {
    Matrix: types.NamedUniTuple(types.int64, 2, Matrix),
    int: types.int64,
    bool: types.int64,
    float: types.float64,
}


def _rename(function: Any, name: str, **global_values: Any) -> Any:
    """Return a copy whose cache files are specific to `name` and to all the kernels' source.

    Numba notices changes only in a function's own file. Its processes can also exchange the
    compiled code of two variants that share an index file, if they write it concurrently.
    """
    namespace = function.__globals__ | global_values
    copy = FunctionType(function.__code__, namespace, name, closure=function.__closure__)
    copy.__qualname__ = f"{name}_{WIDTH}_{_SOURCE_DIGEST}"
    return copy


def kernel(function: Callable[..., Any]) -> Any:
    """Return a function that Python calls with arrays. It releases the GIL."""
    decorator = numba.njit(nogil=True, **_OPTIONS)
    return compile_with_cache(decorator, _rename(function, function.__name__))


_body: Any = None
_read_arguments: Any = None


def _enter_routine(address: int) -> None:
    """`Routine` binds the two globals in its copy of this function."""
    _body(*_read_arguments(address))


class Routine:
    """A function that a program calls, with its arguments as 64-bit words at an address.

    Its parameters are annotated as `Matrix`, `int`, `bool` or `float`. The variables of its
    closure are compile-time constants.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        constants = [int(cell.cell_contents) for cell in function.__closure__ or ()]
        self.name = "_".join(map(str, [function.__name__.lstrip("_"), *constants]))

    @functools.cached_property
    def compiled(self) -> Any:
        parameters = inspect.signature(self.function).parameters.values()
        arguments = types.Tuple([_ARGUMENT_TYPES[parameter.annotation] for parameter in parameters])

        @intrinsic
        def read_arguments(_: Any, address: Any) -> Intrinsic:
            def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                pointer_type = context.get_value_type(arguments).as_pointer()
                return builder.load(builder.inttoptr(values[0], pointer_type))

            return arguments(address), codegen

        body = inlined(_rename(self.function, self.name))
        entry = _rename(_enter_routine, self.name, _body=body, _read_arguments=read_arguments)
        decorator = numba.cfunc(types.void(types.int64), _nrt=False, **_OPTIONS)
        return compile_with_cache(decorator, entry)


@intrinsic
def call_routine(_: Any, routine_address: Any, arguments_address: Any) -> Intrinsic:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function_type = cgutils.ir.FunctionType(cgutils.ir.VoidType(), [values[1].type])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), [values[1]])

    return types.void(types.int64, types.int64), codegen
