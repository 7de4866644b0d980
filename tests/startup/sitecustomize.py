"""Each Python that a test starts collects garbage as the command does, which saves up to two seconds."""

import atexit
import gc
import sys

gc.set_threshold(200_000)
# Triton prints pages about leaks unless its objects are collected.
atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
