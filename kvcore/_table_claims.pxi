# Which of the callers' block tables still hold what steps have patched them to. Part of _hot.pyx.

from libc.stddef cimport ptrdiff_t

from kvcore._bridge cimport TableBuffer, WrittenTable

import weakref

# Weak references to the claims that have not ended. No two of them cover the same memory.
cdef set CLAIMS = set()


cdef struct Extent:
    size_t low, high  # addresses


cdef Extent extent_of(const TableBuffer& buffer) noexcept:
    cdef ptrdiff_t down = buffer.row_stride * <ptrdiff_t>(max(buffer.rows, 1) - 1)
    cdef ptrdiff_t across = buffer.column_stride * <ptrdiff_t>(max(buffer.columns, 1) - 1)
    cdef size_t low = <size_t>buffer.data + min(down, 0) + min(across, 0)
    return Extent(low, low + abs(down) + abs(across) + buffer.item_size)


@cython.final
@cython.internal
cdef class Claim:
    """The record of one table, which all the steps that patch it share and keep alive.

    It ends when a step writes to that memory in any other way.
    """

    cdef WrittenTable written
    cdef object array  # kept so that its memory is too
    cdef BlockManager* manager
    cdef View view
    cdef TableBuffer layout
    cdef Extent extent
    cdef bint has_ended
    cdef bint is_sent  # as deltas, to ranks that must hear of every change
    cdef object __weakref__

    cdef bint fits(self, BlockManager* manager, View view, const TableBuffer& buffer) noexcept:
        return (
            not self.has_ended
            and manager == self.manager
            and view.group == self.view.group
            and view.domain == self.view.domain
            and buffer.data == self.layout.data
            and buffer.item_size == self.layout.item_size
            and buffer.row_stride == self.layout.row_stride
            and buffer.column_stride == self.layout.column_stride
        )


cdef int end_claims(Extent extent, Claim spared) except -1:
    cdef Claim claim
    for reference in CLAIMS.copy():
        claim = reference()
        if claim is None or claim is spared:
            continue
        if claim.extent.low < extent.high and extent.low < claim.extent.high:
            claim.has_ended = True
            CLAIMS.discard(reference)
    return 0


cdef Claim find_claim(
    BlockManager* manager, View view, object array, const TableBuffer& buffer, bint is_sent
):
    """Makes one if there is none."""
    cdef Claim claim
    for reference in CLAIMS.copy():
        claim = reference()
        if claim is not None and claim.fits(manager, view, buffer):
            return claim
    claim = Claim()
    claim.array, claim.manager, claim.view, claim.layout = array, manager, view, buffer
    claim.extent, claim.is_sent = Extent(<size_t>buffer.data, <size_t>buffer.data), is_sent
    CLAIMS.add(weakref.ref(claim, CLAIMS.discard))
    return claim


cdef Claim claim_for(
    Claim last, BlockManager* manager, View view, object array, const TableBuffer& buffer,
    bint is_sent
):
    """The claim on a table that is about to be patched. `last` is the likely one, or None."""
    cdef Claim claim = last
    if claim is None or not claim.fits(manager, view, buffer):
        claim = find_claim(manager, view, array, buffer, is_sent)
    if claim.is_sent != is_sent:
        raise ArgumentError(
            "one block_table cannot be used with both form='delta' and patch=True, since the other "
            "ranks would miss changes; take the sender's tables from delta.with_table(block_table)"
        )
    cdef Extent extent = extent_of(buffer)
    if extent.low < claim.extent.low or claim.extent.high < extent.high:
        extent = Extent(min(extent.low, claim.extent.low), max(extent.high, claim.extent.high))
        end_claims(extent, claim)
        claim.extent = extent
    return claim
