"""Compiling this machine's kernels while Python imports torch, which keeps only one core busy."""

import contextlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from intarsia.errors import IntarsiaError
from intarsia.native import toolchain
from intarsia.native.targets import instruction_sets


@contextlib.contextmanager
def compiling_kernels() -> Iterator[None]:
    """They are in the cache once the block ends, so that nothing is timed beside a compiler.

    Whoever needs a library that failed here builds it again, and reports why.
    """
    with ThreadPoolExecutor(initializer=_give_way) as pool:
        with contextlib.suppress(IntarsiaError):
            source = toolchain.c_source(*toolchain.LIBRARY_FILES)
            for variant in instruction_sets()[0].variants:
                pool.submit(toolchain.compile_library, source, variant)
            pool.submit(toolchain.host_library)
        yield


def _give_way() -> None:
    """The imports keep a whole core. Only on Linux is a priority a thread's own, and its children's."""
    if sys.platform == "linux":
        os.nice(4)
