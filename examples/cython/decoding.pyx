# cython: language_level=3, freethreading_compatible=True
"""A decode loop on Python's manager, step and sequences that runs without the GIL."""

from libc.stdint cimport int32_t, uint64_t

from kvcore.native cimport *

kvcore_import()

cdef enum:
    MAX_ROWS = 256


def decode(manager, step, seqs, int steps):
    """Gives each sequence, which has one token pending, up to `steps` more. Returns how many."""
    cdef tuple kept = tuple(seqs)  # one that is garbage-collected would be released
    if len(kept) > MAX_ROWS:
        raise ValueError(f"there are {len(kept)} sequences; the most is {MAX_ROWS}")

    cdef kvcore_manager* m = kvcore_borrow_manager(manager)
    cdef kvcore_step s
    cdef kvcore_sequence[MAX_ROWS] handles
    kvcore_borrow_step(step, &s)
    for i, seq in enumerate(kept):
        kvcore_borrow_sequence(seq, &handles[i])

    cdef int32_t one = 1
    cdef kvcore_rows rows
    KVCORE_INIT(&rows)
    rows.seqs, rows.num_seqs, rows.counts, rows.num_counts = handles, len(kept), &one, 1

    cdef int32_t[MAX_ROWS] tokens
    cdef kvcore_tables tables
    KVCORE_INIT(&tables)
    tables.input_ids.data, tables.input_ids.item_size, tables.input_ids.rows = tokens, 4, MAX_ROWS

    cdef kvcore_error error
    cdef uint64_t missing
    cdef int done = 0
    cdef size_t row
    with nogil:
        while done < steps:
            kvcore_raise_for(kvcore_step_add(m, s, &rows, &missing, &error), &error)
            if missing > 0:
                break
            kvcore_raise_for(kvcore_step_tables(m, s, &tables, &error), &error)
            for row in range(rows.num_seqs):
                tokens[row] += 1  # your model
            kvcore_raise_for(kvcore_step_commit(m, s, tokens, rows.num_seqs, 1, &error), &error)
            done += 1
    return done
