# Serves a real model on this machine's CPU. The instances are only bookkeeping here: nothing is rented.
# The first start optimizes the model, which takes a minute or so.
#   intarsia fleet serve examples/fleet/fleet.yaml
#   python examples/fleet/client.py
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    requests_per_s: 1
    input_tokens: 100
    output_tokens: 50
    ttft_ms: 1000
    tpot_ms: 100
max_usd_per_hour: 3
serve:
  command: intarsia serve {model} --port {port} --device cpu
