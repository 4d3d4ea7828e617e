from kvcore._bridge cimport BlockManager, Progress, SequenceId, StepId


cdef class Sequence:
    cdef object _owner  # keeps _manager alive
    cdef BlockManager* _manager
    cdef SequenceId _id
    cdef object __weakref__

    cdef Progress _progress(self) except *


cdef class Step:
    cdef object _owner
    cdef BlockManager* _manager
    cdef StepId _id
    cdef list _seqs
    cdef list _arrays  # for each group
    cdef object __weakref__
