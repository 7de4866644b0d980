"""Three simulated substrates that wear and recover in different ways. They model no real device."""

import abc
import json
import math
import random
import time
from pathlib import Path
from typing import Any, ClassVar

from intarsia.control.adapters import Adapter, Job, Observation
from intarsia.errors import InputError


class Twin(Adapter):
    """Its wear outlasts its process. `speed` makes its time pass faster."""

    NEW: ClassVar[dict[str, float]]

    def __init__(self, folder: Path, seed: int = 0, speed: float = 1) -> None:
        super().__init__(folder)
        if not (isinstance(speed, int | float) and speed > 0):
            raise InputError(f"A twin's speed must be a number above 0, not {speed!r}.")
        self.seed, self.speed, self.noise = seed, speed, random.Random(seed)
        self._file = folder / "wear.json"
        self.wear, self._aged_at = dict(self.NEW), time.time()
        if self._file.exists():
            self.wear, self._aged_at = json.loads(self._file.read_text())

    @abc.abstractmethod
    def age(self, seconds: float) -> None:
        """What time alone does to it."""

    def telemetry(self) -> dict[str, Observation]:
        self._catch_up()
        return {name: Observation(value, self._aged_at) for name, value in self.wear.items()}

    def change(self, **steps: float) -> None:
        self._catch_up()
        for name, step in steps.items():
            self.wear[name] = min(max(self.wear[name] + step, 0), 1)
        scratch = self._file.with_suffix(".new")
        scratch.write_text(json.dumps([self.wear, self._aged_at]))
        scratch.replace(self._file)

    def _catch_up(self) -> None:
        then, self._aged_at = self._aged_at, time.time()
        self.age(max(self._aged_at - then, 0) * self.speed)


def _span(low: float, high: float, **more: Any) -> dict[str, Any]:
    return {"min": low, "max": high, **more}


class Chemical(Twin):
    """Slow. Each run fouls it and uses up reagent, and only a flush or a recharge helps."""

    NEW: ClassVar = {"contamination": 0.0, "reagent": 1.0}

    def describe(self) -> dict[str, Any]:
        species = {"modality": "concentration", "size": 4, "unit": "mM"}
        react = {
            "description": "Four species annihilate each other, so that the most plentiful is left.",
            "input": _span(0, 1, **species),
            "output": species,
            "parameters": {
                "temperature_c": _span(15, 60, default=25, unit="C"),
                "duration_ms": _span(10, 5000, default=200, unit="ms"),
            },
            "latency_ms": 200 / self.speed,
            "cost": 0.5,
        }
        return {
            "schema_version": 1,
            "substrate": "chemical",
            "description": "A simulated reactor that picks the largest of four concentrations.",
            "evidence": "E1",
            "operations": {"react": react},
            "timing": {"timeout_s": 2 + 5 / self.speed},
            "reset": "flush",
            "recovery": [
                {"action": "flush", "signal": "contamination", "above": 0.78},
                {"action": "recharge", "signal": "reagent", "below": 0.2},
            ],
            "safety": {"limits": {"contamination": _span(0, 0.98), "reagent": _span(0.1, 1)}},
        }

    def age(self, seconds: float) -> None:
        self.wear["reagent"] *= math.exp(-seconds / 86_400)

    def invoke(self, job: Job) -> list[float]:
        seconds = job.parameters["duration_ms"] / 1000
        rate = 40 * self.wear["reagent"] * 2 ** ((job.parameters["temperature_c"] - 25) / 10)
        levels = [share + 0.05 * self.wear["contamination"] * self.noise.random() for share in job.input]
        self.change(contamination=0.07 + 0.01 * sum(job.input), reagent=-0.03)
        job.sleep(seconds / self.speed)
        for _ in range(50):
            total = sum(levels)
            levels = [level / (1 + rate * seconds / 50 * (total - level)) for level in levels]
        return levels

    def recover(self, job: Job) -> None:
        job.sleep(0.3 / self.speed)
        self.change(**{"flush": {"contamination": -0.45}, "recharge": {"reagent": 1.0}}[job.operation])


class Wetware(Twin):
    """Noisy and fragile. Stimulation harms it, and nothing but time heals it."""

    NEW: ClassVar = {"viability": 1.0}

    def describe(self) -> dict[str, Any]:
        spikes = {"output": {"modality": "spikes", "size": 8}, "latency_ms": 50 / self.speed, "cost": 2}
        stimulate = {
            "description": "Pulse eight electrodes, each at its share of the amplitude, and count spikes.",
            "input": _span(0, 1, modality="stimulus", size=8),
            "parameters": {
                "amplitude_ua": _span(0.1, 2.5, default=1, unit="uA"),
                "pulses": _span(1, 20, default=5, integer=True),
            },
            "dose": {"factor": 0.16, "times": ["amplitude_ua", "pulses"]},
            "needs_approval": True,
        }
        return {
            "schema_version": 1,
            "substrate": "wetware",
            "description": "A simulated neuron culture on eight electrodes.",
            "evidence": "E1",
            "operations": {
                "stimulate": stimulate | spikes,
                "record": {"description": "Count spontaneous spikes.", **spikes},
            },
            "timing": {"timeout_s": 2 + 1 / self.speed, "rest_s": 0.1 / self.speed},
            "safety": {
                "limits": {"viability": _span(0.55, 1)},
                "dose": {"budget": 20, "unit": "nC", "window_s": 60 / self.speed},
            },
        }

    def age(self, seconds: float) -> None:
        self.wear["viability"] = 1 - (1 - self.wear["viability"]) * math.exp(-seconds / 30)

    def invoke(self, job: Job) -> list[float]:
        amplitude, pulses = job.parameters.get("amplitude_ua", 0), job.parameters.get("pulses", 0)
        drive, viability = [amplitude * share for share in job.input] or [0] * 8, self.wear["viability"]
        if job.operation == "stimulate":
            self.change(viability=-0.025 - 0.02 * amplitude * pulses / 50)
        job.sleep(0.05 / self.speed)
        rates = [viability * (2 + pulses * math.tanh(drive[at] + 0.3 * drive[at - 1])) for at in range(8)]
        return [max(round(self.noise.gauss(rate, math.sqrt(rate))), 0) for rate in rates]


class SolidState(Twin):
    """Fast. Its conductances drift with each read and with time, until they are programmed again."""

    NEW: ClassVar = {"drift": 0.0}

    def __init__(self, folder: Path, seed: int = 0, speed: float = 1) -> None:
        super().__init__(folder, seed, speed)
        self._cells = [
            [(self.noise.uniform(-0.5, 0.5), self.noise.random()) for _ in range(8)] for _ in range(8)
        ]

    def describe(self) -> dict[str, Any]:
        multiply = {
            "description": "Multiply by a fixed 8 by 8 matrix.",
            "input": _span(-1, 1, modality="voltage", size=8, unit="V"),
            "output": {"modality": "current", "size": 8, "unit": "uA"},
            "parameters": {"gain": _span(0.1, 4, default=1)},
            "latency_ms": 1,
            "cost": 0.001,
        }
        return {
            "schema_version": 1,
            "substrate": "solid-state",
            "description": "A simulated memristor crossbar.",
            "evidence": "E1",
            "operations": {"multiply": multiply},
            "timing": {"timeout_s": 2 + 1 / self.speed},
            "reset": "recalibrate",
            "calibration": {"action": "recalibrate", "valid_s": 3600},
            "recovery": [{"action": "recalibrate", "signal": "drift", "above": 0.8}],
            "safety": {"limits": {"drift": _span(0, 0.95)}},
        }

    def age(self, seconds: float) -> None:
        self.wear["drift"] = min(self.wear["drift"] + seconds / 7200, 1)

    def invoke(self, job: Job) -> list[float]:
        self.change(drift=0.015)
        loss = 0.1 * self.wear["drift"]
        gain, currents = job.parameters["gain"], []
        for row in self._cells:
            cells = zip(job.input, row, strict=True)
            currents.append(sum(volts * weight * (1 - loss * decay) for volts, (weight, decay) in cells))
        return [gain * current + self.noise.gauss(0, 0.001) for current in currents]

    def recover(self, job: Job) -> None:
        job.sleep(0.01 / self.speed)
        self.change(drift=-1)
