"""Builds and tries a grammar in a process of its own before the server compiles it.

A thread inside llguidance cannot be stopped at a time limit, and a long chain of `$ref`s overflows its stack, which
kills the process. This file is also that process's script, so its imports are light.
"""

import json
import pickle
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from trueodds.server.structured.parts import Refused
from trueodds.server.structured.recipe import Built

STACK_BYTES = 8 * 2**20
_MEMORY_BYTES = 4 * 2**30
_TOO_DEEP = "it is too large, or its rules or $ref chains nest too deeply"


class TooSlow(Refused):
    """It did not compile in time."""


class Trial:
    """One child process, started when needed and again after a grammar kills it. For one thread at a time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, recipe: bytes) -> Built:
        """Builds a pickled `Recipe`, or raises Refused."""
        if self._child is None or self._child.poll() is not None:
            self.close()
            command = [sys.executable, "-P", __file__, str(self._seconds)]
            # In its own session it does not get Ctrl-C. It ends when its input closes.
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        child = self._child
        assert child.stdin is not None and child.stdout is not None
        with suppress(BrokenPipeError):
            child.stdin.write(recipe)
            child.stdin.flush()
        line = child.stdout.readline()
        if not line.endswith(b"\n"):
            status = child.wait()
            if status == -signal.SIGPROF:
                raise TooSlow
            if status < 0:
                raise Refused(_TOO_DEEP)
            raise OSError(f"The process that tries grammars ended with status {status}.")
        accepted, result = json.loads(line)
        if not accepted:
            raise Refused(result)
        return Built(*result)

    def interrupt(self) -> None:
        """Makes `run` return, from another thread. Its verdict is then worthless."""
        if (child := self._child) is not None:
            child.kill()

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.communicate()
            self._child = None


def _serve(seconds: float) -> None:
    while True:
        try:
            recipe = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        # The timer counts CPU time, so a busy machine does not change the verdict. Its signal ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict: tuple[bool, object] = True, recipe.build()
        except (RecursionError, MemoryError):
            verdict = False, _TOO_DEEP
        except (ValueError, OverflowError) as error:
            verdict = False, str(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    server = threading.Thread(target=_serve, args=(float(sys.argv[1]),))
    server.start()
    server.join()
