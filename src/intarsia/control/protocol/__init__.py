"""The tools, and MCP as their carrier."""
