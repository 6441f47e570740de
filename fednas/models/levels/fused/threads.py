"""Running one call of a Numba kernel on several threads.

The caller posts the call's parts on a board, a small shared array, and works them off together with
any helper threads that are watching it. It never waits for a helper that has no part. OpenMP's
threads all meet after every call, which made a step twelve times as slow when another program held
one of the cores. An intrinsic is a function that emits LLVM code into the kernel that calls it.
"""

import platform
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from fednas.models.levels.fused.compiling import inlined, kernel

CAN_PAUSE = platform.machine().lower() in ("x86_64", "amd64")
PATIENCE = 100_000 if CAN_PAUSE else 10_000_000  # looks at an empty board: a few milliseconds
MOST_THREADS = 64
PART = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, cgutils.intp_t])

# The parts not yet taken, the parts done, and their function and arguments. One board will do,
# since a caller holds the GIL.
_board = np.zeros(4, np.intp)
_pool = ThreadPoolExecutor(MOST_THREADS, "fednas-kernels")
_helpers: list[Future[None]] = []
_intrinsic: Any = intrinsic  # whose types take no account of the argument that Numba adds
_body: Any = None  # each threaded kernel sees its own


class Threaded:
    """A decorator that splits calls of a kernel f(part, parts, …) among threads.

    Callers leave out those two arguments. The parts must write to different places, and no sum may
    span two of them. The result then does not depend on their number.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        """Wrap the kernel `function` in an entry point that Numba compiles at its first call."""
        entry = FunctionType(_entry.__code__, globals() | {"_body": inlined(function)})
        module = function.__module__.rpartition(".")[2]
        entry.__name__ = entry.__qualname__ = f"{module}_{function.__name__}"
        self.compiled = kernel(entry)

    def __call__(self, *arguments: Any, threads: int = 1) -> None:
        """Run the kernel on `arguments`, in as many parts as `threads`, and wait for them all."""
        if threads > 1:
            _recruit(threads - 1)
        self.compiled(_board, threads, *arguments)


def _recruit(helpers: int) -> None:
    """Make sure that at least that many helper threads are watching the board."""
    if not _help.signatures:  # here, so that no helper compiles beside the caller
        _help(_board, 0)
    _helpers[:] = [helper for helper in _helpers if not helper.done()]
    while len(_helpers) < helpers:
        _helpers.append(_pool.submit(_help, _board, PATIENCE))


@njit(inline="always")  # a compiled call could not return a view
def own(part: int, parts: int, scratch: np.ndarray) -> np.ndarray:
    """Return the slice of the array `scratch` that belongs to part number `part` of `parts`."""
    length = len(scratch) // parts
    return scratch[part * length : (part + 1) * length]


@inlined
def share(part: int, parts: int, count: int) -> range:
    """Return the indices, out of `count` units of work, that part number `part` of `parts` does."""
    return range(part * count // parts, (part + 1) * count // parts)


def _entry(board: np.ndarray, parts: int, *arguments: Any) -> None:
    """Post a call of the kernel on `arguments`, and work on its `parts` until all are done."""
    _post(board, _body, parts, arguments)
    while _parts_done(board) < parts:
        _take_a_part(board)


def _watch(board: np.ndarray, patience: int) -> None:
    """Run parts from the board as a helper, until `patience` looks in a row find none."""
    waited = 0
    while waited < patience:
        waited = 0 if _take_a_part(board) else waited + 1


_help = kernel(_watch, nogil=True)


def _slots(context: Any, builder: Any, signature: Any, values: list[Any]) -> list[Any]:
    """Emit the addresses of the four slots of the board, an intrinsic's first argument."""
    board = context.make_array(signature.args[0])(context, builder, values[0])
    return [builder.gep(board.data, [cgutils.intp_t(slot)]) for slot in range(len(_board))]


@_intrinsic
def _post(typing: Any, board: Any, body: Any, parts: Any, arguments: Any) -> Any:
    """Put a call of the kernel `body` on the board, as `parts` parts that any thread may take.

    Its `arguments` stay on the caller's stack. `typing` is Numba's, and callers leave it out.
    """
    call = body.get_call_type(typing, (types.intp, types.intp, *arguments), {})
    compiled = body.dispatcher.get_compile_result(call)

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        """Emit a function that runs one part, and store it on the board with its arguments."""
        left, done, function, job_address = _slots(context, builder, signature, values)
        context.add_linking_libs([compiled.library])
        job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values[2:]))
        one_part = ir.Function(builder.module, PART, builder.module.get_unique_name("part"))
        one_part.linkage = "internal"
        inner = ir.IRBuilder(one_part.append_basic_block())
        count, rest = cgutils.unpack_tuple(
            inner, inner.load(inner.bitcast(one_part.args[0], job.type))
        )
        passed = [one_part.args[1], count, *cgutils.unpack_tuple(inner, rest)]
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, passed)
        inner.ret_void()
        builder.store(builder.ptrtoint(one_part, cgutils.intp_t), function)
        builder.store(builder.ptrtoint(job, cgutils.intp_t), job_address)
        builder.store(cgutils.intp_t(0), done)
        builder.atomic_rmw("xchg", left, values[2], "release")
        return context.get_dummy_value()

    return types.none(board, body, types.intp, arguments), generate


@_intrinsic
def _take_a_part(typing: Any, board: Any) -> Any:
    """Claim and run one part from the board, and tell whether any was left.

    The call is read only after the claim, when it can no longer change.
    """

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        """Emit the atomic claim of a part and its call, or a pause if none is left."""
        left, done, function, job_address = _slots(context, builder, signature, values)
        count, one = builder.load_atomic(left, "monotonic", 8), cgutils.intp_t(1)
        any_left, part = builder.icmp_signed(">=", count, one), builder.sub(count, one)
        with builder.if_else(any_left) as (some, none):
            with some:
                swap = builder.cmpxchg(left, count, part, "acquire", "monotonic")
                with builder.if_then(builder.extract_value(swap, 1)):
                    one_part = builder.inttoptr(builder.load(function), PART.as_pointer())
                    job = builder.inttoptr(builder.load(job_address), cgutils.voidptr_t)
                    builder.call(one_part, [job, part])
                    builder.atomic_rmw("add", done, one, "release")
            with none:
                if CAN_PAUSE:  # which leaves the core to its other hardware thread
                    kind, name = ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
                    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])
        return any_left

    return types.boolean(board), generate


@_intrinsic
def _parts_done(typing: Any, board: Any) -> Any:
    """Return the number of parts of the board's call that are finished."""

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        """Emit an atomic read of the board's count of finished parts."""
        _, done, *_ = _slots(context, builder, signature, values)
        return builder.load_atomic(done, "acquire", 8)

    return types.intp(board), generate
