"""For calls with any options, a guarded trace plans what the general path does. No kernel is built or run."""

from dataclasses import astuple

import numpy as np
import pytest
from fuzz.options import small_case

import attncc
from attncc.compiler.builder import Builder
from attncc.frontend import call_cache
from attncc.frontend.attention import _kernel_for
from attncc.runtime.iree_launch import CpuLauncher
from attncc.runtime.plan import Argument, Binding, Plan
from attncc.runtime.replay import trace_with_guards


class Caught(Exception):
    pass


def launcher_that_takes_everything(built, target, device):
    signature, variant = built
    arguments = [Argument("dim", 32, name) for name in signature.dims]
    arguments += [Argument("value", 64, x.name) for x in signature.tensors if x.by_value]
    arguments += [Argument("stride", 64, x.name, n) for x in signature.in_memory for n in range(len(x.shape))]
    buffers = tuple(Binding(x.output, x.name) for x in signature.in_memory)
    launcher = object.__new__(CpuLauncher)
    launcher.plan = Plan(buffers, tuple(arguments), (("constant", 64, 0),), (), 0)
    launcher.processors, launcher.variant = 1, variant
    return launcher


@pytest.fixture
def planner_of(monkeypatch):
    def catch(bind, call, request, code, key, addresses):
        raise Caught(call_cache._Planner(bind, call, request, code))

    def planner_of(call):
        with pytest.raises(Caught) as caught:
            call()
        return caught.value.args[0]

    monkeypatch.setattr(call_cache, "_on_miss", catch)
    monkeypatch.setattr(Builder, "binary", lambda self, variant: (self.signature, variant))
    monkeypatch.setattr(attncc.frontend.kernel, "load_launcher", launcher_that_takes_everything)
    call_cache.clear_call_cache()
    yield planner_of
    _kernel_for.cache_clear()


def outcome(function, *arguments):
    try:
        found = function(*arguments)
    except attncc.Error as error:
        return str(error)
    if found is None:
        return None
    (call,) = found
    launch = call.launcher and (call.launcher.variant, astuple(call.sized))
    return id(call.signature), call.new, launch, call.spans, [astuple(x) for x in call.given]


@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled(8)
def test_other_numbers_get_the_general_paths_plan_or_none(planner_of, seed):
    planner = planner_of(small_case(seed, "forward").attention if seed % 3 else small_case(seed, "backward").backward)
    numbers, rng = planner.numbers, np.random.default_rng(seed)
    replay = trace_with_guards(planner.plan, numbers)
    assert outcome(replay, *numbers) == outcome(planner.plan, numbers)
    places = [n for n, x in enumerate(numbers) if type(x) is int]
    for _ in range(200):
        chosen = rng.choice(places)
        old = numbers[chosen]
        new = int(rng.choice([0, 1, 2, 16, 65, 513, 2**31])) if rng.random() < 0.3 else old + int(rng.integers(-2, 17))
        changed = [chosen] if rng.random() < 0.3 else [n for n in places if numbers[n] == old]
        others = [new if n in changed else x for n, x in enumerate(numbers)]
        if (found := outcome(replay, *others)) is not None:
            assert found == outcome(planner.plan, others), others
