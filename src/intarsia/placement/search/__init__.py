"""The search in this process: which covers enter the field."""
