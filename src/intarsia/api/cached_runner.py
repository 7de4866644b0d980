"""A text model's standalone build in the cache, as `run` sees it. It needs no torch or transformers."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from intarsia.api.runner import Batching, Runner
from intarsia.errors import BAD_INDEX, IndexRangeError
from intarsia.hf.plain_processor import PlainProcessor
from intarsia.inputs.arrays import Arrays, dtype_named
from intarsia.inputs.items import Item
from intarsia.standalone.model import Model, ModelError, Status
from intarsia.standalone.model_text import Text

FACTS_FILE = "run.json"


class Origin(NamedTuple):
    """The load that a build stands for: the artifact's `files.checksum_of`, and the warnings.

    Each warning says whether its text follows the artifact's path, which may be another by now.
    """

    content: str
    warnings: list[tuple[bool, str]]


class CachedRunner(Runner):
    """What the build doesn't take goes to the module that `load` gives, which runs it or says why not.

    All files are read or mapped at once, so the folder may go while it runs.
    """

    def __init__(self, folder: Path, load: Callable[[], Runner]) -> None:
        facts = json.loads((folder / FACTS_FILE).read_bytes())
        # The cache has checked the weights.
        self._model, self._text = Model(_thread_limit(), folder, checksum=False), Text(folder)
        self.batching, self.settings = Batching(**self._text.settings["batching"]), facts["settings"]
        self.origin = Origin(*facts["origin"])
        self._processor = PlainProcessor(self._text, self.settings)
        self._config = SimpleNamespace(id2label=dict(facts["labels"]), problem_type=facts["problem_type"])
        self._dtypes = {name: dtype_named(dtype) for name, dtype in facts["dtypes"].items()}
        self._loaded = functools.cache(load)

    @property
    def processor(self) -> PlainProcessor:
        return self._processor

    @property
    def config(self) -> SimpleNamespace:
        return self._config

    def run(self, inputs: Arrays, is_padded: bool) -> Arrays:
        try:
            outputs = self._text.run(self._model, inputs, is_padded)
        except ModelError as error:
            if error.code == Status.BAD_INDEX:
                raise IndexRangeError(BAD_INDEX) from error
            return self._loaded().run(inputs, is_padded)
        # A library gives fp32 where the model gives half precision.
        return {name: outputs[name].astype(dtype, copy=False) for name, dtype in self._dtypes.items()}

    def run_tensors(self, item: Item) -> Arrays:
        return self._loaded().run_tensors(item)


def _thread_limit() -> int | None:
    """As the user has set it for PyTorch."""
    given = os.environ.get("MKL_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    count = given.partition(",")[0].strip()
    return int(count) or None if count.isdecimal() else None
