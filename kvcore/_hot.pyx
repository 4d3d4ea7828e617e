# cython: language_level=3, auto_pickle=False, boundscheck=False, wraparound=False
# cython: freethreading_compatible=True
"""`Sequence` and `Step`, the objects that an engine touches on every step.

A critical section does for free-threaded Python what the GIL does otherwise, and costs nothing then.
"""

cimport cython
from cpython.object cimport PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_Import
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int32_t, uint32_t, uint64_t
from libcpp.vector cimport vector

from kvcore._bridge cimport (
    BlockManager, Bridge, Progress, SequenceId, StepId, StepShape, TableBuffers, TableChanges, View,
    kBridgeName
)

import kvcore._core
from kvcore.errors import ArgumentTypeError, HandleError, StateError

include "_table_claims.pxi"
include "_table_arrays.pxi"

cdef Bridge* bridge = <Bridge*>PyCapsule_Import(kBridgeName, 0)

# Only the manager has this, so only the manager can make a Sequence or a Step.
cdef object _FROM_MANAGER = object()


@cython.final
@cython.no_gc_clear
cdef class Sequence:
    """A request's tokens and the blocks that it holds. `BlockManager.admit` and `fork` make one.

    `len(seq)` counts its known tokens. One that is garbage-collected is released; after its
    release, every use raises `HandleError`.
    """

    cdef object _owner  # keeps _manager alive
    cdef BlockManager* _manager
    cdef SequenceId _id
    cdef object __weakref__

    def __cinit__(self, key=None):
        if key is not _FROM_MANAGER:
            raise ArgumentTypeError("a Sequence comes from BlockManager.admit, compose or fork")

    def __dealloc__(self):
        if self._manager != NULL:
            bridge.discard_sequence(self._manager, self._id)

    cdef Progress _progress(self) except *:
        cdef Progress progress
        bridge.progress(self._manager, self._id, &progress)
        return progress

    def __len__(self):
        return self._progress().length

    @property
    def computed(self):
        """How many tokens have valid KV."""
        return self._progress().computed

    @property
    def scheduled(self):
        """Its slots in open steps, less those of voided rows."""
        return self._progress().scheduled

    @property
    def loading(self):
        """Tokens whose KV is on its way from a lower tier. It joins no step until there are none."""
        return self._progress().loading

    @property
    def pending(self):
        """Known tokens that are not computed, scheduled or loading."""
        return self._progress().pending

    @property
    def lossy(self):
        """Does any of its KV stem from a lossy codec?"""
        return self._progress().lossy

    @property
    def loaded(self):
        """The tokens that `BlockManager.load` has given it, by the name of their tier."""
        return bridge.loaded(self._manager, self._id)

    @property
    def tokens(self):
        """A copy of the known tokens, as an int32 array."""
        return bridge.tokens(self._manager, self._id)

    @property
    def positions(self):
        """The position of each of those, as an int64 array. Pruning and extractors leave gaps."""
        return bridge.positions(self._manager, self._id)

    @property
    def pruned(self):
        """How many tokens pruning or an extractor has taken out. `len(seq)` does not count them."""
        return self._progress().pruned

    @property
    def splices(self):
        """For each segment that it is composed of, the `(begin, end)` of the slots that are copied."""
        return bridge.splices(self._manager, self._id)

    @property
    def block_table(self):
        """A copy of its block ids, reserved ones too, as an int32 array. Of the first group."""
        return bridge.block_table(self._manager, self._id)

    @property
    def block_tables(self):
        """The same for each group: a window's sinks and then its blocks, or a state if it has one.

        A group with a `page_size` lists all the pages of each block.
        """
        return bridge.block_tables(self._manager, self._id)

    def append(self, tokens, *, media=()):
        """Adds known tokens, such as the next turn, and voids its open rows that sample.

        `media` ranges count from the start of the sequence, and lie within the new tokens.
        """
        bridge.append(self._manager, self._id, tokens, media)

    def truncate(self, length):
        """Rolls back to `length` tokens, of which at most `length - 1` stay computed.

        Voids its open rows that reach further, and ends its reservation. If a window or a state
        has moved on from there, only what the cache still has stays computed.
        """
        bridge.truncate(self._manager, self._id, length)

    def __repr__(self):
        cdef Progress now
        try:
            now = self._progress()
        except HandleError:
            return "<Sequence: released>"
        loading = f"{now.loading} loading, " if now.loading else ""
        return (
            f"<Sequence: {now.length} tokens; {now.computed} computed, "
            f"{now.scheduled} scheduled, {loading}{now.pending} pending>"
        )


cdef list listed(object seqs, str name):
    if type(seqs) is list:
        return (<list>seqs)[:]
    if isinstance(seqs, Sequence):
        return [seqs]
    try:
        items = iter(seqs)
    except TypeError:
        raise ArgumentTypeError(
            f"{name} must be a Sequence or a list of them, not {type(seqs).__name__}"
        ) from None
    return list(items)


# No other thread may change `seqs` meanwhile.
cdef int unwrap_all(list seqs, str name, vector[SequenceId]* out) except -1:
    cdef Py_ssize_t i, count = len(seqs)
    cdef PyObject** items = PySequence_Fast_ITEMS(seqs)
    out.resize(count)
    cdef SequenceId* ids = out.data()
    for i in range(count):
        if items[i].ob_type != <PyTypeObject*>Sequence:
            kind = type(<object>items[i]).__name__
            raise ArgumentTypeError(f"{name}[{i}] must be a Sequence, not {kind}")
        ids[i] = (<Sequence>items[i])._id
    return 0


cdef int unwrap_victims(object victims, vector[SequenceId]* out) except -1:
    if type(victims) is tuple and not victims:
        return 0
    cdef list seqs = <list>victims if type(victims) is list else listed(victims, "victims")
    with cython.critical_section(seqs):
        unwrap_all(seqs, "victims", out)
    return 0


cdef int unwrap_sequence(object seq, SequenceId* out) except -1:
    if not isinstance(seq, Sequence):
        raise ArgumentTypeError(f"seq must be a Sequence, not {type(seq).__name__}")
    out[0] = (<Sequence>seq)._id
    return 0


@cython.final
@cython.no_gc_clear
cdef class Step:
    """One forward pass: a row of slots for each sequence. `BlockManager.step` makes one.

    `len(step)` counts its rows. It is empty again after `commit` or `abort`, and is aborted if it
    is garbage-collected.
    """

    cdef object _owner
    cdef BlockManager* _manager
    cdef StepId _id
    cdef list _seqs  # keeps the rows' sequences alive
    cdef bint _is_lent  # to an extension, which adds and ends rows without telling _seqs
    cdef object _arrays  # of the first group
    cdef dict _other_arrays  # by group and domain
    cdef object __weakref__

    def __cinit__(self, key=None):
        if key is not _FROM_MANAGER:
            raise ArgumentTypeError("a Step comes from BlockManager.step")
        self._seqs, self._arrays, self._other_arrays = [], TableArrays(), {}

    def __dealloc__(self):
        if self._manager != NULL:
            bridge.discard_step(self._manager, self._id)

    @cython.critical_section
    def add(self, seqs, counts, *, victims=(), sources=None):
        """Adds a row for a sequence, or for each of a list, with slots for its next tokens.

        `counts` is an int, or one for each sequence. Slots may run ahead of the known tokens.
        Blocks come from the free ones, then from the cache, then from the tails of `victims`, in
        the order given. Returns 0, or the blocks that would be missing even so; then nothing has
        changed. `sources` are the computed segments that rows of composed sequences copy from.
        """
        cdef vector[SequenceId] ids, victim_ids, source_ids
        cdef uint64_t missing = 0
        cdef list rows = listed(seqs, "seqs")
        unwrap_all(rows, "seqs", &ids)
        unwrap_victims(victims, &victim_ids)
        if sources is not None:
            unwrap_all(listed(sources, "sources"), "sources", &source_ids)
        if self._is_lent and len(self) == 0:
            self._seqs = []
        bridge.add(self._manager, self._id, ids, counts, victim_ids, source_ids, &missing)
        if missing == 0:
            if self._seqs:
                self._seqs.extend(rows)
            else:
                self._seqs = rows
        return missing

    def share(self, seq):
        """Gives `seq` the whole blocks of its prompt that a row of this step is still to compute.

        Returns the tokens gained. Add its rows to this step or a later one. If that row is voided
        or the step is aborted, `seq` falls to 0 computed tokens when the step ends.
        """
        cdef SequenceId id
        cdef uint32_t gained = 0
        unwrap_sequence(seq, &id)
        bridge.share(self._manager, self._id, id, &gained)
        return gained

    @cython.critical_section
    def tables(
        self, out=None, *, group=0, domain=None, form="dense", pad_block=0, pad_slot=-1,
        pad_token=0, bint patch=False,
    ):
        """The arrays that kernels read: `Tables`, or `FlashInferTables` with `form="flashinfer"`.

        They are one layer group's, and with `domain` only of that stripe. They stay valid until
        this step's next `add`. `out` maps the names of tables to buffers of your own, which are
        filled and then padded to their full size; one that is too small raises. The other tables
        use the step's buffers, which are contiguous and filled anew by every call.

        With `patch`, only the entries of `block_table` that have changed are written, and you
        promise not to write to it. The step's own is then read-only, and not contiguous.

        `form="delta"` patches the `block_table` of `out`, and returns `DeltaTables`. They say how
        this call has changed that table, for other ranks to do the same to their copies.
        """
        cdef TableBuffers buffers
        cdef StepShape shape
        cdef TableChanges changes
        cdef int kind = read_form(form)
        cdef bint dense = kind != FLASHINFER
        buffers.pad_block = read_pad(pad_block, "pad_block", 32)
        buffers.pad_slot = read_pad(pad_slot, "pad_slot", 64)
        buffers.pad_token = read_pad(pad_token, "pad_token", 32)
        given = None if out is None else read_out(out, dense)
        if kind == DELTA:
            if given is None or given[<int>Field.kBlockTable] is None:
                raise ArgumentError(
                    "form='delta' needs a block_table in out, of which the other ranks have copies"
                )
            patch, buffers.changes = True, &changes
        buffers.view.group = read_index(group, "group")
        if domain is not None:
            buffers.view.domain = read_index(domain, "domain")
        bridge.shape(self._manager, self._id, buffers.view, &shape)
        own = self._arrays
        if buffers.view.group != 0 or domain is not None:
            key = <uint64_t>(buffers.view.domain + <uint32_t>1) << 32 | buffers.view.group
            own = self._other_arrays.get(key) or self._other_arrays.setdefault(key, TableArrays())
        values = (<TableArrays>own).choose(self._manager, shape, dense, patch, given, &buffers)
        bridge.write_tables(self._manager, self._id, &buffers)
        if kind == DELTA:
            return delta_tables(values, changes)
        return (DENSE_TABLES if dense else FLASHINFER_TABLES).make(values)

    def common_prefix(self, group=0):
        """How many blocks begin every row and lie wholly before its first slot.

        Cascade attention reads those once for the whole batch. It is 0 unless the group is full.
        """
        cdef uint32_t blocks = 0
        bridge.common_prefix(self._manager, self._id, read_index(group, "group"), &blocks)
        return blocks

    @cython.critical_section
    def commit(self, sampled=None):
        """Ends the step, whose KV is written: from now on others may hit its full blocks.

        `sampled` has an entry for every row. A row that samples gains its entry: a token, or the
        accepted drafts and then the new token, padded with -1. Slots beyond those are dropped.
        Steps that share a sequence commit in the order in which it was added to them.
        Returns how many tokens each row has gained, as an int32 array. A voided row gains none.
        """
        cdef list empty = []  # making it may run the garbage collector, and so other threads
        cdef cnp.npy_intp rows = len(self) if self._is_lent else len(self._seqs)
        cdef cnp.ndarray gained = cnp.PyArray_SimpleNew(1, &rows, cnp.NPY_INT32)
        bridge.commit(self._manager, self._id, sampled, <int32_t*>cnp.PyArray_DATA(gained), rows)
        self._seqs = empty
        return gained

    @cython.critical_section
    def abort(self):
        """Ends a step that did not run, or failed. Voids its sequences' rows in later steps."""
        cdef list empty = []
        bridge.abort(self._manager, self._id)
        self._seqs = empty

    @property
    def seqs(self):
        """A list of the rows' sequences, in order."""
        with cython.critical_section(self):
            if not self._is_lent:
                return self._seqs[:]
        if len(self) > 0:
            raise StateError(
                "an extension has borrowed this step, so it does not know its rows' sequences; "
                "keep a list of those that you add"
            )
        return []

    def __len__(self):
        cdef StepShape shape
        cdef View whole
        with cython.critical_section(self):
            if not self._is_lent:
                return len(self._seqs)
        bridge.shape(self._manager, self._id, whole, &shape)
        return shape.rows

    def __repr__(self):
        cdef StepShape shape
        cdef View whole
        bridge.shape(self._manager, self._id, whole, &shape)
        return f"<Step: {shape.rows} rows, {shape.tokens} slots, {shape.copies} copies>"


cdef int lend_step(object step, StepId* out) except -1:
    if not isinstance(step, Step):
        raise ArgumentTypeError(f"step must be a Step, not {type(step).__name__}")
    with cython.critical_section(step):
        (<Step>step)._is_lent = True
    out[0] = (<Step>step)._id
    return 0


cdef object wrap_sequence(object owner, BlockManager* manager, SequenceId id):
    cdef Sequence seq = Sequence.__new__(Sequence, _FROM_MANAGER)
    seq._owner, seq._manager, seq._id = owner, manager, id
    return seq


cdef object wrap_step(object owner, BlockManager* manager, StepId id):
    cdef Step step = Step.__new__(Step, _FROM_MANAGER)
    step._owner, step._manager, step._id = owner, manager, id
    return step


bridge.lend_step = lend_step
bridge.wrap_sequence = wrap_sequence
bridge.wrap_step = wrap_step
bridge.unwrap_sequence = unwrap_sequence
bridge.unwrap_victims = unwrap_victims
