"""`attncc.Graph`: builds the graph dialect, and reads it back. The IR is the only record of a graph."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from typing import Any, Unpack

from iree.compiler import ir

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError, FormatError, IRError, TraceError
from attncc.core.labels import check_label
from attncc.core.options import DIFFERENTIABLE, LENGTHS, MODS, NODE_OPTIONS, OPTIONS, AttentionOptions, shows_options
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.types import ir_context, to_attribute
from attncc.dialects.core.values import Val
from attncc.dialects.graph import FORMAT_VERSION, FORMAT_VERSION_ATTRIBUTE, Dim, GraphOp, NodeOp, SdpaOp, shape_of
from attncc.dialects.graph.attention import OUTPUTS, element_of_output
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.dialects.graph.nodes import ArrayOp, MatmulOp, SoftmaxOp, TransposeOp, common_float
from attncc.dialects.graph.tensors import BoundOp, OutputOp, Shapes, TensorOp, graph_tensor_type, remembering_shapes
from attncc.dialects.module import to_text
from attncc.runtime.arrays import dense_strides, is_torch
from attncc.runtime.paths import without_folders
from attncc.runtime.process import process_lock
from attncc.runtime.saved import to_copy

from . import saved
from .block_masks import ModMask
from .mlir_text import naming
from .options import ParsedOptions, parse_options
from .pointwise import build_pointwise
from .regions import emit_region
from .source_sites import user_site
from .tensors import Gradients, GraphValue, Node, Operation, Result, SdpaResults, Tensor, check_dims, check_i64, node_of
from .traced import Captured
from .tracer import Mod, trace

_Reads = list[tuple[Mod, dict[Any, Val]]]  # each mod, with the input behind each of its reads


@contextmanager
def _in_context() -> Iterator[None]:
    with process_lock(ir_context), ir_context():  # another thread may be compiling, and MLIR's context has no locks
        yield


def require_backward(mods: Sequence[Mod]) -> None:
    for mod in mods:
        if mod.no_backward and mod.option == "score_mod":
            raise TraceError(mod.no_backward)


class Graph:
    """Attention with named tensors, to be compiled once and run many times.

    `captured` holds the arrays that mods read, by the name of the input that stands for each. `attncc.compile` and
    `attncc.reference` bind them unless told otherwise; they are not saved.
    """

    def __init__(self, name: str = "attention", io_dtype: object = "f32") -> None:
        dtype = dtypes.canonical(io_dtype, "io_dtype")
        if dtype not in dtypes.FLOATS:
            raise ArgumentTypeError(f"io_dtype was {dtype}; it must be one of {', '.join(dtypes.FLOATS)}")
        name = check_label("name", name)
        with _in_context(), user_site().location():
            module = ir.Module.create()
            module.operation.attributes[FORMAT_VERSION_ATTRIBUTE] = to_attribute(FORMAT_VERSION)
            with ir.InsertionPoint(module.body):
                GraphOp.create(name=name, io_dtype=dtype).add_block("body")
            self._adopt(module)

    def _adopt(self, module: ir.Module) -> None:
        self._module = module
        self._op = GraphOp(ops_of(module.body)[0])
        self._captures: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        self._shapes: Shapes = {}
        self._index()

    def _index(self) -> None:
        """Caches shapes and taken names, so that adding an op need not walk the whole graph."""
        self._shapes.clear()
        self._taken: dict[object, str] = {}
        bound = BoundOp.all_in(self._op.body)
        with remembering_shapes(self._shapes):
            for node in NodeOp.all_in(self._op.body):  # in order, so that none recurses far
                for result in node.results:
                    shape_of(result)
            self._tensors |= {op.name: Tensor(op, self) for op in bound if op.name not in self._tensors}
        for op in bound:
            self._op.claim(op, self._taken)
        self._output_count = sum(isinstance(op, OutputOp) for op in bound)

    @property
    def name(self) -> str:
        return self._op.name

    @property
    def io_dtype(self) -> str:
        return self._op.io_dtype

    @property
    def captured(self) -> dict[str, Any]:
        return {name: x.detach() if is_torch(x) else x for name, x in self._captures.items()}

    @property
    def tensors(self) -> list[Tensor]:
        """The inputs, then the outputs."""
        return sorted(self._tensors.values(), key=lambda tensor: tensor.is_output)

    @property
    def nodes(self) -> list[Node | Operation]:
        with remembering_shapes(self._shapes):
            return [node_of(op, self._tensors, self) for op in NodeOp.all_in(self._op.body)]

    def tensor(
        self,
        name: str,
        shape: Sequence[Dim],
        *,
        uid: int | None = None,
        strides: Sequence[Dim] | None = None,
        dtype: object = None,
    ) -> Tensor:
        """Declares an input. Without `strides`, a static shape is dense and a symbolic one takes any strides."""
        dims = check_dims(f"the shape of {check_label('name', name)}", shape)
        dtype = self.io_dtype if dtype is None else dtypes.canonical(dtype, f"the dtype of {name}")
        with self._building():
            return self._declare(dims, dtype, **self._binding(name, dims, uid, strides))

    @shows_options
    def sdpa(self, q: GraphValue, k: GraphValue, v: GraphValue, **options: Unpack[AttentionOptions]) -> SdpaResults:
        """Adds an attention node. Its mods are traced now."""
        parsed = parse_options(options)
        return self._add_sdpa({"q": q, "k": k, "v": v}, parsed, self._trace(q, parsed))

    @shows_options
    def sdpa_backward(
        self,
        d_o: GraphValue,
        q: GraphValue,
        k: GraphValue,
        v: GraphValue,
        o: GraphValue,
        lse: GraphValue,
        d_lse: GraphValue | None = None,
        **options: Unpack[AttentionOptions],
    ) -> Gradients[Result]:
        """Adds the backward of the node that has these options. `o` and `lse` hold its results."""
        parsed = parse_options(options)
        main = {"q": q, "k": k, "v": v, "d_o": d_o, "o": o, "lse": lse} | ({} if d_lse is None else {"d_lse": d_lse})
        require_backward(mods := self._trace(q, parsed))
        return Gradients.from_names(self._add_sdpa_backward(main, parsed, mods))

    def matmul(self, a: GraphValue, b: GraphValue) -> Result:
        """`a @ b` over the last two axes. The others broadcast."""
        return self._add_array_node(MatmulOp, a=a, b=b)

    def softmax(self, x: GraphValue) -> Result:
        """Over the last axis. A row of minus infinity gives zeros."""
        return self._add_array_node(SoftmaxOp, x=x)

    def transpose(self, x: GraphValue) -> Result:
        """Swaps the last two axes."""
        return self._add_array_node(TransposeOp, x=x)

    def output(
        self, result: GraphValue, name: str, *, uid: int | None = None, strides: Sequence[Dim] | None = None
    ) -> Tensor:
        """Marks `result` as an output, and says how it is stored. Only what outputs need is computed."""
        if not isinstance(result, GraphValue) or isinstance(result, Tensor) or result._graph is not self:
            raise ArgumentTypeError(f"output was given {result!r:.80}; it takes a result of this graph, such as .o")
        is_statistic = isinstance(result, Result) and result.name in OUTPUTS[1:]
        if is_statistic and len(result.shape) in (1, 3) and isinstance(strides, tuple | list):
            strides = strides[: len(result.shape)] if len(strides) == 4 else strides  # cuDNN's shapes end in 1s
        binding = self._binding(check_label("name", name), result.shape, uid, strides)
        with self._building(), ir.InsertionPoint(self._op.body):
            return self._register(OutputOp.create([result._value], **binding))

    def to_mlir(self, *, locations: bool = True) -> str:
        """The saved form. `locations` keeps the file's name, line and column of the Python that made each op."""
        with _in_context():
            return without_folders(to_text(self._module, locations=locations))

    @classmethod
    def from_mlir(cls, text: str) -> Graph:
        graph = cls.__new__(cls)
        with _in_context():
            graph._adopt(saved.parse_graph(text))
        return graph

    def save(self, path: str | os.PathLike[str]) -> None:
        saved.write_text(path, self.to_mlir())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Graph:
        try:
            return cls.from_mlir(saved.read_text(path))
        except FormatError as error:
            raise FormatError(f"{path}: {naming(path, error)}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph.from_mlir, (self.to_mlir(),), {"_captures": to_copy(self._captures)}

    def __repr__(self) -> str:
        return f"<attncc.Graph {self.name!r} with tensors {', '.join(x.name for x in self.tensors)}>"

    @contextmanager
    def _building(self) -> Iterator[None]:
        """A transaction: new ops get the user's source location, and an error rolls the graph back."""
        with _in_context(), user_site().location(), remembering_shapes(self._shapes):
            parts, tensors, captures = len(self._op.body.operations), len(self._tensors), len(self._captures)
            try:
                yield
                if len(self._op.body.operations) > saved.MAX_PARTS:
                    raise ArgumentError(f"a graph may have up to {saved.MAX_PARTS} tensors and nodes")
            except BaseException as error:
                self._roll_back(parts - tensors, tensors, captures)
                if isinstance(error, IRError):
                    raise ArgumentError(*error.args) from None
                raise

    def _roll_back(self, nodes: int, tensors: int, captures: int) -> None:
        self._tensors = dict(islice(self._tensors.items(), tensors))
        self._captures = dict(islice(self._captures.items(), captures))
        kept = {tensor._op.operation for tensor in self._tensors.values()}
        kept.update(node.operation for node in NodeOp.all_in(self._op.body)[:nodes])
        for operation in reversed(ops_of(self._op.body)):
            if operation not in kept:
                operation.erase()
        self._index()

    def _after_inputs(self) -> ir.InsertionPoint:
        return self._at(len(self._tensors) - self._output_count)

    def _after_nodes(self) -> ir.InsertionPoint:
        return self._at(len(self._op.body.operations) - self._output_count)

    def _at(self, position: int) -> ir.InsertionPoint:
        body = self._op.body
        return ir.InsertionPoint(body.operations[position] if position < len(body.operations) else body)

    def _apply(self, name: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Result:
        """Adds the node for an operator, a method, or a NumPy or PyTorch function on graph tensors."""
        if name == "matmul" and len(operands) == 2 and not keywords:
            return self.matmul(*operands)
        with self._building(), self._after_nodes():
            return self._verified(build_pointwise(name, operands, keywords, self._operand, self.io_dtype))

    def _add_array_node(self, kind: type[ArrayOp], **given: object) -> Result:
        with self._building(), self._after_nodes():
            inputs = [self._operand(argument, x) for argument, x in given.items()]
            floats = (x.element for x in inputs if x.is_float)
            element = inputs[0].element if kind is TransposeOp else common_float(floats)
            return self._verified(kind.build(inputs, element))

    def _verified(self, op: ArrayOp) -> Result:
        op.verify()
        return Result.of(op.result, self)

    def _operand(self, argument: str, x: object) -> Val:
        return self._source(argument, x.array) if isinstance(x, Captured) else self._input(argument, x)

    def _binding(self, name: str, shape: Sequence[Dim], uid: object, strides: object) -> dict[str, Any]:
        argument = f"the strides of {name}"
        sizes = [size for size in shape if isinstance(size, int)]
        if strides is None and len(sizes) == len(shape):
            strides = dense_strides(sizes)
        return {
            "name": name,
            "uid": None if uid is None else check_i64(f"the uid of {name}", uid),
            "strides": None if strides is None else check_dims(argument, strides),
        }

    def _register(self, op: BoundOp) -> Tensor:
        op.verify()
        self._op.claim(op, self._taken)
        self._output_count += isinstance(op, OutputOp)
        tensor = self._tensors[op.name] = Tensor(op, self)
        return tensor

    def _declare(self, shape: Sequence[Dim], dtype: str, **attributes: Any) -> Tensor:
        with self._after_inputs():
            type = graph_tensor_type(shape, dtypes.MLIR[dtype])
            return self._register(TensorOp.create([], [type], shape=shape, **attributes))

    def _declare_value(self, name: str, dtype: str) -> Tensor:
        """Declares an input that is bound to a Python number and passed as a launch argument."""
        with self._building():
            return self._declare((), dtype, name=name, by_value=True)

    def _check_input(self, argument: str, x: object) -> None:
        if not isinstance(x, GraphValue):
            capture = ", or attncc.capture(array)" if argument in NODE_OPTIONS else ""
            raise ArgumentTypeError(
                f"{argument} was {type(x).__name__}; it must be a tensor from Graph.tensor, or a node's result{capture}"
            )
        if x._graph is not self or (isinstance(x, Tensor) and x.is_output):
            raise ArgumentError(f"{argument} was {x!r}; it must be an input of this graph, or a result of its nodes")

    def _input(self, argument: str, x: object) -> Val:
        self._check_input(argument, x)
        assert isinstance(x, GraphValue)
        return x._value

    def _source(self, argument: str, x: Any) -> Val:
        """The value of a graph tensor, or the input declared for a captured array. A capture may have any strides."""
        if isinstance(x, GraphValue):
            return self._input(argument, x)
        name = next((name for name, array in self._captures.items() if array is x), None)
        if name is None:
            name = next(name for n in count(len(self._captures)) if (name := f"capture{n}") not in self._tensors)
            self._declare(check_dims("a captured array's shape", tuple(x.shape)), dtypes.canonical(x.dtype), name=name)
            self._captures[name] = x
        return self._tensors[name]._op.tensor

    def _trace(self, q: GraphValue, parsed: ParsedOptions) -> list[Mod]:
        self._check_input("q", q)
        lengths = [name for name in LENGTHS if getattr(parsed, name) is not None]
        if len(sides := {name.rpartition("_")[2] for name in lengths}) == 1:
            other = "kv" if "q" in sides else "q"
            raise ArgumentError(
                f"{lengths[0]} is given without seq_len_{other} or cu_seq_len_{other}; "
                "a graph takes both sides or neither"
            )
        functions = {name: getattr(parsed, name) for name in MODS}
        return [trace(name, f, parsed.accumulator(q.dtype)) for name, f in functions.items() if f is not None]

    def _add_sdpa(self, main: Mapping[str, GraphValue], options: ParsedOptions, mods: Sequence[Mod]) -> SdpaResults:
        with self._building():
            inputs, attributes, reads = self._node_fields(main, options, mods)
            with self._after_nodes():
                # The results' shapes can be inferred only from verified inputs.
                bare = SdpaOp.create(list(inputs.values()), inputs=list(inputs)[3:] or None, outputs=[])
                bare.verify_inputs()
                shapes = {name: bare.shape_of_output(name) for name in OUTPUTS}
                bare.operation.erase()
            elements = {name: element_of_output(name, inputs["q"].element) for name in OUTPUTS}
            elements["o"] = dtypes.MLIR[options.out_dtype or main["q"].dtype]
            types = {name: graph_tensor_type(shapes[name], elements[name]) for name in OUTPUTS}
            return SdpaResults(**self._add_node(SdpaOp, inputs, types, attributes, reads, options))

    def _add_sdpa_backward(
        self, main: Mapping[str, GraphValue], options: ParsedOptions, mods: Sequence[Mod], unrounded: bool = False
    ) -> dict[str, Result]:
        with self._building():
            inputs, attributes, reads = self._node_fields(main, options, mods)
            if options.out_dtype not in (None, main["o"].dtype):
                raise ArgumentError(f"out_dtype was {options.out_dtype}; it must be that of o, {main['o'].dtype}")
            trainable = (
                x for mod, tensors in reads if mod.option == "score_mod" for x in tensors.values() if x.is_float
            )
            captures = {f"capture{n}": x for n, x in enumerate(dict.fromkeys(trainable))}
            sources = {name: inputs[name] for name in ("q", "k", "v", *DIFFERENTIABLE) if name in inputs} | captures
            elements = {name: (inputs["q"] if name in ("k", "v") else x).element for name, x in sources.items()}
            types = {
                f"d{name}": graph_tensor_type(shape_of(sources[name]), "f32" if unrounded and own != "f64" else own)
                for name, own in elements.items()
            }
            attributes["unordered"] = options.deterministic is False or None
            return self._add_node(SdpaBackwardOp, inputs | captures, types, attributes, reads, options)

    def _node_fields(
        self, main: Mapping[str, GraphValue], options: ParsedOptions, mods: Sequence[Mod]
    ) -> tuple[dict[str, Val], dict[str, Any], _Reads]:
        """Returns a node's operands by name (q, k and v first), its attributes, and its mods."""
        inputs = {name: self._input(name, x) for name, x in main.items()}
        attributes = {}
        for name in NODE_OPTIONS:
            if not isinstance(x := getattr(options, name), int | float | str | None):
                inputs[name] = self._operand(name, x)
            elif x != OPTIONS[name].default:
                attributes[name] = x
        attributes["deterministic"] = options.deterministic is True or None  # a backward stores False as `unordered`
        reads = [(mod, {n: self._source(f"a tensor in {mod.option}", x) for n, x in mod.reads.items()}) for mod in mods]
        return inputs, attributes, reads

    def _add_node(
        self,
        kind: type[SdpaOp],
        inputs: Mapping[str, Val],
        types: Mapping[str, ir.Type],
        attributes: Mapping[str, Any],
        reads: _Reads,
        options: ParsedOptions,
    ) -> dict[str, Result]:
        with self._after_nodes():
            names = {"outputs": list(types), "inputs": list(inputs)[3:] or None}
            op = kind.create(list(inputs.values()), list(types.values()), **names, **attributes)
        for mod, tensors in reads:
            emit_region(op, mod, tensors)
        op.verify()
        if options.mod_mask:
            self._pin_mask_sizes(op, options.mod_mask)
        return {name: Result.of(x, self) for name, x in zip(types, op.results, strict=True)}

    def _pin_mask_sizes(self, op: SdpaOp, mask: ModMask) -> None:
        """Holds the scores to the sizes that the mask was built for. A symbolic size gets bounds, checked per call."""
        bounds = dict(self._op.bounds)
        for axis, size in mask.built_for(len(op.q.shape) == 3, len(op.k.shape) == 3).items():
            dim = op.score_shape[axis]
            least, greatest = bounds.get(dim, self._op.range_of(dim)) if isinstance(dim, str) else (dim, dim)
            if not least <= size <= greatest:
                raise mask.misfit(axis, least)
            if isinstance(dim, str):
                bounds[dim] = (size, size)
        if bounds:
            self._op.bounds = bounds
