"""The fleet's cost model against measurements that it was not fitted on.

Each pair of a model and a GPU is predicted by a fit to all the others. DATA is as for `fleet_fit.py`.
"""

import argparse
import json
import math
from pathlib import Path

import fleet_fit
import numpy as np

from intarsia.fleet.costs.calibration import constants_for
from intarsia.units import format_table


def held_out_errors(
    measurements: list[fleet_fit.Measurement], folds: int | None
) -> dict[tuple[str, str], list[float]]:
    """A row whose model has no configuration can't be predicted, and counts as infinitely wrong."""
    pairs = sorted({own.pair for own in measurements if own.setup and own.dataset != "helix"})
    groups = [pairs[start :: folds or len(pairs)] for start in range(folds or len(pairs))]
    errors: dict[tuple[str, str], list[float]] = {}
    for left_out in ([None], *groups):
        values = (
            fleet_fit.fit([own for own in measurements if own.pair not in left_out]) if left_out[0] else {}
        )
        for own in measurements:
            if own.pair in left_out and own.dataset != "helix":
                setup = own.setup
                predicted = (
                    setup.predict(constants_for(setup.gpu, setup.engine, values)) if setup else [math.inf] * 3
                )
                for metric, ours, theirs in zip(fleet_fit.METRICS, predicted, own.measured, strict=True):
                    if theirs:
                        errors.setdefault((own.dataset, metric), []).append(abs(ours / theirs - 1))
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--folds", type=int, help="Leave out several pairs at a time, which is quicker.")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    folder = options.data.parent if options.data.is_file() else options.data
    results: dict[str, dict] = {}
    for (dataset, metric), errors in sorted(held_out_errors(fleet_fit.read(folder), options.folds).items()):
        predicted, overall = [error for error in errors if error < math.inf], float(np.median(errors))
        results.setdefault(dataset, {})[metric] = {
            "rows": len(errors),
            "predicted_rows": len(predicted),
            "median_of_all": overall if overall < math.inf else None,
            "median": float(np.median(predicted)),
            "p90": float(np.percentile(predicted, 90)),
        }
    rows = [
        (dataset, metric, *(f"{x:.1%}" if isinstance(x, float) else str(x or "") for x in figures.values()))
        for dataset, own in results.items()
        for metric, figures in own.items()
    ]
    header = (
        "data set",
        "measure",
        "rows",
        "predicted",
        "median error of all",
        "of the predicted",
        "90th percentile",
    )
    print(json.dumps(results, indent=2) if options.json else "\n".join(format_table([header, *rows])))


if __name__ == "__main__":
    main()
