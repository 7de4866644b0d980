"""Generating a text for each input: several at once, and their results in order."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from intarsia import progress
from intarsia.api.predictions import Outcome, Prediction, Predictor, failure_of
from intarsia.api.runner import Runner
from intarsia.errors import IndexRangeError, InputError
from intarsia.inputs.items import Failure, Item

# So many results may wait for a long answer before them.
_MOST_WAITING = 1024


class Task(ABC):
    """The answer to one item, while it is being made."""

    @property
    @abstractmethod
    def has_ended(self) -> bool:
        """And all its text is read."""

    @abstractmethod
    def wait(self) -> None:
        """Runs the model until there is more to read. Other tasks may get on too."""

    @abstractmethod
    def read(self) -> str:
        """The text that has come since the last call."""

    @abstractmethod
    def result(self) -> Prediction: ...

    @abstractmethod
    def cancel(self) -> None: ...


class Answerer(ABC):
    """`width` is how many tasks are worth running at once."""

    width = 1

    @abstractmethod
    def takes(self, item: Item) -> bool:
        """Any other item is run as by `predict`."""

    @abstractmethod
    def start(self, item: Item) -> Task: ...


@dataclass(eq=False)
class _Place:
    item: Item | Failure
    outcome: Outcome | None = None


def answer_each(
    runner: Runner, items: Iterable[Item | Failure], answerer: Answerer, show: Callable[[str], None] | None
) -> Iterator[Outcome]:
    """As `predict`. `show` gets each text as it comes, as a line. With it, nothing is read ahead."""
    predictor, meter = Predictor(runner), progress.Meter("inputs", is_shown=not show)
    places, running = deque[_Place](), dict[_Place, tuple[Item, Task]]()

    def start(place: _Place) -> None:
        if isinstance(item := place.item, Failure) or not answerer.takes(item):
            (place.outcome,) = predictor.run_window([item], meter)
            return
        try:
            running[place] = item, answerer.start(item)
        except (InputError, IndexRangeError) as error:
            place.outcome = failure_of(item, error)
            meter.add(1)

    def advance() -> None:
        next(iter(running.values()))[1].wait()
        for place, (item, task) in list(running.items()):
            text = task.read()
            if show:
                show(f"{text}\n" if task.has_ended else text)
            if task.has_ended:
                del running[place]
                try:
                    place.outcome = task.result()
                except Exception as error:
                    place.outcome = failure_of(item, error)
                meter.add(1)

    def until(most_running: int, most_waiting: int) -> Iterator[Outcome]:
        while True:
            while places and (outcome := places[0].outcome):
                places.popleft()
                yield outcome
            if len(running) <= most_running and len(places) <= most_waiting:
                return
            advance()

    try:
        for item in items:
            places.append(_Place(item))
            start(places[-1])
            yield from until(0 if show else answerer.width - 1, _MOST_WAITING)
        yield from until(0, 0)
    finally:
        for _, task in running.values():
            task.cancel()
