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
    cdef object _arrays  # of the first group
    cdef dict _other_arrays  # by group and domain
    cdef object __weakref__
