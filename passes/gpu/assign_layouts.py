"""assign-layouts: records a memory space and a layout in the type of each tile of a GPU kernel.

Before:  k = tile.load;       s = matmul(q, k) + tile.load(bias)
After:   k = copy_to_shared;  s = matmul(q, k) + load_shared(copy_to_shared(bias))

Computed tiles are in registers, in the layout of the target's MMA accumulator. A matmul's right operand is in shared
memory. So is a tile that a mod loads on every step, such as a bias, if it can be copied asynchronously and fits.
"""

from __future__ import annotations

from itertools import dropwhile

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.op import blocks_of, error_at, ops_of, walk
from attncc.dialects.core.types import itemsize, make_type, tensor_type
from attncc.dialects.core.values import Val
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import Layout, RegisterLayout, SharedLayout, WidenedLayout, describe_layout
from attncc.passes.support.rewriting import Copier, replace, uses_of
from attncc.passes.target import Target, Tiling

from .codegen.matrix_layouts import move_into_matrices
from .codegen.target import GpuTarget, operand_of

REGISTERS = "registers"
LONGEST_ROW = 256  # in elements: the limit on a dimension of a TMA box


def assign_layouts(module: ir.Module, target: Target) -> None:
    if isinstance(target, GpuTarget):
        for kernel in tile.KernelOp.all_in(module.operation):
            if not kernel.layouts:
                _Assignment(kernel, target).run()


def _conversions(operand: Val) -> list[ir.Operation]:
    """The conversions that lead to `operand`, last first, and then the op that defines their source."""
    chain = []
    while (operation := operand.owner) is not None:
        chain.append(operation)
        if operation.name not in ("arith.extf", "arith.truncf", "arith.sitofp"):
            break
        operand = operands(operation)[0]
    return chain


def with_slices(x: Val) -> list[Val]:
    return [x, *(op.result for op in map(tile.SliceOp.match, x.users) if op)]


def unsliced(x: Val) -> Val:
    return op.source if (op := tile.SliceOp.match(x.owner)) else x


def _origin_of(operand: Val) -> tile.LoadOp | None:
    """The load that defines `operand`, if it is used only by matmuls, and always on the same side.

    The dQ MMA's right operand (K) counts as a left one: it shares that tile with K Q^T.
    """
    chain = _conversions(operand)
    found = (use for x in with_slices(operand) for use in x.value.uses if not tile.SliceOp.match(use.owner.operation))
    uses = [(tile.MatmulOp.match(use.owner.operation), use.operand_number) for use in found]
    sides = {None if matmul is None else side ^ matmul.transposed_lhs for matmul, side in uses}
    private = sides in ({0}, {1}) and all(len(results(op)[0].users) == 1 for op in chain[1:])
    return tile.LoadOp.match(chain[-1]) if chain and private else None


def dense_source(load: tile.LoadOp, side: int = 1) -> tile.TensorOp | None:
    """The load's tensor, if it is aligned and the box's columns (or for `side` 0, its rows) are contiguous in it."""
    tensor = tile.TensorOp.match(load.tensor.owner)
    return tensor if tensor and tensor.alignment and tensor.sizes and load.axes[side] == len(tensor.sizes) - 1 else None


def in_loop(operation: ir.Operation) -> bool:
    return operation.parent.name == "scf.for"


def side_of(x: Val) -> str | None:
    """Whether a tile is the "lhs" or the "rhs" of matmuls other than the dQ MMA, or neither."""
    users = (user for part in with_slices(x) for user in part.users)
    matmuls = [matmul for user in users if (matmul := tile.MatmulOp.match(user)) and not matmul.transposed_lhs]
    return None if not matmuls else "rhs" if any(unsliced(matmul.rhs) == x for matmul in matmuls) else "lhs"


class _Assignment:
    def __init__(self, kernel: tile.KernelOp, target: GpuTarget) -> None:
        self.kernel, self.target, self.tiling = kernel, target, Tiling(**kernel.tiling)
        self.multiplies = bool(tile.MatmulOp.all_in(kernel.body))  # without matmuls, no copy can be overlapped
        tiling, operand = self.tiling, operand_of(kernel)
        plain = target.copy_layout if tiling.row_major else target.plain_layout
        if tiling.block_n == 1:
            self.registers = RegisterLayout.down_lanes(target.subgroup)
        else:
            self.registers = target.register_layout(tiling, operand) if self.multiplies else plain(tiling)
        self.layouts: dict[str, Layout] = {REGISTERS: self.registers}
        self.matrices = target.matrix_layout(self.tiling, operand_of(kernel))
        self.free = self.limit = target.shared_bytes_for(self.tiling) - target.scratch_bytes(tiling, operand)

    def run(self) -> None:
        kernel, target = self.kernel, self.target
        matmuls = [matmul for matmul in tile.MatmulOp.all_in(kernel.body) if not matmul.transposed_lhs]
        loaded_lhs = {matmul.lhs: load for matmul in matmuls if (load := _origin_of(matmul.lhs))}
        for rhs, transposed in self._right_operands(matmuls).items():
            if (load := _origin_of(rhs)) is None:
                raise error_at(rhs.users[0], "rhs must come straight from a tile.load that nothing else uses")
            self._to_shared(load, rhs, transposed=transposed)
        shared_lhs = [self._to_shared(load, lhs) for lhs, load in loaded_lhs.items() if self._lhs_via_shared(lhs)]
        self._assign_dq_layouts(shared_lhs)
        if self.free < 0:
            limit = target.shared_bytes_for(self.tiling)
            raise error_at(
                kernel.operation, f"needs {limit - self.free} bytes of shared memory; {target.name} has {limit}"
            )
        for load in tile.LoadOp.all_in(kernel.body):
            if self._bias_tile_via_shared(load):
                user = next(op for op in ops_of(load.operation.block) if load.result in uses_of(op))
                if load.result.shape[0] == 1:  # a row vector is small, so it is loaded in place
                    shared = self._to_shared(load, load.result)
                    self._load_shared(shared, ir.InsertionPoint.after(shared.owner))
                    continue
                if not in_loop(load.operation):  # copy on every step; load only inside the branch
                    load.operation.move_before(load.operation.parent)
                if dense_source(load):
                    self._load_shared(self._to_shared(load, load.result), ir.InsertionPoint(user))
                else:
                    self._transposed_via_shared(load, ir.InsertionPoint(user))
        # Keep Q in registers (RS), unless direct loads or gathers, all in flight at once, need those registers.
        later = dropwhile(lambda operation: not scheduled.CopyToSharedOp.match(operation), walk(kernel.body))
        fetches = [*tile.LoadOp.all_in(kernel.body), *filter(None, map(tile.GatherOp.match, later))]
        if self.tiling.lhs_in_registers and not any(op.result.shape[1:] > (1,) for op in fetches):
            for shared in shared_lhs:
                self._load_shared(shared, ir.InsertionPoint.after(shared.owner))
        self._rest_in_registers()
        if self.matrices:
            self.layouts[self.matrices.SPACE] = self.matrices
            move_into_matrices(kernel)
        kernel.layouts = {name: describe_layout(layout) for name, layout in self.layouts.items()}
        kernel.schedule = target.schedule_for(operand_of(kernel)).value
        kernel.shared_limit = self.limit

    def _assign_dq_layouts(self, shared_lhs: list[Val]) -> None:
        for matmul in tile.MatmulOp.all_in(self.kernel.body):
            if matmul.transposed_lhs:
                product, layout = matmul.result, self.target.dq_layout(self.tiling, matmul.result.shape)
                if layout is None or not self.tiling.atomic_dq:
                    raise error_at(matmul.operation, f"{self.target.name} has no dQ MMA for this tiling")
                shared = matmul.rhs in shared_lhs and not self.tiling.lhs_in_registers
                matmul.require(shared, "rhs must be another matmul's left operand, in shared memory")
                self.layouts[layout.SPACE] = layout
                product.value.set_type(make_type(product.info._replace(layout=layout.SPACE)))

    def _right_operands(self, matmuls: list[tile.MatmulOp]) -> dict[Val, bool]:
        """Maps each rhs to whether it is transposed. Duplicates a load that matmuls need in two layouts."""
        found: dict[Val, bool] = {}
        copies: dict[Val, Val] = {}
        for matmul in matmuls:
            rhs = unsliced(matmul.rhs)
            ways = found.get(rhs, matmul.transposed), matmul.transposed
            matmul.require(rhs == matmul.rhs or self.target.slices_tiles, f"{self.target.name} cannot slice a tile")
            if len({self.target.shared_layout(rhs.shape[1], rhs.element, way) for way in ways}) > 1:
                if rhs not in copies:
                    copier = Copier()
                    with ir.InsertionPoint(matmul.operation):
                        copier.copy(_conversions(rhs)[::-1])
                    copies[rhs] = copier[rhs]
                matmul.operation.operands[1] = copies[rhs].value
            found[unsliced(matmul.rhs)] = matmul.transposed
        return found

    def _lhs_via_shared(self, lhs: Val) -> bool:
        """An SS operand stays in shared memory. An RS operand passes through it, if there is space."""
        return not self.tiling.lhs_in_registers or (self.target.rs_lhs_via_shared and self._size(lhs) <= self.free)

    def _bias_tile_via_shared(self, load: tile.LoadOp) -> bool:
        may_transpose = self.target.transposed_via_shared and min(load.result.shape) > 1
        if (tensor := dense_source(load) or (dense_source(load, side=0) if may_transpose else None)) is None:
            return False
        parent = load.operation.parent
        made_inside = {x for operation in walk(parent) for x in results(operation)} if parent.name == "scf.if" else None
        each_step = (
            in_loop(load.operation) if made_inside is None else in_loop(parent) and made_inside.isdisjoint(load.origin)
        )
        (rows, columns), size = load.result.shape, itemsize(load.result.element)
        one_row = load.axes[0] == tile.NO_AXIS and tensor.sizes[-1].constant == columns <= LONGEST_ROW
        one_row &= in_loop(load.operation) or not self.tiling.share_scores  # the receiver of scores skips branches
        whole = (rows > 1 or (one_row and self.tiling.tma_row_vectors)) and columns * size % 32 == 0
        wanted = self.target.bias_tiles_via_shared and whole and each_step and self.multiplies
        return bool(wanted) and size <= 4 and self._size(load.result) <= self.free

    def _layout(self, box: Val, transposed: bool) -> SharedLayout:
        if box.shape[0] == 1:  # it needs no swizzle, and is padded so that the next tile is aligned
            width = box.shape[1] * itemsize(box.element)
            return SharedLayout(width, padding=-width % scheduled.PipelineOp.ALIGNMENT)
        return self.target.shared_layout(box.shape[1], box.element, transposed)

    def _size(self, box: Val, transposed: bool = True) -> int:
        return scheduled.PipelineOp.stage_size(self._layout(box, transposed), box.shape, box.element)

    def _to_shared(self, load: tile.LoadOp, value: Val, transposed: bool = True) -> Val:
        """Replaces `value`, which is the load's result or a conversion of it, with a tile in shared memory."""
        layout = self._layout(value, transposed)
        if any((matmul := tile.MatmulOp.match(user)) and matmul.transposed_lhs for user in value.users):
            parts = self.target.dq_layout(self.tiling, (self.tiling.block_n, value.shape[1]))  # each takes whole boxes
            layout = self.target.shared_layout(value.shape[1] // (parts.across if parts else 1), value.element, True)
        source = tile.storage_behind(load.tensor)
        if self.tiling.widens_in_shared and side_of(value) == "rhs" and source and source.alignment:
            sizes = itemsize(load.result.element), itemsize(value.element)
            layout = WidenedLayout(layout.row_bytes, layout.swizzled) if sizes == (1, 2) else layout
        name = next((name for name, known in self.layouts.items() if known == layout), f"shared{len(self.layouts)}")
        self.layouts[name] = layout
        multistage = in_loop(load.operation) and side_of(value) == "rhs"
        size = scheduled.PipelineOp.stage_size(layout, value.shape, value.element)
        self.free -= size * (self.tiling.stages if multistage else 1)
        with ir.InsertionPoint(load.operation), load.operation.location:
            type = tensor_type(value.shape, value.element, name)
            shared = scheduled.CopyToSharedOp.create([load.tensor, *load.origin], [type], axes=load.axes).result
        for part in with_slices(value)[1:]:
            part.value.set_type(tensor_type(part.shape, part.element, name))
        value.value.replace_all_uses_with(shared.value)
        for operation in _conversions(value):
            operation.erase()
        return shared

    def _transposed_via_shared(self, load: tile.LoadOp, at: ir.InsertionPoint) -> None:
        """Copies a column-major box to shared memory as it is, and transposes it on the way to registers."""
        with ir.InsertionPoint(load.operation), load.operation.location:
            swapped = tile.LoadOp.build(load.tensor, load.origin, load.axes[::-1], load.result.shape[::-1])
        shared = self._to_shared(tile.LoadOp.defining(swapped), swapped)
        with at, load.operation.location:
            type = tensor_type(load.result.shape, load.result.element, REGISTERS)
            replace(load.operation, scheduled.LoadSharedOp.create([shared], [type], transposed=True).results)

    def _load_shared(self, shared: Val, at: ir.InsertionPoint) -> None:
        copy = scheduled.CopyToSharedOp.defining(shared)
        with at, copy.operation.location:
            read = scheduled.LoadSharedOp.create([shared], [tensor_type(shared.shape, shared.element, REGISTERS)])
        shared.value.replace_all_uses_except(read.result.value, read.operation)

    def _rest_in_registers(self) -> None:
        for operation in walk(self.kernel.body):
            for x in [*results(operation), *(x for block in blocks_of(operation) for x in arguments(block))]:
                if x.is_tile and x.info.layout is None:
                    if not self.registers.fits(x.shape):
                        raise error_at(operation, f"a {x.shape[0]}x{x.shape[1]} tile does not fit {self.registers}")
                    x.value.set_type(make_type(x.info._replace(layout=REGISTERS)))
