"""State in Python that a trace can't see: hooks, closures, globals, and changes between a part's calls."""

import contextlib
import contextvars
import copy
import functools
import threading
import types
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import Function, assert_same, mlp, optimize, reloaded, tiny_bert
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import intarsia
from intarsia.api.export import export_model
from intarsia.graph.assumptions import Settings, Watch
from intarsia.graph.copies import borrow
from intarsia.hf.conventions import TRANSFORMERS
from intarsia.placement.job import Job
from intarsia.placement.original import answer, working_copy

pytestmark = pytest.mark.filterwarnings("ignore::intarsia.FallbackWarning")
GAIN = 1.0
TAPPED = None


def tapped():
    def forward(m, x):
        m.body(x)
        return m.seen[-1] + 1

    return Function(forward, body=mlp(4, 8), seen=[])


def keep_in(seen, module, inputs, output):
    seen[:] = [output]


def by_closure(model):
    model.body[1].register_forward_hook(lambda *given: keep_in(model.seen, *given))


def by_default_argument(model):
    model.body[1].register_forward_hook(lambda m, x, y, seen=model.seen: keep_in(seen, m, x, y))


def by_partial_of_a_closure(model):
    model.body[1].register_forward_hook(functools.partial(lambda key, *given: keep_in(model.seen, *given), 0))


def by_builtin_method(model):
    assign = model.seen.__setitem__
    model.body[1].register_forward_hook(lambda m, x, y: assign(slice(None), [y]))


def by_patched_forward(model):
    usual = model.body[1].forward

    def forward(self, x):
        model.seen[:] = [usual(x)]
        return model.seen[0]

    model.body[1].forward = types.MethodType(forward, model.body[1])


TAPS = [by_closure, by_default_argument, by_partial_of_a_closure, by_builtin_method, by_patched_forward]


@pytest.mark.parametrize("tap", TAPS)
def test_a_hook_that_keeps_an_output_is_followed(tap):
    model, x, new = tapped(), torch.zeros(3, 4), torch.randn(3, 4)
    tap(model)
    model(x)
    (kept,) = model.seen
    fast = optimize(model, (x,), on="eager", budget_s=0.5)
    assert len(model.seen) == 1 and model.seen[0] is kept
    assert_same([fast(new), fast(new[:2])], [model(new), model(new[:2])])
    assert fast.stats["optimized_calls"] > 0


def test_a_hook_that_feeds_the_python_around_a_part_still_runs():
    def forward(m, x):
        m.body(x * x if x.sum() > 0 else x)
        return m.seen[-1]

    model, x = Function(forward, body=mlp(4, 8), seen=[]), torch.rand(3, 4)
    by_closure(model)
    fast = optimize(model, (x,), on="eager", budget_s=0.5)
    assert model.seen == []
    assert_same([fast(-x), fast(2 * x)], [model(-x), model(2 * x)])
    assert fast.stats["optimized_calls"] > 0 == fast.stats["fallbacks"]


def test_what_a_closure_keeps_of_its_first_input_is_not_frozen():
    kept = {}
    model = Function(lambda m, x: m.layer(x - kept.setdefault("mean", x.mean(0))), layer=nn.Linear(4, 4))
    fast = optimize(model, (torch.randn(3, 4),), on="eager", budget_s=0.5)
    assert not kept
    inputs = [torch.randn(3, 4) + 5, torch.randn(3, 4)]
    actual = list(map(fast, inputs))
    kept.clear()
    assert_same(actual, list(map(model, inputs)))


def through_a_global(model):
    return model.body[1].register_forward_hook(lambda *given: keep_in(TAPPED.seen, *given))


def by_a_global_hook(model):
    return register_module_forward_hook(
        lambda m, x, y: keep_in(model.seen, m, x, y) if m is model.body else None
    )


def by_a_global_hook_on_every_result(model):
    by_closure(model)
    return register_module_forward_hook(lambda m, x, y: y + 1 if isinstance(y, torch.Tensor) else None)


@pytest.mark.parametrize("called_before", [True, False])
@pytest.mark.parametrize("tap", [through_a_global, by_a_global_hook, by_a_global_hook_on_every_result])
def test_a_model_that_no_copy_stands_for_is_refused_and_left_alone(monkeypatch, tap, called_before):
    model, x = tapped(), torch.zeros(3, 4)
    monkeypatch.setitem(globals(), "TAPPED", model)
    with tap(model):
        if called_before:
            model(x)
        before = list(map(id, model.seen))
        with pytest.raises(intarsia.IntarsiaError, match="hook"):
            optimize(model, (x,), on="eager", budget_s=0.5)
    assert list(map(id, model.seen)) == before


def test_a_split_and_an_export_are_checked_against_the_model_too(monkeypatch, tmp_path):
    model, x = tapped(), torch.zeros(3, 4)
    monkeypatch.setitem(globals(), "TAPPED", model)
    through_a_global(model)
    model(x)
    with pytest.raises(intarsia.IntarsiaError, match="hook"):
        intarsia.optimize(model, (x,), devices=["cores:0"])
    with pytest.raises(intarsia.IntarsiaError, match="hook"):
        export_model(Job(model, [{"0": x}]), tmp_path / "m.onnx", False, 1e-3)
    assert not (tmp_path / "m.onnx").exists()


def test_what_a_hook_collects_for_the_user_is_left_alone():
    model, features = mlp(), []
    model[1].register_forward_hook(lambda m, x, y: features.append(y))
    assert not optimize(model, (torch.randn(2, 16),), on="eager", budget_s=0.5).plan.needs_model
    assert features == []


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_running_the_users_model_leaves_no_trace(mode):
    def forward(m, x):
        m.total.add_(1)
        m.layer.weight.data.mul_(2)
        m.layer.bias.data = m.layer.bias.data + 1
        m.history.append(float(x.sum()) + float(torch.rand(1, generator=m.random)))
        return m.layer(x) * m.total

    with mode():
        model, x = (
            Function(forward, layer=nn.Linear(4, 4), history=[], random=torch.Generator()),
            torch.rand(4),
        )
        model.register_buffer("total", torch.ones(1))
        untouched = copy.deepcopy(model)
    fast = optimize(model, (x,), on="eager", budget_s=0.5)
    assert_same(model.state_dict(), untouched.state_dict(), 0)
    assert model.history == [] and torch.equal(model.random.get_state(), untouched.random.get_state())
    with mode():
        assert_same([fast(x) for _ in range(3)], [untouched(x) for _ in range(3)])


def test_a_model_with_control_flow_operators_is_checked_too():
    model = Function(lambda m, x: m.layer(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))), layer=mlp())
    assert_same(optimize(model, (x := torch.rand(2, 16),), on="eager", budget_s=0.5)(-x), model(-x))


class Slotted:
    __slots__ = ("gain",)


class Tunable(nn.Module):
    shared_gain = 1.0

    def __init__(self):
        super().__init__()
        self.layers, self._gain, self.table = mlp(4, 8), 1.0, {"gains": [1.0]}
        self.muted, self.slotted, self.array = set(), Slotted(), np.ones(1)
        self.slotted.gain, self.masks, gain = 1.0, [torch.ones(4)], 1.0
        self.register_buffer("offset", torch.zeros(4))

        def set_gain(value):
            nonlocal gain
            gain = value

        self.set_gain, self.get_gain = set_gain, lambda: gain

    def forward(self, x):
        gains = [self._gain, *self.table["gains"], self.slotted.gain, self.shared_gain, self.get_gain()]
        gains += [GAIN, CONTEXT.get(), float(self.array[0]), 0.5 if "all" in self.muted else 1]
        return self.layers(x) * float(np.prod(gains)) * self.masks[0] + self.offset


CONTEXT = contextvars.ContextVar("gain", default=1.0)
CHANGES = {
    "a private attribute": lambda m, undo: setattr(m, "_gain", 2.0),
    "a list in a dict": lambda m, undo: m.table["gains"].append(2.0),
    "a set": lambda m, undo: m.muted.add("all"),
    "a slot": lambda m, undo: setattr(m.slotted, "gain", 2.0),
    "an array": lambda m, undo: m.array.fill(2),
    "a tensor in a list": lambda m, undo: m.masks[0].mul_(2),
    "a buffer": lambda m, undo: m.offset.add_(1),
    "a weight, in place": lambda m, undo: m.layers[2].weight.data[0].add_(1),
    "a weight's memory": lambda m, undo: setattr(m.layers[2].bias, "data", torch.ones(4)),
    "a submodule": lambda m, undo: m.layers.__setitem__(1, nn.Tanh()),
    "a submodule's class": lambda m, undo: setattr(m.layers[1], "__class__", nn.Tanh),
    "a patched forward": lambda m, undo: setattr(m.layers[1], "forward", torch.tanh),
    "a hook": lambda m, undo: m.register_forward_hook(lambda m, x, y: -y),
    "an inner hook": lambda m, undo: m.layers[0].register_forward_pre_hook(lambda m, x: -x[0]),
    "a global hook": lambda m, undo: undo.enter_context(
        register_module_forward_hook(lambda m, x, y: -y if isinstance(m, nn.GELU) else None)
    ),
    "a closure": lambda m, undo: (m.set_gain(2.0), undo.callback(m.set_gain, 1.0)),
    "a global": lambda m, undo: (globals().update(GAIN=2.0), undo.callback(globals().update, GAIN=1.0)),
    "a context variable": lambda m, undo: undo.callback(CONTEXT.reset, CONTEXT.set(2.0)),
    "a class attribute": lambda m, undo: (
        setattr(Tunable, "shared_gain", 2.0),
        undo.callback(setattr, Tunable, "shared_gain", 1.0),
    ),
}


def changes_its_child(m, x, change):
    with contextlib.ExitStack() as undo:
        if change:
            CHANGES[change](m.child, undo)
        return m.child(x * x if x.sum() > 0 else x)


@pytest.fixture(scope="module")
def in_parts(tmp_path_factory):
    model, path = (
        Function(changes_its_child, child=Tunable()),
        tmp_path_factory.mktemp("parts") / "m.intarsia",
    )
    optimize(model, (torch.rand(3, 4), ""), on="eager", budget_s=0.5).save(path)
    return model, path


@pytest.mark.parametrize("change", CHANGES)
def test_a_part_follows_any_change_to_what_it_read(in_parts, change):
    (model, path), x = in_parts, torch.rand(3, 4)
    fast, reference = intarsia.load(path, model=model), copy.deepcopy(model)
    assert_same(fast(x, ""), reference(x, ""))
    assert_same(fast(x, change), reference(x, change))
    assert fast.stats == {"optimized_calls": 1, "fallbacks": 1}


@pytest.mark.parametrize(
    "change", ["a private attribute", "a list in a dict", "a submodule", "an inner hook"]
)
def test_a_part_is_not_used_for_a_model_that_differs_on_loading(in_parts, change):
    other, x = copy.deepcopy(in_parts[0]), torch.rand(3, 4)
    CHANGES[change](other.child, None)
    assert_same(intarsia.load(in_parts[1], model=other)(x, ""), other(x, ""))


def test_a_part_that_leaves_a_private_attribute_stays_in_python():
    def stash(m, x):
        m._kept = x * 2
        return m.layer(x)

    child = Function(stash, layer=nn.Linear(4, 4), _kept=None)
    model = Function(lambda m, x: m.child(x * x if x.sum() > 0 else x) + m.child._kept, child=child)
    assert_same(optimize(model, (x := torch.rand(3, 4),), on="eager", budget_s=0.5)(-x), model(-x))


def test_a_transformers_model_inside_another_is_still_optimized_after_loading(tmp_path):
    def forward(m, ids):
        return m.bert(ids if ids.sum() > 9 else ids + 1).last_hidden_state

    model, ids = Function(forward, bert=tiny_bert(layers=1)), torch.randint(100, (1, 5))
    loaded = reloaded(optimize(model, (ids,), on="eager", budget_s=0.5), tmp_path, model=model)
    assert_same(loaded(ids), model(ids))
    assert loaded.stats == {"optimized_calls": 1, "fallbacks": 0}


def test_an_unchanged_part_is_neither_walked_nor_read_again(monkeypatch):
    module = Tunable()
    watch = Watch(module, Settings(module, ()).portable(), ())
    module(torch.rand(3, 4))
    borrow(module.layers)
    monkeypatch.setattr("intarsia.graph.assumptions.Reach", None)
    monkeypatch.setattr("intarsia.graph.fingerprints._hash", None)
    assert watch.change() is None


def test_an_artifact_holds_no_text_of_the_models(tmp_path):
    child = Function(lambda m, x: m.layer(x), layer=nn.Linear(4, 4), _token="open sesame")
    model = Function(lambda m, x: m.child(x * x if x.sum() > 0 else x), child=child)
    assert reloaded(
        optimize(model, (torch.rand(4),), on="eager", budget_s=0.5), tmp_path, model=model
    ).plan.pieces
    assert b"sesame" not in (tmp_path / "model.intarsia").read_bytes()


def test_an_adapter_is_switched_rescaled_and_merged():
    import peft
    from peft.helpers import rescale_adapter_scale

    def forward(m, x, task):
        if task == 3:
            m.net.merge_adapter()
        halved = functools.partial(rescale_adapter_scale, m.net, 0.5)
        with {1: m.net.disable_adapter, 2: halved}.get(int(task), contextlib.nullcontext)():
            return m.net(x)

    base = nn.Sequential(OrderedDict(up=nn.Linear(8, 16), act=nn.ReLU(), down=nn.Linear(16, 4)))
    config = peft.LoraConfig(r=2, target_modules=["up", "down"], init_lora_weights=False)
    model, x = Function(forward, net=peft.get_peft_model(base, config)), torch.randn(3, 8)
    reference, tasks = copy.deepcopy(model), torch.tensor([0, 1, 0, 2, 0, 3, 0])
    fast = optimize(model, (x, tasks[0]), samples=[(x, tasks[5])], on="eager", budget_s=0.5)
    assert_same(model.state_dict(), reference.state_dict(), 0)
    assert_same([fast(x, task) for task in tasks], [reference(x, task) for task in tasks])
    assert fast.stats == {"optimized_calls": 3, "fallbacks": 4}


def in_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


@pytest.fixture
def beside_a_thread():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    yield
    stop.set()
    thread.join()


class App:
    def __init__(self):
        self.model, self.scale, self.jobs, self.seen, self.array = mlp(), 2.0, [], [], np.zeros(2)
        self.state = {"queue": [], "outputs": []}
        self.model[0].register_forward_hook(self.read)
        self.model[1].register_forward_hook(self.record)

    def read(self, module, inputs, output):
        output = output * self.scale + self.array[0]
        output += len(self.jobs)
        return output

    def record(self, module, inputs, output):
        self.seen.append(output)
        outputs = self.state["outputs"]
        outputs.append(output + len(self.state["queue"]))
        self.last = output

    def work(self):
        self.jobs.append(1)
        self.state["queue"].append(2)
        self.scale, self.done, self.array[1] = 3.0, True, 4


def test_another_threads_work_is_kept_and_the_models_is_undone(beside_a_thread):
    app, x = App(), torch.randn(2, 16)
    # The copy shares the app, as it does with any hook that is a closure.
    app.__deepcopy__ = lambda memo: app
    with working_copy(Job(app.model, [{"input": x}]), borrow) as model:
        model(x)
        assert app.seen
        in_another_thread(app.work)
    assert (app.jobs, app.scale, app.done, app.array[1]) == ([1], 3.0, True, 4)
    assert app.state == {"queue": [2], "outputs": []} and app.seen == [] and not hasattr(app, "last")


def test_beside_a_thread_the_model_still_leaves_no_trace(beside_a_thread):
    test_running_the_users_model_leaves_no_trace(contextlib.nullcontext)
    test_what_a_closure_keeps_of_its_first_input_is_not_frozen()
    test_what_a_hook_collects_for_the_user_is_left_alone()
    for tap in TAPS:
        tap(model := tapped())
        answer(model, {"0": torch.zeros(3, 4)}, TRANSFORMERS)
        assert model.seen == []


def test_a_train_method_may_return_nothing():
    class Frozen(nn.Linear):
        def train(self, mode=True):
            super().train(mode)

    model, x = Frozen(4, 4), torch.randn(2, 4)
    with working_copy(Job(model, [{"input": x}]), borrow) as copied:
        assert not copied.training and torch.equal(copied(x), model(x))
    assert model.training


def test_a_hook_may_reach_a_data_loaders_iterator():
    runner = types.SimpleNamespace(scale=2.0, batches=iter(torch.utils.data.DataLoader(range(3))))
    model, x = mlp(), torch.randn(2, 16)
    model[0].register_forward_hook(lambda m, x, y: y * runner.scale if runner.batches else y)
    assert_same(answer(model, {"input": x}, TRANSFORMERS)[0], [model(x)])
    assert list(map(int, runner.batches)) == [0, 1, 2]


ROWS = [[row] for row in range(1000)]


class Tagger(nn.Module):
    def __init__(self, words=1000):
        super().__init__()
        self.layer, self.array = nn.Linear(4, 4), np.zeros(10**5)
        self.vocabulary = {f"secret{index}": index for index in range(words)}

    def forward(self, x):
        return self.layer(x)

    def fit(self):
        return ROWS, self.vocabulary, self.array


class ThroughAMethod(Tagger):
    def __getitem__(self, word):
        return self.vocabulary[word]

    def forward(self, x):
        return self.layer(x) * self["secret1"]


class ByComputedName(Tagger):
    def forward(self, x, start="vocab"):
        return self.layer(x) * getattr(self, f"{start}ulary")["secret1"]


class ByAnImportedFunction(Tagger):
    def forward(self, x):
        from test_python_state import look_up

        return self.layer(x) * look_up(self)


def look_up(tagger):
    return tagger.vocabulary["secret1"]


class WithAnOption(Tagger):
    def forward(self, x):
        return self.layer(x) * getattr(self.layer, "gain", 1)


@pytest.mark.parametrize("kind", [Tagger, WithAnOption])
def test_data_that_no_call_can_name_is_not_checked(kind):
    assert Settings(kind(), ()).size < 200


@pytest.mark.parametrize("words", [3, 1000])
@pytest.mark.parametrize("kind", [ThroughAMethod, ByComputedName, ByAnImportedFunction])
def test_data_that_a_call_reads_is_checked_but_not_stored(kind, words):
    module = kind(words)
    assumes = Settings(module, ()).portable()
    assert "secret" not in repr(assumes) and len(assumes) < 50
    watch = Watch(module, assumes, ())
    assert watch.change() is None and Watch(kind(words), assumes, ()).change() is None
    module.vocabulary["secret1"] = 7
    assert "vocabulary" in watch.change() and "vocabulary" in Watch(module, assumes, ()).change()


def test_a_part_that_costs_more_to_check_than_to_run_stays_in_python():
    child = Function(lambda m, x: m.layer(x) + m.array[0], layer=nn.Linear(4, 4), array=np.ones(4 * 10**6))
    model, x = Function(lambda m, x: m.child(x * x if x.sum() > 0 else x), child=child), torch.rand(4)
    fast = optimize(model, (x,), on="eager", budget_s=0.5)
    assert any(note.startswith("child stays in Python, because checking") for note in fast.plan.notes)
    assert_same(fast(x), model(x))
