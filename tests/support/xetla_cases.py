"""XeTLA's cases as pytest's parameters, and the check that they share."""

from dataclasses import replace

import numpy as np
import pytest

import attncc
from attncc.bench.cases import XETLA, modulo_11, random_fill
from attncc.bench.sample import Sample
from attncc.compiler.builder import target_info
from attncc.runtime.launchers import check_device
from attncc.targets import find_target

SMALL = [case for case in XETLA if case.keys <= 34]
SMALL_BATCHED = [replace(case, batch=2) for case in SMALL]  # at B=1, the two orders of storage coincide
FILLS = {"random": None, "modulo11": modulo_11}


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: str(case).replace(" ", "-"))


def require(target):
    try:
        check_device(target_info(find_target(target)))
    except attncc.Error as error:
        pytest.skip(f"{target} does not run here: {error}")


def inputs_of(case, fill):
    return case.inputs(random_fill(case.dtype), FILLS[fill])


def poisoned_outputs(case):
    return case.outputs(lambda shape: np.full(shape, np.nan, np.float16), None)


def assert_right(case, inputs, outputs):
    """Every element is written. Every head of a small case is checked, and a sample of a large one's."""
    assert np.isfinite(outputs["o"]).all()
    measured = Sample(case, inputs).check(outputs)["o"]
    assert measured.passes, measured


def check_on_host_arrays(case, fill, target):
    inputs, outputs = inputs_of(case, fill), poisoned_outputs(case)
    attncc.compile(case.graph(), target, lazy=True).execute(inputs | outputs)
    assert_right(case, inputs, outputs)
