"""The backward of attention, as a node of a graph."""

from __future__ import annotations

from attncc.core.options import DIFFERENTIABLE
from attncc.dialects.core.op import Attr
from attncc.dialects.core.types import FLOAT_BITS, dtype_name
from attncc.dialects.core.values import Val

from .attention import AttentionOp, element_of_output, output_shapes
from .mods import ReadOp
from .sdpa import SdpaOp
from .tensors import Dim, graph_tensor_type, shape_of

SAVED = ("d_o", "o", "lse", "d_lse")  # inputs that come from the forward and its loss; d_lse may be absent


def is_capture(name: str) -> bool:
    return name.startswith("capture") and name.removeprefix("capture").isdecimal()


class GradientsOp(AttentionOp):
    """Output "dX" is the gradient of X, with its shape, and its type or f32. X is q, k, v, or an extra input.

    The gradient of a narrow k or v is that of its widened values, and so has the type of q.
    With `unordered` (`deterministic=False`) it may use atomic adds, so its last bits may differ from run to run.
    """

    unordered = Attr[bool](bool, False)

    def source_of(self, output: str) -> Val:
        return ({"q": self.q, "k": self.k, "v": self.v} | self.tensors)[output.removeprefix("d")]

    def shape_of_output(self, output: str) -> tuple[Dim, ...]:
        return shape_of(self.source_of(output))

    def verify_outputs(self) -> None:
        self.require(not (self.unordered and self.deterministic), "cannot be both deterministic and unordered")
        bits = FLOAT_BITS[self.q.element]
        self.require(bits >= 16, f"q has type {dtype_name(self.q.element)}; the backward takes f64, f32, f16 or bf16")
        shapes = output_shapes(self.stored_shapes)
        for name in SAVED:
            self.require(name in self.inputs or name == "d_lse", f"needs the input {name}")
            if (x := self.tensors.get(name)) is not None:
                shape = shapes[name.removeprefix("d_")]
                as_column = name.endswith("lse") and len(shape) == 3 and shape_of(x) == (*shape, 1)  # as cuDNN has it
                self.require(shape_of(x) == shape or as_column, f"{name} has shape {shape_of(x)}; it must be {shape}")
                self.require(x.is_float, f"{name} has type {dtype_name(x.element)}; it must be a float type")
        lse, wanted = self.tensors["lse"].element, element_of_output("lse", self.q.element)
        self.require(FLOAT_BITS[lse] >= FLOAT_BITS[wanted], f"lse has type {lse}; it must be {wanted}, as it was given")
        sources = ["q", "k", "v", *(name for name in self.inputs if name in DIFFERENTIABLE or is_capture(name))]
        allowed = [f"d{name}" for name in sources]
        for output, result in zip(self.outputs, self.results, strict=True):
            self.require(output in allowed, f"has the output {output!r}; it gives {', '.join(allowed)}")
            like = self.q if output in ("dk", "dv") else self.source_of(output)
            expected = graph_tensor_type(self.shape_of_output(output), like.element)
            unrounded = result.element == "f32" and result.shape == self.source_of(output).shape
            self.require(
                unrounded or result.type == expected, f"{output} has type {result.type}; it must be {expected}"
            )


class SdpaBackwardOp(GradientsOp, SdpaOp):
    """It takes the forward's options. Input "captureN" is the N-th float tensor that score_mod reads, from 0."""

    NAME = "attn.sdpa_backward"

    @property
    def options(self) -> dict[str, Val]:
        return {name: x for name, x in self.tensors.items() if name not in SAVED and not is_capture(name)}

    @property
    def captures(self) -> list[Val]:
        """The float tensors that score_mod reads, in order of first use."""
        reads = ReadOp.all_in(self.score_mod) if self.score_mod is not None else []
        return list(dict.fromkeys(read.tensor for read in reads if read.tensor.is_float))

    def verify(self) -> None:
        super().verify()
        listed = {name: x for name, x in self.tensors.items() if is_capture(name)}
        expected = {f"capture{n}": x for n, x in enumerate(self.captures)}
        self.require(listed == expected, "its inputs capture0, capture1, ... must be the float tensors of score_mod")
