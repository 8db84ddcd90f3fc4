"""Threads that share out the tasks of one job at a time, without the GIL.

Each thread has a run of consecutive tasks, so that it streams through memory, and takes from the far end of the
others' runs when its own is done. The caller waits only for tasks that were begun, so a thread that is asleep or has
lost its core holds nothing up. Which thread runs a task must never change a result.
"""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from trueodds.ops.cpu import emit
from trueodds.ops.cpu.emit import I64, Definition, primitive
from trueodds.ops.cpu.jit import inline, jit, native
from trueodds.ops.cpu.simd import Pointer, at, pointer
from trueodds.ops.cpu.target import IS_X86

# The words of the shared state. Those that different threads write are 128 bytes apart.
_APART = 16
_JOB, _TASK, _ARGUMENTS, _THREADS, _CLOSED, _FAILED = range(6)
_FINISHED, _SLEEPERS, _MUTEX, _CONDITION, _RUNS = (_APART * line for line in range(1, 6))

# A waiting thread spins, then offers its core to others, and at last sleeps: after a few milliseconds, which
# outlasts Python's share of a step.
_SPINS, _YIELDS = 256, 8192


class Workers:
    """`count` threads, the caller's among them. One caller at a time; the threads end when this is collected."""

    def __init__(self, count: int) -> None:
        if count < 1:
            raise ValueError(f"threads must be at least 1, not {count}")
        self.count = count
        words = np.zeros(_RUNS + _APART * (count + 1), np.int64)
        words = words[-words.ctypes.data // 8 % _APART :]
        words[_THREADS] = count
        self.team: int = words.ctypes.data  # What compiled code passes to `for_each`.
        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(ctypes.c_void_p(self.team + 8 * _MUTEX), None)
        libc.pthread_cond_init(ctypes.c_void_p(self.team + 8 * _CONDITION), None)
        _serve(words, 0)  # Compiles here, and not on a thread that nobody waits for.
        for thread in range(1, count):
            threading.Thread(target=_serve, args=(words, thread), name=f"trueodds-cpu-{thread}", daemon=True).start()
        weakref.finalize(self, _serve, words, -1).atexit = False


@primitive
def for_each(typing: Any, team: Any, count: Any, task: Any, arguments: Any) -> Definition:
    """Calls task(index, thread, *arguments) for each index below `count`, and returns when all have run.

    `team` is `Workers.team`, `task` a compiled function and `arguments` a tuple. `thread` is below `Workers.count`,
    and picks scratch memory.
    """
    arguments = types.BaseTuple.from_types([types.unliteral(kind) for kind in arguments])
    task_signature = task.get_call_type(typing, (types.int64, types.int64, *arguments), {})
    run_type = typing.resolve_value_type(run_job)
    run_signature = run_type.get_call_type(typing, (types.int64,) * 4, {})

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        entry = ir.Function(builder.module, ir.FunctionType(I64, [I64] * 3), builder.module.get_unique_name("task"))
        entry.linkage = "internal"
        body = ir.IRBuilder(entry.append_basic_block())
        unpacked = cgutils.unpack_tuple(body, body.load(body.inttoptr(entry.args[0], values[3].type.as_pointer())))
        compiled = task.dispatcher.overloads[task_signature.args]
        context.add_linking_libs([compiled.library])
        status, _ = context.call_internal_no_propagate(
            body, compiled.fndesc, task_signature, [*entry.args[1:], *unpacked]
        )
        body.ret(body.zext(status.is_error, I64))

        shared = cgutils.alloca_once_value(builder, values[3])
        addresses = [builder.ptrtoint(entry, I64), builder.ptrtoint(shared, I64)]
        context.get_function(run_type, run_signature)(builder, [values[0], values[1], *addresses])

    return types.void(types.int64, types.int64, task, arguments), lower


@primitive
def _load(typing: Any, word: Any) -> Definition:
    return types.int64(word), lambda context, builder, signature, values: builder.load_atomic(values[0], "seq_cst", 8)


@primitive
def _store(typing: Any, word: Any, value: Any) -> Definition:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], values[0], "release", 8)

    return types.void(word, types.int64), lower


@primitive
def _add(typing: Any, word: Any, amount: Any) -> Definition:
    return types.int64(word, types.int64), lambda context, builder, signature, values: builder.atomic_rmw(
        "add", *values, "seq_cst"
    )


@primitive
def _replace(typing: Any, word: Any, old: Any, new: Any) -> Definition:
    """Whether `word` held `old`, and now holds `new`."""
    return types.boolean(
        word, types.int64, types.int64
    ), lambda context, builder, signature, values: builder.extract_value(builder.cmpxchg(*values, "seq_cst"), 1)


@primitive
def _pause(typing: Any) -> Definition:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_X86:
            emit.call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])

    return types.void(), lower


@primitive
def call_task(typing: Any, task: Any, arguments: Any, index: Any, thread: Any) -> Definition:
    """Calls the C function `int64 task(arguments, index, thread)`."""
    kind = ir.FunctionType(I64, [I64] * 3).as_pointer()
    return types.int64(*[types.int64] * 4), lambda context, builder, signature, values: builder.call(
        builder.inttoptr(values[0], kind), values[1:]
    )


_WORD = types.CPointer(types.int64)
_yield = types.ExternalFunction("sched_yield", types.int32())
_lock = types.ExternalFunction("pthread_mutex_lock", types.int32(_WORD))
_unlock = types.ExternalFunction("pthread_mutex_unlock", types.int32(_WORD))
_wait = types.ExternalFunction("pthread_cond_wait", types.int32(_WORD, _WORD))
_wake_all = types.ExternalFunction("pthread_cond_broadcast", types.int32(_WORD))


@inline
def _relax(rounds: int) -> None:
    if rounds < _SPINS:
        _pause()
    else:
        _yield()


@inline
def _announce(state: Pointer) -> None:
    _add(at(state, _JOB), 1)
    if _load(at(state, _SLEEPERS)):
        _lock(at(state, _MUTEX))
        _unlock(at(state, _MUTEX))
        _wake_all(at(state, _CONDITION))


@inline
def _work(state: Pointer, thread: int) -> None:
    """Runs tasks until none is left to begin. A run is one word: its end in the high half, its start in the low."""
    threads, finished = state[_THREADS], 0
    for step in range(threads):
        run = at(state, _RUNS + _APART * ((thread + step) % threads))
        while True:
            ends = _load(run)
            start, end = ends & 0xFFFFFFFF, ends >> 32
            if start >= end:
                break
            if _replace(run, ends, ends + 1 if step == 0 else ends - (1 << 32)):
                # The job cannot end before this task is counted, so what is read now belongs to it.
                if call_task(state[_TASK], state[_ARGUMENTS], start if step == 0 else end - 1, thread):
                    state[_FAILED] = 1
                finished += 1
        if finished:
            _add(at(state, _FINISHED), finished)
            finished = 0


@native
def run_job(team: int, count: int, task: int, arguments: int) -> None:
    """As `for_each`, for the address of a C function `int64 task(arguments, index, thread)` that returns 0."""
    state = pointer(team, np.int64)
    threads = state[_THREADS]
    state[_TASK], state[_ARGUMENTS], state[_FAILED], state[_FINISHED] = task, arguments, 0, 0
    for thread in range(threads):
        start, end = -(-count * thread // threads), -(-count * (thread + 1) // threads)
        _store(at(state, _RUNS + _APART * thread), end << 32 | start)
    if count > 1:
        _announce(state)
    _work(state, 0)
    rounds = 0
    while _load(at(state, _FINISHED)) < count:
        _relax(rounds)
        rounds += 1
    if state[_FAILED]:
        raise RuntimeError("A task on the CPU's threads raised an exception")


@jit
def _serve(words: NDArray[np.int64], thread: int) -> None:
    """A worker thread's main loop. Thread 0, the caller's, returns at once, and -1 ends all the others."""
    state = at(words, 0)
    if thread < 0:
        _store(at(state, _CLOSED), 1)
        _announce(state)
    while thread > 0:
        job = _load(at(state, _JOB))
        if _load(at(state, _CLOSED)):
            return
        _work(state, thread)
        rounds = 0
        while _load(at(state, _JOB)) == job and rounds < _SPINS + _YIELDS:
            _relax(rounds)
            rounds += 1
        if rounds == _SPINS + _YIELDS:
            _lock(at(state, _MUTEX))
            _add(at(state, _SLEEPERS), 1)
            while _load(at(state, _JOB)) == job:
                _wait(at(state, _CONDITION), at(state, _MUTEX))
            _add(at(state, _SLEEPERS), -1)
            _unlock(at(state, _MUTEX))
