"""The launcher that a fleet file asks for."""

from pathlib import Path

from intarsia.errors import InputError
from intarsia.fleet.scenario import Scenario
from intarsia.fleet.serving.cluster import ClusterLauncher
from intarsia.fleet.serving.launcher import Launcher
from intarsia.fleet.serving.local import LocalLauncher


def launcher_for(scenario: Scenario, state: Path, fleet_id: str) -> Launcher:
    settings = scenario.settings.serve
    if bool(settings.command) == bool(settings.kubernetes):
        raise InputError(
            f"{scenario.path} must say how to start an engine, with one of `command` and `kubernetes` under "
            "`serve`. "
            "For example: serve: {command: 'vllm serve {vllm_args} --host 127.0.0.1 --port {port}'}"
        )
    if settings.kubernetes:
        return ClusterLauncher(scenario, settings.kubernetes, fleet_id)
    return LocalLauncher(scenario, Path(f"{state.resolve()}.replicas"))
