"""A Whisper model. Recordings take turns, a window each."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

from intarsia.inputs.sounds import Sound
from intarsia.serve.lanes import Job, Lane

if TYPE_CHECKING:
    from intarsia.api.module_runner import ModuleRunner
    from intarsia.hf.transcription import Transcriber, Window

SPEECH_MODEL = "speech model"


class Recording(Job):
    def __init__(self, transcriber: "Transcriber", sound: Sound, timed: bool) -> None:
        super().__init__()
        self.windows: Iterator[Window] = transcriber.windows(sound, timed)

    def drop(self) -> None:
        assert isinstance(self.windows, Generator)
        self.windows.close()


class Listener(Lane[Recording]):
    """Each recording that has begun holds its features, so only some do."""

    kind, width = SPEECH_MODEL, 4

    def __init__(self, name: str, runner: "ModuleRunner") -> None:
        super().__init__(name)
        self._runner = runner
        # What is loaded on demand takes seconds.
        self.transcriber(None, 0, "")

    def transcriber(self, language: str | None, temperature: float, prompt: str) -> "Transcriber":
        from intarsia.api.whole_answers import Wishes
        from intarsia.hf.transcription import Transcriber

        assert self._runner.processor is not None
        settings = Wishes(temperature=temperature).settings()
        return Transcriber(self._runner.module, self._runner.processor, language, settings, prompt)

    def advance(self, jobs: list[Recording]) -> None:
        jobs.insert(self.width - 1, job := jobs.pop(0))
        job.has_begun = True
        try:
            self.post(job, next(job.windows))
        except StopIteration:
            self.end(job)
        except Exception as error:
            self.end(job, error)
