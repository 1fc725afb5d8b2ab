"""Sixteen numbers at a time, for compiled code.

LLVM's own vectoriser gives up on searches for a maximum, and spends most of an 80-number loop in
its scalar remainder. These functions say what is meant in LLVM's portable vector type, which
becomes one AVX-512 register, two of AVX2 or four of NEON, with the same results on each.
They exist only inside `@jit` functions, and check no bounds: pad arrays with `padded`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from bids_app.core.compiled import jit

WIDTH = 16
_INT = ir.IntType(32)
_INTS = ir.VectorType(_INT, WIDTH)


@jit()
def padded(n: int) -> int:
    """The next multiple of `WIDTH`."""
    return -(-n // WIDTH) * WIDTH


class Lanes(types.Type):
    """The type of `WIDTH` floats. `+`, `-`, `*` and `/` work lane by lane."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _Register(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, WIDTH))


@intrinsic
def load(_: Any, array: Any, row: Any, start: Any) -> Any:
    """`array[row, start : start + WIDTH]` of a C-ordered matrix."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4)

    return Lanes(array.dtype)(array, types.intp, types.intp), build


@intrinsic
def store(_: Any, array: Any, row: Any, start: Any, lanes: Any) -> Any:
    """`array[row, start : start + WIDTH] = lanes`."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, signature, values), align=4)

    return types.none(array, types.intp, types.intp, Lanes(array.dtype)), build


@intrinsic
def spread(_: Any, number: Any) -> Any:
    """The same float in every lane."""
    return Lanes(number)(number), lambda _, builder, __, values: _repeat(builder, values[0])


@intrinsic
def larger(_: Any, first: Any, second: Any) -> Any:
    """The larger of two, lane by lane."""
    return first(first, first), lambda _, builder, __, values: _larger(builder, *values)


@intrinsic
def largest(_: Any, lanes: Any) -> Any:
    """The largest lane."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        best = values[0]
        for distance in (8, 4, 2, 1):
            partners = _INTS([lane ^ distance for lane in range(WIDTH)])
            best = _larger(builder, best, builder.shuffle_vector(best, best, partners))
        return builder.extract_element(best, _INT(0))

    return lanes.dtype(lanes), build


@intrinsic
def tagged(_: Any, lanes: Any, start: Any, mask: Any) -> Any:
    """float32 lanes whose low bits, `mask`, hold their positions: a maximum then knows its own."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kept = builder.and_(
            builder.bitcast(values[0], _INTS), _repeat(builder, builder.not_(values[2]))
        )
        positions = builder.or_(_repeat(builder, values[1]), _INTS(list(range(WIDTH))))
        return builder.bitcast(builder.or_(kept, positions), values[0].type)

    return Lanes(types.float32)(Lanes(types.float32), types.int32, types.int32), build


@intrinsic
def tag(_: Any, number: Any, mask: Any) -> Any:
    """The position that `tagged` wrote into a number."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.and_(builder.bitcast(values[0], _INT), values[1])

    return types.uint32(types.float32, types.int32), build


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    matrix = signature.args[0]
    array = context.make_array(matrix)(context, builder, values[0])
    first = cgutils.get_item_pointer(context, builder, matrix, array, values[1:3])
    return builder.bitcast(first, context.get_value_type(Lanes(matrix.dtype)).as_pointer())


def _repeat(builder: Any, number: Any) -> Any:
    empty = ir.VectorType(number.type, WIDTH)(ir.Undefined)
    first = builder.insert_element(empty, number, _INT(0))
    return builder.shuffle_vector(first, empty, _INTS([0] * WIDTH))


def _larger(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @type_callable(symbol)
    def result_type(_: Any) -> Any:
        return lambda first, second: first if isinstance(first, Lanes) and first == second else None

    @lower_builtin(symbol, Lanes, Lanes)
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
