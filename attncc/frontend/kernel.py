"""`Kernel`, and the two ways to get one. Only `compile` needs the compiler, so only it imports that."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from attncc.core.errors import ArgumentError, ArgumentTypeError, DeviceError, Error, FormatError
from attncc.core.installation import missing_packages
from attncc.core.log import logger
from attncc.core.variant import Variant
from attncc.runtime.autograd import forbid_derivative
from attncc.runtime.binary import CPU_DRIVER, TargetInfo
from attncc.runtime.launchers import Launcher, check_device, device_named, load_launcher, most_processors
from attncc.runtime.other_gpu import other_gpu
from attncc.runtime.paths import user_file
from attncc.runtime.runner import Runner, padded_workspace
from attncc.runtime.saved import SavedKernel, to_copy
from attncc.runtime.signature import within

if TYPE_CHECKING:
    from attncc.compiler.builder import Builder
    from attncc.passes.target import Target

    from .graph import Graph

_NO_DERIVATIVE = "a Kernel has no derivative; call attncc.attention, or detach the tensors that the kernel is given"
_MAX_PLAUSIBLE_WORKSPACE = 1 << 32  # a larger bound comes from unbounded symbolic sizes, not from a real call
_PICKLED = "a pickled kernel"


class Kernel:
    """A graph compiled for one target. Threads may share it, and a forked child may use it.

    It can be pickled and copied. A copy of a compiled kernel holds its graph, and takes its code from the cache or
    compiles it. A copy of a loaded kernel holds the whole file.
    """

    def __init__(self, source: Builder | SavedKernel, target: TargetInfo, captured: Mapping[str, Any]) -> None:
        def load(variant: Variant, device: str) -> Launcher:
            check_device(target, device)
            return load_launcher(source.binary(variant), target, device)

        self._source = source
        self._runner = Runner(source.signature, target, source.variants, load, captured)

    @property
    def target(self) -> str:
        return self._runner.target.name

    def __repr__(self) -> str:
        tensors = self._source.signature.tensors
        inputs, outputs = (", ".join(x.name for x in tensors if x.output == output) for output in (False, True))
        return f"<attncc.Kernel ({inputs}) -> ({outputs}) for {self.target}>"

    def __reduce__(self) -> tuple[Any, ...]:
        assert isinstance(self._source, SavedKernel)
        return _unpickle_saved, (self._source.to_bytes(_PICKLED),)

    def __call__(self, /, *positional: object, **inputs: Any) -> dict[str, Any]:
        """Takes the inputs by name. Returns new outputs by name, of the same kind of array and on the same device."""
        if positional:
            raise ArgumentTypeError(f"{self!r} takes its inputs by name, as in kernel(q=q, k=k, v=v)")
        outputs = self._runner.call(inputs)
        forbid_derivative(_NO_DERIVATIVE, outputs.values(), (self._runner.defaults | inputs).values())
        return outputs

    def execute(self, tensors: Mapping[int | str, Any], workspace: Any = None) -> None:
        """Takes inputs and outputs by uid or name, laid out as the graph says, and writes the outputs in place.

        `workspace` is a u8 array of `workspace_size` bytes on the same device. Without it, one is allocated if needed.
        """
        self._runner.execute(tensors, workspace)

    @cached_property
    def workspace_size(self) -> int:
        """The bytes of workspace that suffice for every call that the graph allows."""
        return self.workspace_size_for()

    def workspace_size_for(self, /, **dims: int) -> int:
        """The bytes of workspace that suffice for every call in which symbolic dimensions have these sizes."""
        source, ranges = self._source, self._source.signature.dims
        for name, size in dims.items():
            if name not in ranges:
                raise ArgumentError(f"{name} was given, but the symbolic dimensions are {', '.join(ranges) or 'none'}")
            if not isinstance(size, numbers.Integral) or not ranges[name][0] <= size <= ranges[name][1]:
                raise ArgumentError(
                    f"{name} was {size!r}; it must be an integer from {ranges[name][0]} to {ranges[name][1]}"
                )
        fixed = {name: (int(n), int(n)) for name, n in dims.items()}
        processors = (1, most_processors(self._runner.target))
        size = max(
            source.plan(x).workspace_bound(ranges | {name: (a, b) for name, a, b in x.bounds} | fixed, processors)
            for x in source.variants
            if within(x, dims)
        )
        if size > _MAX_PLAUSIBLE_WORKSPACE and (unknown := [name for name in ranges if name not in dims]):
            raise ArgumentError(
                f"the workspace grows with the symbolic dimensions {', '.join(unknown)}; "
                f"ask kernel.workspace_size_for({unknown[0]}=...), or let execute allocate it"
            )
        return padded_workspace(size)

    def warm_up(self, device: object = None) -> None:
        """Compiles every variant that is missing, in parallel, and loads all on `device`, so that no call waits.

        Loading is a compile too on CUDA, where the driver turns PTX into machine code. By default the device is the
        target's first.
        """
        warm_up_all([self], device_named(self._runner.target, device))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Compiles every variant and writes a `.attn` file. It stores the values that captured arrays have now."""
        source, runner = self._source, self._runner
        with user_file(path, "written") as file:
            binaries = {variant: source.binary(variant) for variant in source.variants}
            SavedKernel(source.graph_text, runner.target, source.signature, binaries, runner.defaults).write(file)


def warm_up_all(kernels: Sequence[Kernel], device: str | None) -> None:
    """Each variant is loaded while the others compile. Without a device, none is loaded."""
    jobs: list[Any] = [(kernel._source, variant) for kernel in kernels for variant in kernel._source.variants]
    target = kernels[0]._runner.target

    def load(source: Builder | SavedKernel, variant: Variant) -> None:
        if device is not None:
            load_launcher(source.binary(variant), target, device)

    if device is not None:
        check_device(target, device)
    if isinstance(kernels[0]._source, SavedKernel):  # only the runtime may be installed
        for job in jobs:
            load(*job)
        return
    from tqdm import tqdm

    from attncc.compiler.parallel import compile_all

    with closing(compile_all(jobs)) as compiled:
        for job in tqdm(compiled, "attncc: warming up", len(jobs), unit="variant", disable=None):
            load(*job)


def with_defaults(kernel: Kernel, defaults: Mapping[str, Any]) -> Kernel:
    """A compiled kernel, with values for inputs that a call does not name. It shares the original's binaries."""
    assert isinstance(kernel, _CompiledKernel)
    bound = object.__new__(_CompiledKernel)
    Kernel.__init__(bound, kernel._source, kernel._runner.target, defaults)
    bound._arguments = *kernel._arguments[:2], to_copy(defaults)
    return bound


def compile(graph: Graph, target: str | Target = "cpu", lazy: bool = False) -> Kernel:
    """Compiles the graph's first variant now, or nothing if `lazy`. The others wait for a call that needs them."""
    from .graph import Graph

    if not isinstance(graph, Graph):
        raise ArgumentTypeError(f"graph was of type {type(graph).__name__}; it must be an attncc.Graph")
    return _CompiledKernel(graph.to_mlir(), target, graph._captures, lazy)


class _CompiledKernel(Kernel):
    def __init__(self, graph_text: str, target: str | Target, captures: Mapping[str, Any], lazy: bool = True) -> None:
        from attncc.compiler.builder import Builder, target_info
        from attncc.passes.target import Target
        from attncc.targets import find_target

        builder = Builder(graph_text, target if isinstance(target, Target) else find_target(target))
        if not lazy:
            builder.binary(builder.variants[0])
        super().__init__(builder, target_info(builder.target, "bf16" in graph_text), captures)
        # The target as it was named, since "cpu" may mean other instructions where the copy is made.
        self._arguments = graph_text, target, to_copy(captures)

    def __reduce__(self) -> tuple[Any, ...]:
        return _CompiledKernel, self._arguments


class _KernelAtFirstUse(Kernel):
    """A loaded GPU kernel, matched to the device at first use: that starts the driver, which cannot survive a fork."""

    def __init__(self, saved: SavedKernel, path: object) -> None:
        self._saved, self._chosen = saved, cache(partial(_kernel_for_this_machine, saved, path))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_saved, (self._saved.to_bytes(_PICKLED),)

    @cached_property
    def _source(self) -> Builder | SavedKernel:  # type: ignore[override]
        return self._chosen()._source

    @cached_property
    def _runner(self) -> Runner:  # type: ignore[override]
        return self._chosen()._runner


def load(path: str | os.PathLike[str]) -> Kernel:
    """Reads a `.attn` file. It holds native code, so load only files that you trust.

    The kernel is recompiled from its graph if it was built by another IREE, for another CPU, or for another GPU of the
    same vendor. So is a kernel from a release with known bugs, if the compiler is installed.
    """
    return _kernel_of(read_saved(path), path)


def _unpickle_saved(data: bytes) -> Kernel:
    return _kernel_of(SavedKernel.from_bytes(_PICKLED, data), _PICKLED)


def _kernel_of(saved: SavedKernel, path: object) -> Kernel:
    if why := saved.why_stale():
        _require_compiler(FormatError, f"{path} {why}")
    choose = _kernel_for_this_machine if saved.target.driver == CPU_DRIVER else _KernelAtFirstUse
    return choose(saved, path)


def _require_compiler(kind: type[Error], why: str) -> None:
    if packages := missing_packages():
        raise kind(f"{why}; install {packages}, and it is rebuilt from its graph")


def _kernel_for_this_machine(saved: SavedKernel, path: object) -> Kernel:
    target, why = saved.target.name, saved.why_stale()
    if gpu := other_gpu(saved.target, saved.binaries.values()):
        why, target = f"was built for {target}, which does not run on {gpu}", target.partition(":")[0]
        _require_compiler(DeviceError, f"{path} {why}")
    elif not why and (not saved.has_known_bugs or missing_packages()):
        return Kernel(saved, saved.target, saved.captured)
    why = why or f"was built by attncc {saved.attncc_version}, which has known bugs"
    logger().info("%s %s, so it is rebuilt from its graph", path, why)
    return _CompiledKernel(graph_in(saved, path).to_mlir(), target, saved.captured)


def graph_in(saved: SavedKernel, path: object) -> Graph:
    from .graph import Graph

    try:
        return Graph.from_mlir(saved.graph_text)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def read_saved(path: str | os.PathLike[str]) -> SavedKernel:
    with user_file(path, "read") as file:
        return SavedKernel.read(file)
