"""The table of options, and what reads it."""

import inspect
import pkgutil
import subprocess
import sys
from typing import Unpack, get_type_hints

import numpy as np
import pytest

import attncc
from attncc.core.options import KEYWORDS, OPTIONS, AttentionOptions
from attncc.dialects.flash import SIGNATURES

FUNCTIONS = [":attention", ":attention_backward", ":Graph.sdpa", ":Graph.sdpa_backward", ".torch:attention"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_type_checkers_and_help_see_every_keyword(name):
    if "torch" in name:
        pytest.importorskip("torch")
    function = pkgutil.resolve_name(f"attncc{name}")
    assert get_type_hints(function)["options"] == Unpack[AttentionOptions]
    parameters = inspect.signature(function).parameters
    assert all(parameters[keyword].kind is inspect.Parameter.KEYWORD_ONLY for keyword in KEYWORDS)
    assert parameters["deterministic"].default == "auto"
    assert not hasattr(function, "__wrapped__")


def test_the_defaults_that_help_shows_change_nothing():
    q = np.random.default_rng(0).standard_normal((1, 2, 5, 8), np.float32)
    parameters = inspect.signature(attncc.attention).parameters
    defaults = {name: parameters[name].default for name in KEYWORDS}
    np.testing.assert_array_equal(attncc.attention(q, q, q, **defaults), attncc.attention(q, q, q))


def test_each_option_names_a_hook_that_exists():
    assert {option.hook for option in OPTIONS.values()} <= {"", *SIGNATURES}


def backward_text(**options):
    graph = attncc.Graph()
    q, lse = graph.tensor("q", (1, 1, 4, 8)), graph.tensor("lse", (1, 1, 4))
    graph.sdpa_backward(q, q, q, q, q, lse, **options)
    return graph.to_mlir(locations=False)


def test_deterministic_has_three_values():
    auto, on, off = (backward_text(deterministic=x) for x in ("auto", True, False))
    assert auto == backward_text() == backward_text(deterministic=None)
    assert [("deterministic" in x, "unordered" in x) for x in (auto, on, off)] == [(0, 0), (1, 0), (0, 1)]
    with pytest.raises(attncc.Error, match="deterministic was 'yes'; it must be True, False or 'auto'"):
        backward_text(deterministic="yes")


@pytest.mark.parametrize(("given", "asked"), [("auto", False), (None, False), (False, False), (True, True)])
def test_pytorch_asks_for_a_deterministic_backward_only_when_told(given, asked, monkeypatch):
    torch = pytest.importorskip("torch")
    launching, seen = pkgutil.resolve_name("attncc.torch.launching"), []

    def gradients(d_out, q, k, v, out, lse, d_lse, options, *others):
        seen.append(options["deterministic"])
        return {"dq": q, "dk": k, "dv": v}

    monkeypatch.setattr(launching, "gradients", gradients)
    q = torch.ones(1, 2, 5, 8, requires_grad=True)
    attncc.attention(q, q, q, deterministic=given).sum().backward()
    assert seen == [asked]


def test_the_table_needs_no_compiler():
    code = "import sys, attncc.core.options, attncc.runtime.scalars; assert 'iree.compiler' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
