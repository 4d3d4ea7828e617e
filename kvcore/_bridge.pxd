# Declares csrc/bindings/bridge.hpp, and the library's plain structs, to Cython.

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libcpp.vector cimport vector


cdef extern from "kvcore/manager.hpp" namespace "kvcore":
    cdef cppclass BlockManager:
        pass

    cdef cppclass SequenceId:
        pass

    cdef cppclass StepId:
        pass

    cdef cppclass Progress:
        uint32_t length, computed, scheduled, loading, pending
        uint64_t pruned
        bint lossy

    cdef cppclass View:
        uint32_t group, domain

    cdef cppclass StepShape:
        uint32_t rows, tokens, copies, max_query_len, max_seq_len
        uint64_t context

    cdef enum class Field:
        kSamples, kCuSeqLensK, kBlockTable, kIndptr

    enum: kFieldCount
    const char** kFieldNames "kvcore::kFieldNames.data()"

    cdef cppclass FieldShape:
        size_t rows, columns

    bint is_matrix(Field)
    FieldShape shape_of(Field, const StepShape&)

    cdef cppclass TableBuffer:
        void* data
        size_t item_size, rows, columns
        ptrdiff_t row_stride, column_stride

    cdef cppclass WrittenTable:
        cppclass Line:
            pass
        vector[Line] lines

    cdef cppclass TableChanges:
        cppclass MovedRow:
            pass
        cppclass Entry:
            pass
        vector[MovedRow] moved_rows
        uint32_t moved_width
        vector[Entry] entries

    cdef cppclass TableBuffers:
        TableBuffer& operator[](Field)
        View view
        int32_t pad_block, pad_token
        int64_t pad_slot
        WrittenTable* written
        TableChanges* changes


cdef extern from "bindings/bridge.hpp" namespace "kvcore::bindings":
    const char* kBridgeName

    ctypedef struct Bridge:
        int (*progress)(BlockManager*, SequenceId, Progress*) except -1
        object (*tokens)(BlockManager*, SequenceId)
        object (*positions)(BlockManager*, SequenceId)
        object (*splices)(BlockManager*, SequenceId)
        object (*block_table)(BlockManager*, SequenceId)
        object (*block_tables)(BlockManager*, SequenceId)
        object (*loaded)(BlockManager*, SequenceId)
        int (*append)(BlockManager*, SequenceId, object, object) except -1
        int (*truncate)(BlockManager*, SequenceId, object) except -1
        void (*discard_sequence)(BlockManager*, SequenceId) noexcept

        int (*add)(
            BlockManager*, StepId, const vector[SequenceId]&, object, const vector[SequenceId]&,
            const vector[SequenceId]&, uint64_t*
        ) except -1
        int (*share)(BlockManager*, StepId, SequenceId, uint32_t*) except -1
        int (*shape)(BlockManager*, StepId, View, StepShape*) except -1
        int (*write_tables)(BlockManager*, StepId, const TableBuffers*) except -1
        int (*common_prefix)(BlockManager*, StepId, uint32_t, uint32_t*) except -1
        int (*commit)(BlockManager*, StepId, object, int32_t*, size_t) except -1
        int (*abort)(BlockManager*, StepId) except -1
        void (*discard_step)(BlockManager*, StepId) noexcept

        object (*wrap_sequence)(object, BlockManager*, SequenceId)
        object (*wrap_step)(object, BlockManager*, StepId)
        int (*unwrap_sequence)(object, SequenceId*) except -1
        int (*unwrap_victims)(object, vector[SequenceId]*) except -1
        int (*lend_step)(object, StepId*) except -1
