"""The tools, and MCP as their carrier."""

from collections.abc import Callable
from typing import Any

Transport = Callable[[str, dict[str, Any]], dict[str, Any]]
