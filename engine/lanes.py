"""SIMD values for kernels: a `Lanes` holds consecutive array elements in vector registers.

Arithmetic works lane by lane, in plain IEEE order, so each lane equals the scalar result.
A scalar operand stands for itself in every lane. A comparison gives an integer with one bit
per lane. Loads are unchecked: arrays carry enough padding for the widest load.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from shoal.engine.arrays import Floats
from shoal.engine.jit import inline

type Lanes = Any  # has no Python value: it exists only inside kernels

NARROW = 8
WIDE = 32
STRIP = WIDE if binding.get_host_cpu_features().get("avx512f") else NARROW
"""So many lanes that four sums of them stay in the registers. No result depends on it."""

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes({dtype}, {width})")


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


register_model(LanesType)(_LanesModel)


def _loader(width: int) -> Any:
    def load(_: Any, array: Any, at: Any) -> Any:
        """The elements from flat position `at` of a contiguous array."""
        lanes = LanesType(array.dtype, width)

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            vector = context.get_value_type(lanes)
            return builder.load(
                _pointer(context, builder, array, args[0], args[1], vector), align=8
            )

        return lanes(array, types.intp), emit

    return intrinsic(load)


def _zeros(width: int) -> Any:
    def zeros(_: Any) -> Any:
        lanes = LanesType(types.float64, width)
        return lanes(), lambda context, *_: ir.Constant(context.get_value_type(lanes), None)

    return intrinsic(zeros)


def _bit_count(emit: Callable[[Any, Any], Any]) -> Any:
    def count(_: Any, bits: Any) -> Any:
        return types.int64(types.int64), lambda _, builder, __, args: emit(builder, args[0])

    return intrinsic(count)


def _lane(_: Any, lanes: Any, index: Any) -> Any:
    return lanes.dtype(lanes, types.intp), lambda _, builder, __, a: builder.extract_element(*a)


load_narrow, load_strip, load_wide = map(_loader, (NARROW, STRIP, WIDE))
zeros_narrow, zeros_strip, zeros_wide = map(_zeros, (NARROW, STRIP, WIDE))
lane = intrinsic(_lane)
count_bits = _bit_count(lambda builder, bits: builder.ctpop(bits))
lowest_bit = _bit_count(lambda builder, bits: builder.cttz(bits, cgutils.true_bit))
leading_zeros = _bit_count(lambda builder, bits: builder.ctlz(bits, cgutils.true_bit))


@inline
def first_lanes(count: int) -> int:
    """The bits of the first `count` lanes; every lane if there are no more."""
    return (1 << min(count, WIDE)) - 1


def aligned(*shape: int) -> Floats:
    """Zeros that begin on a cache line, since a load that straddles two costs double."""
    room = np.zeros(math.prod(shape) + NARROW)
    return room[-room.__array_interface__["data"][0] // 8 % NARROW :][: math.prod(shape)].reshape(
        shape
    )


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: Any) -> Any:
    """An operand as the type `lanes`, which may also be that of a scalar."""
    if isinstance(kind, LanesType):
        return value
    if not isinstance(lanes, LanesType):
        return context.cast(builder, value, kind, lanes)
    scalar = context.cast(builder, value, kind, lanes.dtype)
    nothing = ir.Constant(context.get_value_type(lanes), None)
    single = builder.insert_element(nothing, scalar, _INT32(0))
    everywhere = ir.Constant(ir.VectorType(_INT32, lanes.width), None)
    return builder.shuffle_vector(single, single, everywhere)


def _define(operation: Any, emit: Callable[..., Any], *, gives_bits: bool = False) -> None:
    """Teach Numba a binary operation whose left operand is a `Lanes`."""

    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, LanesType):
            return types.int64 if gives_bits else left
        return None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes, right_type), (left, right) = signature.args, args
        result = emit(builder, left, _spread(context, builder, right, right_type, lanes))
        if gives_bits:
            return builder.zext(builder.bitcast(result, ir.IntType(lanes.width)), _INT64)
        return result

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, LanesType, types.Any)(lower)


def _comparison(symbol: str) -> Callable[..., Any]:
    def compare(builder: Any, left: Any, right: Any) -> Any:
        if left.type.element == _INT64:
            return builder.icmp_signed(symbol, left, right)
        return builder.fcmp_ordered(symbol, left, right)

    return compare


def _choice(symbol: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(_comparison(symbol)(builder, a, b), a, b)


def _call(name: str, builder: Any, *args: Any) -> Any:
    vector = args[0].type
    kind = ir.FunctionType(vector, [vector] * len(args))
    name += f".v{vector.count}f64" if isinstance(vector, ir.VectorType) else ".f64"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _lanewise(operands: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """An intrinsic's signature and code, for any mixture of lanes and scalars."""
    result = next((each for each in operands if isinstance(each, LanesType)), types.float64)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pairs = zip(args, operands, strict=True)
        return emit(builder, *(_spread(context, builder, *pair, result) for pair in pairs))

    return result(*operands), lower


def _fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, with one rounding where the processor can."""
    return _lanewise((a, b, c), partial(_call, "llvm.fmuladd"))


def _selection(symbol: str) -> Any:
    """(a, b, then, otherwise), lane by lane."""

    def emit(builder: Any, a: Any, b: Any, *choices: Any) -> Any:
        return builder.select(builder.fcmp_ordered(symbol, a, b), *choices)

    return intrinsic(lambda _, a, b, then, otherwise: _lanewise((a, b, then, otherwise), emit))


def _as_exponent(_: Any, lanes: Any) -> Any:
    """The floats whose exponent fields are these floats' lowest bits."""

    def emit(builder: Any, value: Any) -> Any:
        words = ir.VectorType(_INT64, lanes.width)
        shifted = builder.shl(builder.bitcast(value, words), words([52] * lanes.width))
        return builder.bitcast(shifted, value.type)

    return _lanewise((lanes,), emit)


def _gathered(_: Any, array: Any, places: Any) -> Any:
    """The elements of a contiguous array at these flat positions, which are floats."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data, found = context.make_array(array)(context, builder, args[0]).data, args[1]
        for at in map(_INT32, range(places.width)):
            place = builder.fptosi(builder.extract_element(args[1], at), _INT64)
            found = builder.insert_element(found, builder.load(builder.gep(data, [place])), at)
        return found

    return places(array, places), emit


def _pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any, target: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), target.as_pointer())


def _store(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(
            args[2], _pointer(context, builder, array, args[0], args[1], args[2].type), align=8
        )

    return types.none(array, types.intp, lanes), emit


def _store_turned(_: Any, array: Any, at: Any, rows: Any) -> Any:
    """Store a tuple of 8 narrow lanes as 8 columns, `WIDE` elements apart."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vectors, half = cgutils.unpack_tuple(builder, args[2]), NARROW // 2
        zips = [[i // 2 + start + i % 2 * NARROW for i in range(NARROW)] for start in (0, half)]
        for _ in range(3):  # three perfect shuffles are a transposition
            vectors = [
                builder.shuffle_vector(*vectors[pair::half], ir.VectorType(_INT32, NARROW)(picks))
                for pair in range(half)
                for picks in zips
            ]
        for step, vector in enumerate(vectors):
            place = builder.add(args[1], _INT64(step * WIDE))
            builder.store(vector, _pointer(context, builder, array, args[0], place, vector.type), 8)

    return types.none(array, types.intp, rows), emit


def _prefetch(_: Any, array: Any, at: Any) -> Any:
    """Start bringing an element into the cache."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _pointer(context, builder, array, args[0], args[1], ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[_INT32] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(_INT32, (0, 3, 1))])

    return types.none(array, types.intp), emit


def _reduction(combine: Callable[..., Any]) -> Any:
    """One value from all the lanes, by halves."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        (value,) = args
        while half := value.type.count // 2:
            picks = (ir.VectorType(_INT32, half)([*range(at, at + half)]) for at in (0, half))
            value = combine(builder, *[builder.shuffle_vector(value, value, p) for p in picks])
        return builder.extract_element(value, _INT32(0))

    return intrinsic(lambda _, lanes: (lanes.dtype(lanes), emit))


fused, as_exponent, gathered = map(intrinsic, (_fused, _as_exponent, _gathered))
if_less, unless_equal = _selection("<"), _selection("!=")
store, store_turned, prefetch = map(intrinsic, (_store, _store_turned, _prefetch))
sum_of, least_of = _reduction(ir.IRBuilder.fadd), _reduction(_choice("<"))


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
_define(operator.pow, lambda builder, a, b: _call("llvm.pow", builder, a, b))
_define(max, _choice(">"))
_define(min, _choice("<"))
_define(operator.le, _comparison("<="), gives_bits=True)
_define(operator.lt, _comparison("<"), gives_bits=True)
_define(operator.eq, _comparison("=="), gives_bits=True)


def _define_unary(operation: Any, name: str) -> None:
    type_callable(operation)(lambda _: lambda v: v if isinstance(v, LanesType) else None)
    lower_builtin(operation, LanesType)(lambda _, builder, __, args: _call(name, builder, *args))


_define_unary(abs, "llvm.fabs")
_define_unary(np.sqrt, "llvm.sqrt")
