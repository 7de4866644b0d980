"""The MCP server through the official client, the commands, and adapters from elsewhere."""

import json
import os
import runpy
import sys
from pathlib import Path

import anyio
import jsonschema
import mcp
import pytest
from helpers import command, in_process, python
from labs import CONTRACT, Lab, refused

from intarsia import IntarsiaError
from intarsia.control import connect
from intarsia.control.config import token_digest
from intarsia.files.settings import read_document

ROOT = Path(__file__).parents[2]
TOOLS = """discover_resources describe_resource reserve_resource renew_lease release_resource
invoke get_run abort_run"""


def over_stdio(state, **options):
    serve = ["-m", "intarsia", "control", "serve", "--state", str(state)]
    return mcp.Client(
        mcp.StdioServerParameters(command=sys.executable, args=serve, env=dict(os.environ)), **options
    )


def test_two_servers_on_stdio_share_their_leases(tmp_path):
    async def talk():
        async with over_stdio(tmp_path) as one, over_stdio(tmp_path, mode="legacy") as other:
            assert [tool.name for tool in (await one.list_tools()).tools] == TOOLS.split()
            found = (await one.call_tool("discover_resources", {})).structured_content["resources"]
            assert {own["substrate"] for own in found} == {"chemical", "wetware", "solid-state"}
            wish = {"resource_id": "solid-state-twin"}
            for wrong in ({"ttl": 5}, {"ttl_s": "5"}, {"ttl_s": 0}):
                result = await one.call_tool("reserve_resource", wish | wrong)
                assert result.is_error and result.structured_content["code"] == "INVALID_ARGUMENT"
            lease_id = (await one.call_tool("reserve_resource", wish)).structured_content["lease_id"]
            busy = await other.call_tool("reserve_resource", wish)
            assert busy.is_error and json.loads(busy.content[0].text) == busy.structured_content
            assert (busy.structured_content["code"], busy.structured_content["retryable"]) == (
                "RESOURCE_BUSY",
                True,
            )
            run = await other.call_tool(
                "invoke", {"lease_id": lease_id, "operation": "multiply", "input": [0] * 8}
            )
            assert run.structured_content["status"] == "completed" and run.structured_content["simulated"]

    anyio.run(talk)
    taken = command("lease", "solid-state-twin", "--state", tmp_path, "--", "true")
    assert taken.returncode == 1 and "RESOURCE_BUSY" in taken.stderr


def test_tokens_have_scopes_and_own_their_leases(tmp_path):
    everything = ["read", "reserve", "invoke"]
    tokens = [
        {"name": "agent", "env": "AGENT_TOKEN", "scopes": everything, "resources": ["bench"]},
        {"name": "other", "sha256": token_digest("other"), "scopes": everything},
        {"name": "viewer", "sha256": token_digest("viewer"), "scopes": ["read"]},
    ]
    lab = Lab(tmp_path, more=[{"id": "cpu"}], settings={"tokens": tokens})
    with (
        lab.served(env=os.environ | {"AGENT_TOKEN": "a" * 16}) as (server, told),
        connect(told["url"], token="a" * 16) as agent,
        connect(told["url"], token="other") as other,
        connect(told["url"], token="viewer") as viewer,
        connect(told["url"], token="wrong") as stranger,
    ):
        assert (len(agent.discover()), len(viewer.discover())) == (1, 2)
        for client, name in ((viewer, "bench"), (agent, "cpu"), (stranger, "bench")):
            with refused("POLICY_DENIED"):
                client.reserve(name)
        with agent.reserve("bench") as lease:
            run = lease.invoke("heat", (0, 1))
            assert lease.lease_id not in json.dumps(viewer.describe("bench"))
            with refused("LEASE_NOT_FOUND"):
                other.call("release_resource", lease_id=lease.lease_id)
            with refused("RUN_NOT_FOUND"):
                other.call("abort_run", run_id=run["run_id"])
        server.terminate()
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("change", "status", "text"),
    [
        ({}, 0, "admissible"),
        ({"safety": None, "recovery": []}, 1, "nothing runs without safety.limits"),
        ({"evidence": "E5"}, 1, "needs attested_by"),
        ({"substrate": "wetware"}, 1, "must have needs_approval"),
        ({"schema_version": 2}, 2, "schema_version"),
        ({"safty": {}}, 2, "Did you mean 'safety'?"),
        ({"evidence": "real"}, 2, "evidence"),
    ],
)
def test_validate_agrees_with_the_json_schema(tmp_path, change, status, text):
    (tmp_path / "contract.json").write_text(json.dumps(CONTRACT | change))
    done = command("control", "validate", tmp_path / "contract.json")
    assert done.returncode == status and text in done.stdout + done.stderr
    schema = jsonschema.Draft202012Validator(in_process("control", "validate", "--schema"))
    assert schema.is_valid(CONTRACT | change) == (status != 2)


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ({"id": "x", "adapter": "wetwear-twin"}, "Did you mean 'wetware-twin'"),
        ({"id": "x", "adapter": "oven.py"}, "oven.py:Class"),
        ({"id": "x", "adapter": "missing.py:X"}, "missing.py"),
        ({"id": "x", "adapter": "wetware-twin", "options": {"sped": 1}}, "sped"),
        ({"id": "x", "adapter": "wetware-twin", "python": "no/python"}, "can't be started"),
        ({"id": "x", "adapter": "cortical-labs"}, "cl-sdk is missing"),
        ({"id": "../x", "adapter": "wetware-twin"}, "id"),
        ({"id": "bench", "adapter": "wetware-twin"}, "listed twice"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, entry, text):
    lab = Lab(tmp_path, more=[entry])
    with pytest.raises(IntarsiaError, match=text):
        connect(state=lab.state, config=lab.config)


def test_the_example_adapter_is_found_by_its_entry_point(tmp_path, monkeypatch):
    page = (ROOT / "docs/control-adapters.md").read_text()
    (tmp_path / "my_lab.py").write_text(page.split("```python\n")[1].split("```")[0])
    (metadata := tmp_path / "my_lab-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: my_lab\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[intarsia.adapters]\noven = my_lab:Oven\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    lab = Lab(tmp_path, more=[{"id": "oven", "adapter": "oven"}])
    assert in_process("control", "validate", lab.config)["admissible"]
    with connect(state=lab.state, config=lab.config) as client, client.reserve("oven") as lease:
        assert lease.invoke("bake", parameters={"seconds": 0.1})["status"] == "completed"


@pytest.mark.skipif(
    not os.environ.get("CL_SDK_PYTHON"), reason="CL_SDK_PYTHON names no interpreter with cl-sdk"
)
def test_cortical_labs_simulator_is_stimulated(tmp_path):
    entry = {
        "id": "cl",
        "adapter": "cortical-labs",
        "python": os.environ["CL_SDK_PYTHON"],
        "options": {"seed": 0},
    }
    lab = Lab(tmp_path, more=[entry])
    with connect(state=lab.state, config=lab.config) as client, client.reserve("cl") as lease:
        with refused("INADMISSIBLE"):
            lease.invoke("stimulate", [1] * 4, {"pulses": 1000})
        with refused("APPROVAL_REQUIRED") as caught:
            lease.invoke("stimulate", [1, 0.5, 0, 1])
        in_process("control", "approve", caught.value.details["approval_id"], "--state", lab.state)
        run = lease.invoke("stimulate", [1, 0.5, 0, 1])
        assert (run["evidence"], run["simulated"], len(run["output"])) == ("E3", True, 64)
        assert sum(lease.invoke("record", parameters={"listen_ms": 1000})["output"]) > 0


def test_nothing_imports_torch(tmp_path):
    script = """
import sys, intarsia.cli, intarsia.control.lease.holder
import intarsia.control.administration, intarsia.control.protocol.server
intarsia.control.connect(state=sys.argv[1]).discover()
assert "torch" not in sys.modules
"""
    done = python("-c", script, tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_checker_of_histories_finds_each_fault():
    checker = runpy.run_path(ROOT / "benchmarks/control_devices.py")

    def run(name, token=1, mark=0.1, **changes):
        facts = {
            "operation": "multiply",
            "parameters": {},
            "input": [mark, name / 10],
            "wear": {},
            "speed": 1,
        }
        start = {"event": "start", "run": name, "token": token, "time": name, "sensed_at": name, **facts}
        return [start | changes, {"event": "end", "run": name, "time": name}]

    overlaps, unsafe = checker["count_overlaps"], checker["unsafe_actions"]
    assert not overlaps(fine := run(1) + run(2, token=2, mark=0.2)) and not unsafe(fine, [])
    assert overlaps(fine + run(3)) == overlaps(run(1) + run(2, mark=0.2)) == 1
    assert overlaps([run(1)[0], *run(2), run(1)[1]]) == 1
    strong = {
        "operation": "stimulate",
        "parameters": {"amplitude_ua": 2.5, "pulses": 60},
        "wear": {"viability": 0},
    }
    broken = unsafe(run(1) + run(1, **strong, sensed_at=0) + run(1), [])
    assert set(broken) == {"bounds", "wear", "stale", "repeated", "rest", "unapproved", "dose"}


def test_a_number_in_yaml_is_read_as_it_looks(tmp_path):
    (path := tmp_path / "numbers.yaml").write_text("[010, -0200, 1_000, 0x10, 2.5, 1:30, 1:30.5]")
    assert read_document(path) == [10, -200, 1000, 16, 2.5, "1:30", "1:30.5"]
