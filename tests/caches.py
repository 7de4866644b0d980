"""Caches that start empty but for compiled kernels, which take long to build and depend on no test."""

import os
from pathlib import Path

SHARED = "INTARSIA_TESTS_SHARED"


def with_shared_kernels(root):
    (folder := Path(root, "v1")).mkdir(parents=True)
    for kind in ("kernels", "tiles"):
        (shared := Path(os.environ[SHARED], kind)).mkdir(parents=True, exist_ok=True)
        (folder / kind).symlink_to(shared)
    return str(root)
