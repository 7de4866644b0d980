"""`intarsia predictor`."""

import contextlib
from dataclasses import asdict
from typing import Annotated

import typer

from intarsia.cli.options import Backends, check_finite, split_settings
from intarsia.cli.output import Json, emit, working
from intarsia.errors import InputError
from intarsia.timing import Deadline


def predictor(
    devices: Annotated[
        str, typer.Option(metavar="A,B", help="Where the input arises, and the other device.")
    ],
    backends: Backends = None,
    budget: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="The time to spend.")] = 180,
    as_json: Json = False,
) -> None:
    """Train the predictor of a CNN's best cut for a pair of devices. `optimize` then uses it."""
    check_finite("--budget", budget)
    deadline = Deadline(budget)
    with working():
        from intarsia.distributed.crew import Crew
        from intarsia.placement.split.predictor import train
        from intarsia.placement.split.team import make_team

        team = make_team(devices, "throughput", split_settings(backends), None, None)
        if team is None or len(team.sites) != 2:
            raise InputError(f"The predictor is for a pair, such as cores:0,cuda:0, and not for {devices}.")
        with contextlib.closing(Crew(team.sites, team.timeout_s)) as crew:
            crew.connect()
            _, training = train(crew, team, deadline)
    text = (
        f"Trained on {training.layers} layers of {training.networks} generated networks, timed on "
        f"{' and '.join(training.backends)}.\nOn the {training.held_out_networks} that were held out, its "
        f"cut costs {training.mean_regret:.1%} more than the best, and {training.layer_accuracy:.1%} of the "
        f"layers are on the right side.\nSaved {training.path}."
    )
    emit({**asdict(training), "figures": "measured"}, text, as_json)
