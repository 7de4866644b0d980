"""`intarsia fleet plan`, `estimate` and `simulate`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from intarsia import files
from intarsia.cli.options import Catalogs, Report, check_finite, check_report
from intarsia.cli.output import Json, emit, warn, working
from intarsia.errors import InputError, suggest
from intarsia.units import format_bytes, format_ms, format_table, printable

FleetFile = Annotated[
    Path, typer.Argument(metavar="fleet.yaml", help="The models, their demand, prices and stock.")
]
Layouts = Literal["stock", "all"]


def plan(
    file: FleetFile,
    current: Annotated[
        Path | None,
        typer.Option(metavar="plan.json", help="What runs now. Other replicas cost their start-up."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="plan.json", help="Save the plan.")
    ] = None,
    target: Annotated[
        tuple[str, Path] | None,
        typer.Option("--emit", metavar="k8s|skypilot|vllm DIR", help="Write what deploys the plan."),
    ] = None,
    layouts: Annotated[
        Layouts, typer.Option(help="`all` adds split phases and mixed stages, which stock vLLM doesn't run.")
    ] = "stock",
    report: Report = None,
    as_json: Json = False,
) -> None:
    """Find the cheapest GPUs that serve these LLMs within their latency targets."""
    from intarsia.fleet.deployment import targets
    from intarsia.fleet.plan import read_plan
    from intarsia.fleet.planner.replicas import Planner
    from intarsia.fleet.scenario import read_scenario
    from intarsia.fleet.sizing import ATTAINMENT, make_plan

    check_report(report)
    if output:
        files.check_writable(output)
        if output.resolve() == file.resolve():
            raise InputError(f"The plan would overwrite {file}. Name another file, such as plan.json.")
    if sys.argv.count("--emit") > 1:
        raise InputError("--emit writes one format. Run the command once for each.")
    if target:
        targets.check_target(*target)
    with working():
        running = read_plan(current).replicas if current else None
        scenario = read_scenario(file)
        new_plan = make_plan(Planner(scenario, layouts == "all"), running)
        if output:
            new_plan.save(output)
        written = targets.emit(target[0], new_plan, scenario, target[1], warn) if target else []
        if report:
            from intarsia.report import fleets

            fleets.page(file.name, new_plan).write(report)
    lines = list(new_plan.lines())
    if written:
        lines += ["", *(f"Wrote {path}." for path in written)]
    data = new_plan.model_dump(mode="json") | {"emitted": list(map(str, written))}
    emit(data, printable("\n".join(lines)), as_json)
    if new_plan.missing or min(new_plan.simulated_attainment.values(), default=1) < ATTAINMENT:
        warn(printable(new_plan.notes[0]))
        raise typer.Exit(1)


def estimate(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A Hugging Face id, a folder or a config.json.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="One of `intarsia devices --datasheets`.")
    ] = None,
    tp: Annotated[int, typer.Option(min=1, metavar="N", help="GPUs in tensor parallelism.")] = 1,
    batch: Annotated[
        int, typer.Option("--batch", "--concurrency", min=1, metavar="N", help="Requests under way.")
    ] = 1,
    input_tokens: Annotated[int, typer.Option(min=1, max=10**7, metavar="N", help="In a prompt.")] = 1024,
    output_tokens: Annotated[int, typer.Option(min=1, max=10**7, metavar="N", help="In an answer.")] = 256,
    engine: Annotated[str, typer.Option(metavar="NAME", help="vllm, sglang or trtllm.")] = "vllm",
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="bf16, fp8, fp4, int8 or int4. [default: its own]")
    ] = None,
    kv_dtype: Annotated[str, typer.Option(metavar="NAME", help="auto or fp8.")] = "auto",
    table: Annotated[
        Path | None, typer.Option(metavar="rows.csv", help="Estimate each row of this instead.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="out.csv", help="The table's result.")
    ] = None,
    measurements: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Your own, as a table or from `vllm bench serve`."),
    ] = None,
    catalog: Catalogs = None,
    as_json: Json = False,
) -> None:
    """Estimate the memory and latency of one set-up, or of each row of a table."""
    from intarsia.fleet.costs.calibration import engine_key
    from intarsia.fleet.costs.estimates import estimate_one, estimate_table
    from intarsia.fleet.costs.measurements import CostModel, read_measurements
    from intarsia.fleet.costs.setups import Setup
    from intarsia.fleet.inputs.demand import cache_format_of
    from intarsia.fleet.inputs.spec import MeasurementFile
    from intarsia.hardware.catalog import load_catalog
    from intarsia.inputs.model_shape import load_shape

    if (bool(model), bool(gpu), bool(output)) != (not table, not table, bool(table)):
        raise InputError("Give MODEL and --gpu for one set-up, or else --table rows.csv and -o out.csv.")
    with working():
        sheets, shape = load_catalog(catalog or []), load_shape(model) if model else None
        shape = shape.stored_as(dtype) if shape and dtype else shape
        entries = [MeasurementFile(file=path, gpu=gpu, tp=tp) for path in measurements or ()]
        cost_model = CostModel(
            read_measurements(entries, Path(), sheets, lambda name: shape if name in (model, "") else None)
        )
        if table and output:
            data = estimate_table(table, output, sheets, cost_model, warn)
            text = f"Estimated {data['predicted']} of {data['rows']} rows, and wrote {output}."
        else:
            assert shape and gpu
            sheet, key, cache = sheets.find(gpu), engine_key(engine, ""), cache_format_of(kv_dtype)
            setup = Setup(
                shape, sheet, tp, batch, input_tokens, output_tokens, engine=key, cache_format=cache
            )
            data = estimate_one(setup, cost_model)
            text = _describe_estimate(data)
    emit(data, text, as_json)
    if data.get("fits") is False:
        raise typer.Exit(1)


def _describe_estimate(data: dict[str, Any]) -> str:
    weights = format_bytes(data["weight_bytes"])
    if not data["fits"]:
        return f"Its {weights} of weights and one request don't fit. Raise --tp, or choose another GPU."
    rate = f"{data['requests_per_s']:.3g} requests and {data['output_tokens_per_s']:,.0f} tokens a second"
    rows = [
        ("First token", format_ms(data["ttft_ms"])),
        ("Each other", format_ms(data["tpot_ms"])),
        ("Throughput", rate),
        ("Memory", f"{weights} of weights, and room for {data['sequences_that_fit']} such requests"),
        ("Estimated from", data["rests_on"]),
    ]
    return "\n".join(format_table(rows, indent=""))


def simulate(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A fleet.yaml, or a plan.json made from one.")],
    plan_file: Annotated[
        Path | None,
        typer.Option("--plan", metavar="plan.json", help="The plan to start from. [default: a new one]"),
    ] = None,
    trace: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODEL=]FILE", help="Replay this in the place of a model's demand."),
    ] = None,
    stock: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Changes: time_s, instance_type, available and maybe region."),
    ] = None,
    replan_minutes: Annotated[
        float | None, typer.Option(min=0.1, metavar="MINUTES", help="Plan again this often, and upon a loss.")
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(min=0.01, max=1e6, metavar="MINUTES", help="[default: the longest trace, or 10]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Replay requests against a plan, and report goodput, latency and cost."""
    from intarsia.files.settings import read_document
    from intarsia.fleet.inputs.traces import read_trace
    from intarsia.fleet.plan import is_plan, read_plan
    from intarsia.fleet.planner.replicas import Planner
    from intarsia.fleet.scenario import read_scenario
    from intarsia.fleet.simulator.simulation import Simulation, read_stock_changes, traces_of
    from intarsia.fleet.sizing import make_plan

    check_finite("--replan-minutes", replan_minutes)
    check_finite("--minutes", minutes)
    with working():
        if is_plan(read_document(file)):
            plan_file, file = file, Path(read_plan(file).fleet_file)
        scenario, given_plan = read_scenario(file), read_plan(plan_file) if plan_file else None
        names, given_traces = [demand.name for demand in scenario.demands], {}
        only_name = names[0] if len(names) == 1 else ""
        for argument in trace or ():
            name, path = argument.split("=", 1) if "=" in argument else (only_name, argument)
            if name not in names:
                raise InputError(
                    f"--trace {argument} must name one of the models, as MODEL=FILE. {suggest(name, names)}"
                )
            given_traces[name] = read_trace(Path(path))
        traces = traces_of(scenario, minutes and 60 * minutes, given_traces)
        changes = read_stock_changes(stock, scenario) if stock else []
        planner = Planner(scenario, given_plan is not None and given_plan.layouts == "all")
        simulation = Simulation(planner, given_plan or make_plan(planner, baselines=False), traces)
        data = simulation.run(changes, replan_minutes and 60 * replan_minutes)
    emit(data, printable(_describe_simulation(data)), as_json)


def _describe_simulation(data: dict[str, Any]) -> str:
    times = {"ttft_ms": "first token ms p50/95/99", "tpot_ms": "each other ms p50/95/99"}
    rows = [["model", "requests", "unserved", "in time", "goodput/s", *times.values()]]
    for name, outcome in data["models"].items():
        row = [name, str(outcome["requests"]), str(outcome["unserved"])]
        row += [f"{outcome['attainment']:.1%}", f"{outcome['goodput_per_s']:.3g}"]
        for key in times:
            row.append(" / ".join("-" if ms is None else f"{ms:.0f}" for ms in outcome[key].values()))
        rows.append(row)
    events = [
        (f"{event['time_s']:.0f} s", event["event"], event["model"], " + ".join(event["instances"]))
        for event in data["events"]
    ]
    headline = (
        f"Simulated {data['seconds'] / 60:.1f} minutes: {data['attainment']:.1%} of {data['requests']} "
        f"requests met both targets, for ${data['usd']:,.2f} (${data['usd_per_hour']:,.2f} an hour)."
    )
    changes = ["", "Changes", *format_table(events)] if events else []
    return "\n".join([headline, "", *format_table(rows), *changes])
