# The NumPy arrays that Step.tables fills: the caller's, or the step's own. Part of _hot.pyx.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t
from libc.string cimport memcpy

from kvcore._bridge cimport (
    Field, FieldShape, TableBuffer, is_matrix, kFieldCount, kFieldNames, shape_of
)

import dataclasses
import operator
from collections.abc import Mapping

import numpy as np

from kvcore.errors import ArgumentError
from kvcore.results import DeltaTables, FlashInferTables, Tables

cnp.import_array()


cdef extern from "structmember.h":
    """
    static Py_ssize_t slot_offset(PyObject* descriptor) {
      return reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member->offset;
    }
    """
    Py_ssize_t slot_offset(object descriptor)
    object PyType_GenericAlloc(type cls, Py_ssize_t items)


@cython.final
@cython.internal
cdef class Record:
    """Makes instances of a dataclass with slots, whose `__init__` would take longer than a step."""

    cdef type cls
    cdef vector[Py_ssize_t] offsets

    def __cinit__(self, cls):
        self.cls = cls
        for each in dataclasses.fields(cls):
            self.offsets.push_back(slot_offset(getattr(cls, each.name)))

    cdef object make(self, list values):
        made = PyType_GenericAlloc(self.cls, 0)
        cdef size_t i
        for i in range(self.offsets.size()):
            value = values[i]
            Py_INCREF(value)
            (<PyObject**>(<char*><PyObject*>made + self.offsets[i]))[0] = <PyObject*>value
        return made


cdef Record DENSE_TABLES = Record(Tables), FLASHINFER_TABLES = Record(FlashInferTables)

cdef tuple NAMES = tuple([kFieldNames[field].decode() for field in range(kFieldCount)])
cdef dict DTYPES = {
    "positions": np.int64, "slot_mapping": np.int64, "moves": np.int64, "samples": np.bool_
}


cdef inline bint in_form(int field, bint dense) noexcept:
    return field < <int>Field.kIndptr if dense else field != <int>Field.kBlockTable


cdef enum Form:
    DENSE, DELTA, FLASHINFER


cdef int read_form(object form) except -1:
    if isinstance(form, str):
        if form == "dense":
            return DENSE
        if form == "delta":
            return DELTA
        if form == "flashinfer":
            return FLASHINFER
    raise ArgumentError(f"form is {form!r} but must be 'dense', 'delta' or 'flashinfer'")


cdef int64_t read_pad(object value, str name, int bits) except? -2:
    cdef int64_t pad
    try:
        pad = value if type(value) is int else operator.index(value)
        if bits == 64 or INT32_MIN <= pad <= INT32_MAX:
            return pad
    except TypeError:
        raise ArgumentTypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    except OverflowError:
        pass
    raise ArgumentError(f"{name} is {value}, which does not fit in int{bits}")


cdef int64_t read_index(object value, str name) except -1:
    cdef int64_t index = read_pad(value, name, 32)
    if index < 0:
        raise ArgumentError(f"{name} is {value} but cannot be negative")
    return index


cdef cnp.ndarray read_buffer(object buffer, int field):
    cdef cnp.ndarray array
    cdef int axis, dims = 2 if is_matrix(<Field>field) else 1
    name = NAMES[field]
    if cnp.PyArray_Check(buffer):
        array = buffer
    else:
        try:
            # Both of these share the memory or fail, where asarray might fill a copy.
            is_tensor = hasattr(buffer, "__dlpack__") and hasattr(buffer, "numpy")
            array = buffer.numpy() if is_tensor else np.asarray(memoryview(buffer))
        except (TypeError, RuntimeError) as error:
            raise ArgumentTypeError(
                f"the buffer for {name} must be a NumPy array or a CPU tensor: {error}"
            ) from None
    cdef int number = cnp.PyArray_TYPE(array)
    cdef bint is_flag = number in (cnp.NPY_BOOL, cnp.NPY_INT8, cnp.NPY_UINT8)
    cdef bint is_index = cnp.PyTypeNum_ISSIGNED(number) and cnp.PyArray_ITEMSIZE(array) >= 4
    if not cnp.PyArray_ISNOTSWAPPED(array) or not (
        is_index or (is_flag and field == <int>Field.kSamples)
    ):
        raise ArgumentTypeError(f"the buffer for {name} must be int32 or int64, not {array.dtype}")
    if cnp.PyArray_NDIM(array) != dims:
        raise ArgumentError(f"the buffer for {name} has {array.ndim} dimensions but needs {dims}")
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ArgumentError(f"the buffer for {name} is read-only")
    for axis in range(dims):
        if cnp.PyArray_STRIDE(array, axis) == 0 and cnp.PyArray_DIM(array, axis) > 1 and array.size:
            raise ArgumentError(f"the buffer for {name} is broadcast, so its entries overlap")
    return array


cdef list read_out(object out, bint dense):
    """The caller's buffer for each field, or None."""
    cdef list given = [None] * kFieldCount
    cdef int field
    if type(out) is not dict and not isinstance(out, Mapping):
        named = {name: getattr(out, name) for name in NAMES if hasattr(out, name)}
        if not named:
            raise ArgumentTypeError(
                f"out must map the names of tables to buffers, not be a {type(out).__name__}"
            )
        out = named
    for name, buffer in out.items():
        field = NAMES.index(name) if name in NAMES else -1
        if field < 0 or not in_form(field, dense):
            known = ", ".join([NAMES[i] for i in range(kFieldCount) if in_form(i, dense)])
            raise ArgumentError(
                f"out has {name!r}, but the tables of form={'dense' if dense else 'flashinfer'!r} "
                f"are {known}"
            )
        if buffer is not None:
            given[field] = read_buffer(buffer, field)
    return given


cdef inline FieldShape shape_of_array(cnp.ndarray array) noexcept:
    cdef FieldShape shape
    shape.rows = cnp.PyArray_DIM(array, 0)
    shape.columns = cnp.PyArray_DIM(array, 1) if cnp.PyArray_NDIM(array) == 2 else 1
    return shape


cdef inline void describe(cnp.ndarray array, TableBuffer* buffer) noexcept:
    cdef FieldShape shape = shape_of_array(array)
    buffer.data = cnp.PyArray_DATA(array)
    buffer.item_size = cnp.PyArray_ITEMSIZE(array)
    buffer.rows, buffer.columns = shape.rows, shape.columns
    buffer.row_stride = cnp.PyArray_STRIDE(array, 0)
    buffer.column_stride = cnp.PyArray_STRIDE(array, cnp.PyArray_NDIM(array) - 1)


cdef inline cnp.ndarray view_of(cnp.ndarray store, int dims, FieldShape shape, bint is_patched):
    """Unless it is patched, the view is contiguous and writable."""
    cdef cnp.npy_intp[2] sizes = [shape.rows, shape.columns]
    cdef cnp.ndarray view = cnp.PyArray_New(
        cnp.ndarray, dims, sizes, cnp.PyArray_TYPE(store),
        cnp.PyArray_STRIDES(store) if is_patched else NULL, cnp.PyArray_DATA(store), 0,
        0 if is_patched else cnp.NPY_ARRAY_WRITEABLE, None
    )
    cnp.set_array_base(view, store)
    return view


cdef inline bint is_view_of(
    cnp.ndarray view, cnp.ndarray store, int dims, FieldShape shape, bint is_patched
) noexcept:
    """Is it still what `view_of` would make? Whoever had it may have set its shape, type or flags."""
    if view is None or cnp.PyArray_NDIM(view) != dims:
        return False
    cdef FieldShape own = shape_of_array(view)
    if own.rows != shape.rows or own.columns != shape.columns:
        return False
    if cnp.PyArray_DESCR(view) != cnp.PyArray_DESCR(store):
        return False
    if is_patched:
        return (
            cnp.PyArray_STRIDE(view, 0) == cnp.PyArray_STRIDE(store, 0)
            and cnp.PyArray_STRIDE(view, 1) == cnp.PyArray_STRIDE(store, 1)
        )
    return cnp.PyArray_ISCARRAY(view)


@cython.final
@cython.internal
cdef class TableArrays:
    """A step's own buffers. They only grow, and every view keeps its buffer alive."""

    cdef list stores  # flat, by field
    cdef list views  # the last of each, which serves again while the step keeps its shape
    cdef cnp.ndarray patched_part  # the same for `patched`
    cdef cnp.ndarray patched  # the block table that keeps its rows in place from step to step
    cdef WrittenTable written  # to that
    cdef Claim claim  # on the caller's block table that was patched last

    def __cinit__(self):
        self.stores, self.views = [None] * kFieldCount, [None] * kFieldCount

    cdef list choose(
        self, BlockManager* manager, const StepShape& shape, bint dense, bint patch, list given,
        TableBuffers* buffers
    ):
        """The values of a form, in the order of its class. Points `buffers` at its arrays."""
        cdef list arrays = [shape.max_query_len, shape.max_seq_len]
        cdef int field
        cdef TableBuffer* buffer
        for field in range(kFieldCount):
            if not in_form(field, dense):
                continue
            array, buffer = None if given is None else given[field], &buffers[0][<Field>field]
            if patch and field == <int>Field.kBlockTable and array is None:
                array = self.patched_view(shape_of(<Field>field, shape))
                describe(<cnp.ndarray>array, buffer)
                buffers.written = &self.written
            else:
                if array is None and field == <int>Field.kCuSeqLensK and shape.context > INT32_MAX:
                    array = np.empty(shape.rows + 1, np.int64)
                elif array is None:
                    array = self.view(field, shape_of(<Field>field, shape))
                describe(<cnp.ndarray>array, buffer)
                if field == <int>Field.kBlockTable:
                    if patch:
                        self.claim = claim_for(
                            self.claim, manager, buffers.view, array, buffer[0],
                            buffers.changes != NULL,
                        )
                        buffers.written = &self.claim.written
                    elif CLAIMS:
                        end_claims(extent_of(buffer[0]), None)
            arrays.append(array)
        return arrays

    cdef cnp.ndarray view(self, int field, FieldShape shape):
        cdef int dims = 2 if is_matrix(<Field>field) else 1
        cdef cnp.ndarray store = <cnp.ndarray>self.stores[field]
        cdef cnp.ndarray view = <cnp.ndarray>self.views[field]
        if is_view_of(view, store, dims, shape, False):
            return view
        cdef size_t size = shape.rows * shape.columns
        if store is None or size > <size_t>cnp.PyArray_DIM(store, 0):
            size = max(size, 1 if store is None else 2 * cnp.PyArray_DIM(store, 0))
            store = self.stores[field] = np.empty(size, DTYPES.get(NAMES[field], np.int32))
        view = self.views[field] = view_of(store, dims, shape, False)
        return view

    cdef cnp.ndarray patched_view(self, FieldShape shape):
        if is_view_of(self.patched_part, self.patched, 2, shape, True):
            return self.patched_part
        cdef FieldShape room
        room.rows = room.columns = 0
        if self.patched is not None:
            room = shape_of_array(self.patched)
        if self.patched is None or shape.rows > room.rows or shape.columns > room.columns:
            rows = max(shape.rows, 2 * room.rows) if shape.rows > room.rows else max(room.rows, 1)
            wider = shape.columns > room.columns
            columns = shape.columns + shape.columns // 2 if wider else max(room.columns, 1)
            self.patched = np.empty((rows, columns), np.int32)
            self.patched.flags.writeable = False
            self.written.lines.clear()
        self.patched_part = view_of(self.patched, 2, shape, True)
        return self.patched_part


cdef cnp.ndarray as_matrix(const void* items, size_t rows, size_t columns):
    """A copy of records that consist of int32."""
    cdef cnp.npy_intp[2] sizes = [rows, columns]
    cdef cnp.ndarray matrix = cnp.PyArray_SimpleNew(2, sizes, cnp.NPY_INT32)
    if rows > 0:
        memcpy(cnp.PyArray_DATA(matrix), items, cnp.PyArray_NBYTES(matrix))
    return matrix


cdef object delta_tables(list values, const TableChanges& changes):
    """`values` are those of the dense form."""
    table = values.pop()
    moved_rows = as_matrix(changes.moved_rows.const_data(), changes.moved_rows.size(), 2)
    entries = as_matrix(changes.entries.const_data(), changes.entries.size(), 3)
    return DeltaTables(*values, table.shape, moved_rows, changes.moved_width, entries)
