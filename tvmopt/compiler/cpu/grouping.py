"""Checks row indices and chains the positions that name the same row, in time linear in their number."""

from ..ir.emit import Cell, Code


def group(code: Code) -> None:
    """Fill an int64 workspace of 1 + 6 * count words: a result, then ROWS, HEADS and NEXT, then scratch.

    The result is the number of distinct rows or, for a bad index, -1 minus that index's position.
    """
    indices, index_bytes, count, height, address = code.parameters(
        "indices", "bytes", "count", "height", "workspace"
    )
    result = code.memory(address, "int64")
    rows, heads, following = (code.memory(address + 8 + count * (8 * n), "int64") for n in range(3))
    # Narrow, to stay in the cache.
    tails, buckets = (code.memory(address + 8 + count * (8 * n), "int32") for n in (3, 4))
    # The hash table is at most half full, or a quarter while it fits a cache: a collision is a missed branch.
    size = count * 2 + (count * 2).at_most(1 << 17)
    with code.loop(0, size) as bucket:
        buckets.store(bucket, -1)
    zero = code.value(0, "int64")
    distinct, failure, row = Cell(zero), Cell(zero), Cell(zero)
    with code.loop(0, count) as position:
        with code.when(index_bytes.equals(8)):
            row.set(code.memory(indices, "int64").load(position))
        with code.otherwise():
            row.set(code.memory(indices, "int32").load(position).to("int64"))
        with code.when(((row.get() < 0) | (row.get() >= height)) & failure.get().equals(0)):
            failure.set(-1 - position)
        following.store(position, -1)
        hashed = (row.get().bits_as("uint64") * 0x9E3779B97F4A7C15) >> 32
        with code.follow(((hashed * size.bits_as("uint64")) >> 32).bits_as("int64")) as probe:
            bucket = probe.get()
            line = buckets.load(bucket).to("int64")
            probe.set((bucket + 1 < size).select(bucket + 1, 0))
            with code.when(line < 0):
                buckets.store(bucket, distinct.get().to("int32"))
                rows.store(distinct.get(), row.get())
                heads.store(distinct.get(), position)
                tails.store(distinct.get(), position.to("int32"))
                distinct.set(distinct.get() + 1)
                probe.set(zero - 1)
            with code.otherwise(), code.when(rows.load(line).equals(row.get())):
                following.store(tails.load(line).to("int64"), position)
                tails.store(line, position.to("int32"))
                probe.set(zero - 1)
    result.store(0, (failure.get() < 0).select(failure.get(), distinct.get()))
