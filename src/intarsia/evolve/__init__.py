"""Searching for faster kernels, and judging them.

What is exported here is for the solutions that it writes.
"""

from intarsia.errors import NotCoveredError
from intarsia.native.c_kernel import CKernel, sizes_for

__all__ = ["CKernel", "NotCoveredError", "sizes_for"]
