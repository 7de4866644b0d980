"""`intarsia rollout`."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from intarsia import progress
from intarsia.cli.options import Report, check_report
from intarsia.cli.output import Json, emit, warn, working
from intarsia.errors import BackendError, InputError, warn_of_fallback
from intarsia.files.functions import load_function, users_code
from intarsia.timing import Deadline
from intarsia.units import printable

if TYPE_CHECKING:
    from intarsia.rollout import MujocoSimulator, Record, Renderer
    from intarsia.rollout.engine import Policy

_PROGRESS_S = 5
Drawer = Literal["vulkan", "opengl"]
Mode = Literal["auto", "overlap", "serial"]
Loop = Literal["data", "rl"]


def _count(text: str) -> Any:
    return typer.Option(metavar="N", min=1, help=text)


def rollout(
    scene: Annotated[
        Path | None, typer.Argument(metavar="[SCENE.xml]", help="A MuJoCo scene, or none for the example.")
    ] = None,
    steps: Annotated[int, _count("Steps of each environment.")] = 200,
    envs: Annotated[int, _count("Copies of the scene.")] = 8,
    policy: Annotated[
        str | None,
        typer.Option(metavar="file.py:function", help="From a record to actions. [default: random sweeps]"),
    ] = None,
    loop: Annotated[
        Loop | None,
        typer.Option(help="Under rl, the policy sees the frames. [default: rl with --policy, else data]"),
    ] = None,
    renderer: Annotated[Drawer | None, typer.Option(help="[default: vulkan, if it starts]")] = None,
    mode: Annotated[Mode, typer.Option(help="Auto measures, and takes the faster.")] = "auto",
    groups: Annotated[int | None, _count("Groups of environments under rl. [default: measured]")] = None,
    size: Annotated[str, typer.Option(metavar="WxH", help="A frame's pixels.")] = "96x96",
    camera: Annotated[
        str | None, typer.Option(metavar="NAME|free", help="[default: the scene's first]")
    ] = None,
    substeps: Annotated[int | None, _count("Steps of physics in a step. [default: 20 ms of them]")] = None,
    episode_steps: Annotated[int | None, _count("Reset after so many steps.")] = None,
    threads: Annotated[int, _count("Threads for the physics.")] = 1,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="For the resets and the default policy.")] = 0,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="When overlapped physics or drawing has stalled.")
    ] = 120,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o", "--output", metavar="DIR", help="Save frames, states, actions, a preview and a report."
        ),
    ] = None,
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Simulate and render a MuJoCo scene, both at the same time."""
    check_report(report)
    if not (pixels := re.fullmatch(r"([0-9]{1,9})(?:[xX,]([0-9]{1,9}))?", size)):
        raise InputError(f"--size must be a width and a height, such as 128x96, not {size!r}.")
    width, height = int(pixels[1]), int(pixels[2] or pixels[1])
    loop = loop or ("rl" if policy else "data")
    if groups and loop == "data":
        raise InputError("--groups needs --loop rl. Generating data overlaps steps, and not groups.")
    with working(), contextlib.ExitStack() as stack:
        from intarsia.report.rollouts import rollout_page, sentences
        from intarsia.rollout import MujocoSimulator, Rollout, dataset
        from intarsia.rollout.physics import mujoco
        from intarsia.rollout.policies import sweeping

        # Otherwise it writes a log into the working folder.
        mujoco.set_mju_user_warning(lambda text: warn(f"MuJoCo: {text}"))
        stack.callback(mujoco.set_mju_user_warning, None)
        simulator = MujocoSimulator(scene, envs, substeps=substeps, threads=threads)
        act = _users_policy(policy) if policy else sweeping(simulator, seed)
        folder = output and stack.enter_context(dataset.new_folder(output))
        renderer, drawer = _renderer(renderer, simulator, width, height, camera)
        run = Rollout(
            simulator,
            drawer,
            mode=mode,
            groups=groups,
            episode_steps=episode_steps,
            seed=seed,
            timeout_s=timeout,
        )
        stack.enter_context(run)
        writer = stack.enter_context(dataset.Writer(folder, steps, simulator.step_s)) if folder else None

        frames, states = hashlib.sha256(), hashlib.sha256()
        for record in _announced((run.generate if loop == "data" else run.interact)(steps, act), steps):
            frames.update(record["rgb"].data)
            states.update(dataset.states(record).tobytes())
            if writer:
                writer.add(record)
        facts = {
            "scene": scene.name if scene else "the example",
            "loop": loop,
            "renderer": renderer,
            "envs": envs,
            "seed": seed,
            "policy": policy,
            "camera": camera,
            "episode_steps": episode_steps,
            "step_s": simulator.step_s,
            "nq": simulator.model.nq,
            "figures": "measured",
            **run.stats(),
            "frames_sha256": frames.hexdigest(),
            "states_sha256": states.hexdigest(),
        }
        for path in filter(None, (report, folder and folder / dataset.REPORT)):
            rollout_page(facts, run.timeline()).write(path)
        if folder and writer:
            writer.write_preview()
            (folder / dataset.INDEX).write_text(json.dumps({"version": dataset.VERSION, **facts}, indent=2))
    lines = [*sentences(facts), f"The frames' SHA-256: {frames.hexdigest()}"]
    if output:
        lines.append(f"Saved in {output}")
    emit(facts, printable("\n".join(lines)), as_json)


def _users_policy(name: str) -> "Policy":
    function = load_function(name)

    def act(seen: "Record") -> Any:
        with users_code(name):
            return function(seen)

    return act


def _renderer(
    wanted: Drawer | None, simulator: "MujocoSimulator", width: int, height: int, camera: str | None
) -> tuple[Drawer, "Renderer"]:
    import intarsia.rollout as parts

    if wanted != "opengl":
        try:
            return "vulkan", parts.VulkanRenderer(
                simulator.model, simulator.envs, width, height, camera=camera
            )
        except BackendError as error:
            if wanted:
                raise
            warn_of_fallback(f"Drawing with OpenGL. {error}")
    return "opengl", parts.OpenGLRenderer(simulator.model, width, height, camera=camera)


def _announced(records: Iterator["Record"], steps: int) -> Iterator["Record"]:
    quiet = Deadline(_PROGRESS_S)
    for record in records:
        if quiet.left_s < 0:
            progress.say(f"Step {record.step:,} of {steps:,}")
            quiet = Deadline(_PROGRESS_S)
        yield record
