"""ONNX files as modules, which capture takes like any other."""

import os
from pathlib import Path


def is_onnx_file(model: object) -> bool:
    return (
        isinstance(model, str | os.PathLike)
        and str(model).lower().endswith(".onnx")
        and not Path(model).is_dir()
    )
