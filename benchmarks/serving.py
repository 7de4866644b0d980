"""`intarsia serve` on loopback: against direct calls and other servers, under faults, and as it starts.

    python benchmarks/serving.py --work FOLDER [--infinity PYTHON,...] [--parts NAME,...] [--json]

It needs Linux, cmake and a C++ compiler. The folder is that of generation.py. It keeps llama.cpp's build, the
models' files, our artifacts, and each peer's best settings in a file NAME.serving.json. The search for those
makes the first run long, and needs an idle machine too. Delete whatever should be made again.

For infinity, make an environment with `pip install "infinity-emb[server,torch,optimum,ct2]"`, and name its
Python. For its OpenVINO engine, name a second one that has onnxruntime-openvino in place of onnxruntime.

The clients share the cores with the server, so their own use is reported.
"""

import argparse
import gc
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import workloads  # isort: skip
import generation
import llama_peer
import serving_chat
import serving_embeddings
import serving_soak
import serving_start

PARTS = {"embeddings": serving_embeddings, "chat": serving_chat, "soak": serving_soak, "start": serving_start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)

    def add_list(name: str, default: Iterable[str], note: str = "") -> None:
        listed = list(default)
        parser.add_argument(name, type=lambda x: x.split(","), default=listed, help=",".join(listed) + note)

    parser.add_argument("--work", type=lambda text: Path(text).resolve(), required=True, metavar="FOLDER")
    add_list("--parts", PARTS)
    add_list("--infinity", [], "the Python of each environment that has infinity-emb")
    add_list("--models", generation.MODELS[:1], f", for chat. Another is {generation.MODELS[1]}")
    add_list("--formats", generation.FORMATS, "; soak and start take our artifact for the last")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=20_000, help="in the soak")
    parser.add_argument("--json", action="store_true")
    options, rows = parser.parse_args(), []
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{min(unknown)} is not one of {', '.join(PARTS)}")
    options.work.mkdir(parents=True, exist_ok=True)
    # A collection over all that torch and transformers hold would stall the clients.
    gc.disable()
    for part in options.parts:
        for row in PARTS[part].measure(options):
            rows.append({"part": part} | row)
            print(*PARTS[part].described(row), sep="\n", file=sys.stderr if options.json else sys.stdout)
            sys.stdout.flush()
        gc.collect()
    llama = f"the llama.cpp of llama-cpp-python {llama_peer.VERSION}"
    result = {"machine": workloads.machine(), "figures": "measured", "llama-server": llama, "rows": rows}
    print(
        json.dumps(result, indent=2) if options.json else f"\nMeasured on {result['machine']}, with {llama}"
    )


if __name__ == "__main__":
    main()
