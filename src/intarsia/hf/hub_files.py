"""A look at a model's settings that takes no seconds, as importing transformers would."""

import contextlib
import json
from pathlib import Path
from typing import Any

import huggingface_hub


def stated_json(model: str, name: str) -> Any:
    """A file of a folder or a repository. Empty if it can't be read, which loading it then explains."""
    with contextlib.suppress(OSError, ValueError):
        folder = Path(model).expanduser()
        path = folder / name if folder.exists() else Path(huggingface_hub.hf_hub_download(model, name))
        return json.loads(path.read_bytes())
    return {}
