"""One kernel call on several threads.

They are the OpenMP threads that torch has already. A second pool would compete with those for the
cores, and Python's threads take longer to wake than a small kernel takes to run.
"""

import ctypes
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fednas.models.levels.fused.compiling import inlined, kernel

# OpenMP's entry point, or 0 where torch has none by this name. Kernels then take one thread.
_fork = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
FORK: int = ctypes.cast(_fork, ctypes.c_void_p).value or 0

_body: Any = None  # each threaded kernel sees its own


def threaded(function: Callable[..., None]) -> Any:
    """A kernel f(part, parts, …), which Python calls as f(FORK, parts, …) to run every part.

    The parts must write to different places, and no sum may span two of them. The result then does
    not depend on their number.
    """
    entry = FunctionType(_entry.__code__, globals() | {"_body": inlined(function)})
    entry.__name__ = entry.__qualname__ = (
        f"{function.__module__.rpartition('.')[2]}_{function.__name__}"
    )
    return kernel(entry)


@inlined
def share(part: int, parts: int, count: int) -> range:
    return range(part * count // parts, (part + 1) * count // parts)


def _entry(fork: int, parts: int, *arguments: Any) -> None:
    _run_parts(_body, fork, parts, arguments)


@intrinsic
def _run_parts(typing: Any, body: Any, fork: Any, parts: Any, arguments: Any) -> Any:
    call = body.get_call_type(typing, (types.intp, types.intp, *arguments), {})
    compiled = body.dispatcher.get_compile_result(call)

    def generate(context: Any, builder: Any, _: Any, values: list[Any]) -> Any:
        _, address, count, given = values
        context.add_linking_libs([compiled.library])
        taken = cgutils.alloca_once_value(builder, cgutils.intp_t(0))
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [taken, count, given])
        )
        work = _taking_parts(context, builder.module, job.type, compiled)
        alone = builder.icmp_signed("==", count, count.type(1))
        with builder.if_else(builder.or_(alone, cgutils.is_null(builder, address))) as (one, many):
            with one:
                builder.call(work, [job])
            with many:
                options = [builder.trunc(count, cgutils.int32_t), cgutils.int32_t(0)]
                kind = ir.FunctionType(ir.VoidType(), [work.type, job.type, *[cgutils.int32_t] * 2])
                builder.call(builder.inttoptr(address, kind.as_pointer()), [work, job, *options])
        return context.get_dummy_value()

    return types.none(body, types.intp, types.intp, arguments), generate


def _taking_parts(context: Any, module: Any, job_type: Any, compiled: Any) -> Any:
    """What each thread runs. It takes parts until none is left, so fewer threads will do too."""
    kind = ir.FunctionType(ir.VoidType(), [job_type])
    function = ir.Function(module, kind, module.get_unique_name("take_parts"))
    function.linkage = "internal"
    entry, take, run, end = map(function.append_basic_block, ("entry", "take", "run", "end"))
    builder = ir.IRBuilder(entry)
    taken, parts, given = cgutils.unpack_tuple(builder, builder.load(function.args[0]))
    builder.branch(take)
    builder.position_at_end(take)
    part = builder.atomic_rmw("add", taken, cgutils.intp_t(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", part, parts), run, end)
    builder.position_at_end(run)
    arguments = [part, parts, *cgutils.unpack_tuple(builder, given)]
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, arguments)
    builder.branch(take)
    builder.position_at_end(end)
    builder.ret_void()
    return function
