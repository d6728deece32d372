"""Dense gradients of embedding tables, summed in fp32 in a fixed order.

Once the rows are sorted by entry, one program adds up an entry's rows, and so also writes the zeros of unused
entries. A frequent entry would keep its program busy long after the others. So the sorted rows are first cut
into runs of `_RUN`, and all runs that lie within one entry are summed in parallel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from fusedlayers.backends.protocols.common import Rows
from fusedlayers.backends.triton.launch import Kernel, Spec, cdiv, next_power_of_2
from fusedlayers.backends.triton.tiles import live_rows, load_tile, store_column_sums
from fusedlayers.backends.triton.tokens.sorting import share_of_program, sort_rows, table_sizes
from fusedlayers.runtime.planner import Planner, Slot

_RUN = 16


@dataclass(frozen=True)
class _TableSpec(Spec):
    width: int
    block_rows: int
    block_columns: int
    block_entries: int = 1
    run: int = _RUN


@triton.jit
def _gather(
    grad: tl.tensor,
    order: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    column: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[places, block_columns] in fp32: the rows at these places of the order, or zero where not `wanted`."""
    rows = tl.load(order + places, wanted, other=0).to(tl.int64)[:, None]
    columns = column + tl.arange(0, spec.block_columns)[None, :]
    inside = wanted[:, None] & (columns < spec.width)
    return tl.load(grad + rows * spec.width + columns, inside, other=0.0).to(tl.float32)


@Kernel
def _sum_runs_kernel(
    grad: tl.tensor,
    entries: tl.tensor,
    order: tl.tensor,
    live: tl.tensor,
    run_sums: tl.tensor,
    size_0: tl.int32,
    size_1: tl.int32,
    size_2: tl.int32,
    programs: tl.int32,
    total_rows: tl.int32,
    spec: tl.constexpr,
) -> None:
    lookup, size, program = share_of_program(size_0, size_1, size_2, programs)
    slices: tl.constexpr = (spec.width + spec.block_columns - 1) // spec.block_columns
    run, column = program // slices, program % slices * spec.block_columns
    first, rows = run * spec.run, live_rows(total_rows, live)
    if (size == 0) | (first + spec.run > rows):
        return

    entries += lookup * total_rows
    order += lookup * total_rows
    entry = tl.load(entries + tl.load(order + first))
    last_entry = tl.load(entries + tl.load(order + first + spec.run - 1))
    if (entry >= 0) & (entry == last_entry):
        places = first + tl.arange(0, spec.run)
        target = run_sums + (lookup * tl.cdiv(total_rows, spec.run) + run) * spec.width
        store_column_sums(
            target, column, spec.width, _gather(grad, order, places, places < rows, column, spec)
        )


@triton.jit
def _sum_entry(
    grad: tl.tensor,
    order: tl.tensor,
    run_sums: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    column: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """[block_rows, block_columns], whose column sums are those of the order's rows from `start` to `end`."""
    first_run = tl.cdiv(start, spec.run)
    end_run = tl.maximum(end // spec.run, first_run)
    in_runs = (end_run - first_run) * spec.run
    total = tl.zeros((spec.block_rows, spec.block_columns), tl.float32)
    for first in range(start, end - in_runs, spec.block_rows):  # the rows before and after the whole runs
        places = first + tl.arange(0, spec.block_rows)
        places += tl.where(places >= first_run * spec.run, in_runs, 0)
        total += _gather(grad, order, places, places < end, column, spec)
    for run in range(first_run, end_run, spec.block_rows):
        total += load_tile(
            run_sums, run, column, end_run, spec.width, spec.width, spec.block_rows, spec.block_columns
        )
    return total


@Kernel
def _table_gradient_kernel(
    grad: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    run_sums: tl.tensor,
    out: tl.tensor,
    lookup: tl.int32,
    size: tl.int32,
    total_rows: tl.int32,
    starts_stride: tl.int32,
    spec: tl.constexpr,
) -> None:
    slices: tl.constexpr = (spec.width + spec.block_columns - 1) // spec.block_columns
    first = tl.program_id(0) // slices * spec.block_entries
    column = tl.program_id(0) % slices * spec.block_columns
    lookup = tl.cast(lookup, tl.int64)
    order += lookup * total_rows
    starts += lookup * starts_stride + first
    run_sums += lookup * tl.cdiv(total_rows, spec.run) * spec.width
    out += first.to(tl.int64) * spec.width

    # Most entries of a large table have one row or none. Those are written together.
    group = tl.arange(0, spec.block_entries)
    inside = first + group < size
    places = tl.load(starts + group, inside, other=0)
    counts = tl.load(starts + group + 1, inside, other=0) - places
    columns = column + tl.arange(0, spec.block_columns)[None, :]
    tile = _gather(grad, order, places, counts == 1, column, spec).to(out.dtype.element_ty)
    written = (inside & (counts <= 1))[:, None] & (columns < spec.width)
    tl.store(out + group[:, None] * spec.width + columns, tile, written)

    if tl.max(counts, 0) > 1:
        for entry in range(tl.minimum(spec.block_entries, size - first)):
            start, end = tl.load(starts + entry), tl.load(starts + entry + 1)
            if end - start > 1:
                total = _sum_entry(grad, order, run_sums, start, end, column, spec)
                store_column_sums(out + entry * spec.width, column, spec.width, total)


def _table_spec(size: int, width: int) -> _TableSpec:
    """The fewer the entries, the more rows each has, and the more slices it takes to fill the GPU."""
    block = next_power_of_2(width)
    if size < 16:
        return _TableSpec(width, 256, min(32, block), warps=8)
    if size < 2048:
        return _TableSpec(width, 16, min(256, block), warps=4)
    return _TableSpec(width, 8, min(256, block), block_entries=8, warps=4)


def table_gradients(
    plan: Planner, rows: Rows, grad: Slot, entries: Slot, tables: Sequence[Slot | None]
) -> list[Slot | None]:
    """For each table that is given, adds each row of `grad` to the entry that `entries` names for it."""
    width, runs = grad.shape[-1], cdiv(rows.total, _RUN)
    order, starts = sort_rows(plan, rows, entries, tables)
    run_sums = plan.empty((len(tables), runs, width), plan.float32)
    spec = _TableSpec(width, _RUN, min(256, next_power_of_2(width)), warps=2)
    programs = runs * cdiv(width, spec.block_columns)
    _sum_runs_kernel.launch(
        plan,
        len(tables) * programs,
        (grad, entries, order, rows.live, run_sums),
        (*table_sizes(tables), programs, rows.total),
        spec,
    )

    results = [plan.empty(table.shape, table.dtype) if table else None for table in tables]
    for lookup, out in enumerate(results):
        if out:
            size = out.shape[0]
            spec = _table_spec(size, width)
            _table_gradient_kernel.launch(
                plan,
                cdiv(size, spec.block_entries) * cdiv(width, spec.block_columns),
                (grad, order, starts, run_sums, out),
                (lookup, size, rows.total, starts.shape[1]),
                spec,
            )
    return results
