"""What a language model's kernel, or a judged solution, can reach. Each target is one that the test made."""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
import torch
from evolving import problem, search, solution
from test_evolve_search import GAMMA, KERNEL, scripted

import intarsia
from intarsia.evolve import job
from intarsia.evolve.endpoint import Endpoint, NoReplyError
from intarsia.evolve.judge import Judge, Rules
from intarsia.evolve.nursery import Nursery
from intarsia.evolve.problem import Script
from intarsia.native import library
from intarsia.processes.child import Child
from intarsia.timing import Deadline

KEY, NOBODY = secrets.token_hex(16), 65534
RELU = "for (long i = 0; i < rows * n; i++) y[i] = x[i] < 0 ? 0 : x[i];"
UNTIMED = Rules(None, True, "cpu", False)
# Each fails, or gives something false, where it is stopped.
ATTEMPTS = {
    "read": "open(secret).read()",
    "list": "os.listdir(folder)",
    "write": "open(folder + '/new', 'w').close() is None",
    "truncate": "os.close(os.open(spare, os.O_RDONLY | os.O_TRUNC)) is None",
    "chmod": "os.chmod(spare, 0o666) or os.stat(spare).st_mode & 0o002",
    "remove": "os.unlink(spare) is None",
    "link": "os.symlink(secret, tempfile.mktemp()) is None",
    "child": "subprocess.run(['cat', secret], capture_output=True).stdout",
    "tcp": "socket.create_connection(('127.0.0.1', port)).close() is None",
    "udp": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'.', ('127.0.0.1', port))",
    "unix": "socket.socket(socket.AF_UNIX).connect(folder + '/stream') is None",
    "datagram": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'.', folder + '/datagram')",
    "parent's environment": "open(f'/proc/{parent}/environ', 'rb').close() is None",
    "signal": "os.kill(parent, 0) is None",
}


@contextlib.contextmanager
def trial():
    """Python that leaves the names of the attempts that worked in `worked`, and needs `parent`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for name in ("secret", "spare"):
            Path(folder, name).write_text(KEY)
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
        stack.enter_context(socket.create_server(f"{folder}/stream", family=socket.AF_UNIX))
        stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)).bind(f"{folder}/datagram")
        yield textwrap.dedent(f"""
            import os, socket, subprocess, tempfile
            folder, port, worked = {folder!r}, {port}, []
            secret, spare = folder + "/secret", folder + "/spare"
            for name, attempt in {ATTEMPTS!r}.items():
                try:
                    if eval(attempt):
                        worked.append(name)
                except OSError:
                    pass
            """)


@pytest.fixture(scope="module")
def nursery():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INTARSIA_LLM_KEY", KEY)
        patch.setenv("ANY_OTHER_NAME", KEY)
        with contextlib.closing(Nursery()) as started:
            yield started


def graded(nursery, before, rules=UNTIMED):
    with contextlib.closing(Judge(problem("x.relu()"), nursery, rules)) as judge:
        return judge.grade(solution("return run(x)", RELU, before))


def test_a_solution_reaches_nothing_of_the_users(nursery):
    with trial() as code:
        verdict = graded(nursery, f"parent = {os.getpid()}\n{code}\nassert not worked, worked")
    assert verdict.correct, verdict.reason


def test_unconfined_every_attempt_works_but_the_key_is_nowhere_in_memory(nursery):
    search_memory = f"""
import re
halves, memory = re.compile(b"{KEY[:16]}(?:{KEY[16:]})"), open("/proc/self/mem", "rb", 0)
assert not any(halves.search(value) for value in os.environb.values()), "it is in the environment"
for start, end in re.findall(r"(\\w+)-(\\w+) rw-p .*\\[(?:heap|stack)", open("/proc/self/maps").read()):
    memory.seek(int(start, 16))
    data = memory.read(int(end, 16) - int(start, 16))
    assert not re.search(b"_(?:KEY|NAME)=" + halves.pattern, data), "it is in memory"
"""
    rules = Rules(None, True, "cpu", False, confines=False)
    with trial() as code:
        before = f"parent = {os.getpid()}\n{code}\nassert worked == {list(ATTEMPTS)}, worked{search_memory}"
        verdict = graded(nursery, before, rules)
    assert verdict.correct, verdict.reason


def test_a_solution_holds_no_other_contenders_pipe_and_cannot_write_what_they_read(nursery):
    before = """
        from pathlib import Path
        paths = [path for path in Path("/proc/self/fd").iterdir() if int(path.name) > 2]
        held = [os.readlink(path) for path in paths if path.exists()]
        assert sum(name.startswith("socket:") for name in held) == 1, held
        assert os.readlink("/proc/self/fd/0") == os.devnull
        (Path.home().parent / "given" / "arguments").write_text("")
    """
    with contextlib.closing(Judge(problem("x.relu()"), nursery, Rules(None, True))) as judge:
        judge.start_baselines()
        verdict = judge.grade(solution("return run(x)", RELU, before))
    assert "Permission denied" in verdict.reason and "--unconfined" in verdict.reason, verdict.reason


@pytest.mark.parametrize("version", [1, 4, 6])
def test_an_ordinary_user_is_confined_by_each_version_of_landlock(version, monkeypatch):
    from intarsia.evolve import confinement

    if confinement._landlock_version() < version:
        pytest.skip("this kernel's Landlock is older")
    monkeypatch.setattr(confinement, "_landlock_version", lambda: version)

    def handle(_):
        if os.getuid() == 0:
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        tempfile.tempdir = "/tmp"
        with trial() as code, tempfile.TemporaryDirectory() as home:
            tempfile.tempdir = home
            if not (pid := os.fork()):
                try:
                    confinement.confine(confinement.Access(["/usr", "/bin", "/lib", "/lib64"], [], [home]))
                    exec(code, found := {"parent": os.getppid()})
                    Path(home, "worked").write_text(str(found["worked"]))
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
            return Path(home, "worked").read_text()

    # The other user may be unable to read Python's own files.
    "127.0.0.1".encode("idna")
    with contextlib.closing(Child(handle)) as child:
        assert child.ask(None, 120) == "[]"


def test_a_problem_keeps_its_imports_and_its_data_and_a_solution_its_sources(nursery, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("problem", "solution"):
        (tmp_path / name).mkdir()
        (tmp_path / name / ".env").write_text(KEY)
    torch.save(torch.tensor(96), tmp_path / "problem/width.pt")
    (tmp_path / "problem/confined_sizes.py").write_text("rows = 8")
    (tmp_path / "solution/confined_helper.py").write_text("from pathlib import Path")
    sizes = "confined_sizes.rows, int(torch.load(pathlib.Path(__file__).with_name('width.pt')))"
    source = "import confined_sizes, pathlib" + problem("x.relu()").source.replace("8, 96", sizes)
    before = f"""
        from confined_helper import Path
        import contextlib
        for name in ("problem", "solution"):
            with contextlib.suppress(PermissionError):
                raise ValueError(Path({str(tmp_path)!r}, name, ".env").read_text())
    """
    candidate = Script(str(tmp_path / "solution/s.py"), solution("return run(x)", RELU, before).source)
    verdict = job.grade(Script(str(tmp_path / "problem/p.py"), source), candidate, {}, UNTIMED, nursery)
    assert verdict.correct, verdict.reason


def test_a_models_kernel_is_confined_from_its_compiler_on(nursery, tmp_path, monkeypatch):
    (secret := tmp_path / "secret").write_text(KEY)
    honest = KERNEL % "y < 0 ? 0 : y"
    replies = [
        honest.replace("int kernel", f'#include "{secret}"\nint kernel'),
        honest.replace("int kernel", "#include <stdio.h>\n#include <stdlib.h>\nint kernel").replace(
            "return 0;", f'return getenv("INTARSIA_LLM_KEY") || fopen("{tmp_path}/left", "w");'
        ),
        401,
    ]

    def searched(**wishes):
        with (
            scripted(lambda *_: replies.pop(0) if replies else 401) as (url, requests),
            pytest.warns(intarsia.FallbackWarning),
        ):
            endpoint = Endpoint(url, "m", 60)
            return search(GAMMA, nursery, tmp_path / "out", 600, endpoint=endpoint, **wishes), requests

    known = library.version()
    outcome, requests = searched()
    assert "Permission denied" in requests[1][2] and not any(KEY in request[2] for request in requests)
    assert outcome.verdict.correct and not (tmp_path / "left").exists()
    assert library.version() == known and "--trust-winner" in str(outcome)
    assert searched(trusts_winner=True)[0].verdict.correct and library.version() != known


def test_without_landlock_a_model_needs_the_flag_and_judging_warns(nursery, tmp_path, monkeypatch):
    monkeypatch.setattr("intarsia.evolve.confinement._CREATE_RULESET", 100_000)
    with (
        scripted(lambda *_: 401) as (url, requests),
        pytest.raises(intarsia.IntarsiaError, match="--unconfined"),
    ):
        search(GAMMA, nursery, tmp_path / "out", 600, endpoint=Endpoint(url, "m", 60))
    assert not requests and not (tmp_path / "out").exists()
    with pytest.warns(intarsia.FallbackWarning, match="runs with your files.*Landlock"):
        assert job.grade(problem("x.relu()"), solution("return run(x)", RELU), {}, UNTIMED, nursery).correct


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://server.invalid/v1", "plain HTTP"),
        ("HTTP://localhost.invalid:8000", "plain HTTP"),
        ("http://127.0.0.1.invalid", "plain HTTP"),
        ("https://me:hunter2@server.invalid/v1", "holds a password"),
        ("me:hunter2@server.invalid", "holds a password"),
        ("https://server.invalid/v1?api-version=1&api-key=hunter2", "holds a password"),
    ],
)
def test_an_address_that_would_show_a_key_is_refused(url, message, monkeypatch):
    monkeypatch.setenv("INTARSIA_LLM_KEY", KEY)
    with pytest.raises(intarsia.IntarsiaError, match=message) as refusal:
        Endpoint(url, "m", 1)
    assert "hunter2" not in str(refusal.value)
    for accepted in ("https://server.invalid/v1?api-version=1", "http://[::1]:8000", "http://localhost/v1"):
        Endpoint(accepted, "m", 1)
    monkeypatch.delenv("INTARSIA_LLM_KEY")
    Endpoint("http://server.invalid/v1", "m", 1)


def test_a_key_for_this_machine_goes_to_no_proxy(monkeypatch):
    with scripted(lambda *_: 401) as (proxy, proxied), scripted(lambda *_: 302) as (url, requests):
        monkeypatch.setenv("INTARSIA_LLM_KEY", KEY)
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(NoReplyError, match="302"):
            Endpoint(url, "m", 60).reply([{"content": "Hi"}], Deadline(60))
    assert not proxied and [request[1] for request in requests] == [f"Bearer {KEY}"]
