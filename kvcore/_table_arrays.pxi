# The NumPy arrays that Step.tables fills: the caller's, or the step's own. Part of _hot.pyx.

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT32_MIN, int64_t

from kvcore._bridge cimport (
    Field, FieldShape, TableBuffer, is_matrix, kFieldCount, kFieldNames, shape_of
)

import operator
from collections.abc import Mapping

import numpy as np

from kvcore.errors import ArgumentError
from kvcore.results import FlashInferTables, Tables

cnp.import_array()

cdef tuple NAMES = tuple([kFieldNames[field].decode() for field in range(kFieldCount)])
cdef dict DTYPES = {
    "positions": np.int64, "slot_mapping": np.int64, "moves": np.int64, "samples": np.bool_
}


cdef inline bint in_form(int field, bint dense) noexcept:
    return field < <int>Field.kIndptr if dense else field != <int>Field.kBlockTable


cdef bint is_dense(object form) except -1:
    if not isinstance(form, str) or (form != "dense" and form != "flashinfer"):
        raise ArgumentError(f"form is {form!r} but must be 'dense' or 'flashinfer'")
    return form == "dense"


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


@cython.final
@cython.internal
cdef class TableArrays:
    """A step's own buffers. They only grow, and every view keeps its buffer alive."""

    cdef list stores
    cdef list empties  # most steps have no copy and no move
    cdef uint64_t block_table_id

    def __cinit__(self):
        self.stores, self.empties = [None] * kFieldCount, [None] * kFieldCount

    cdef list choose(self, const StepShape& shape, bint dense, list given, TableBuffers* buffers):
        """The arrays of a form, in the order of its class, which `buffers` is pointed at."""
        cdef list arrays = []
        cdef int field
        for field in range(kFieldCount):
            if not in_form(field, dense):
                continue
            array = None if given is None else given[field]
            if array is None:
                array = self.view(field, shape_of(<Field>field, shape))
                if field == <int>Field.kBlockTable:
                    buffers.block_table_id = self.block_table_id
            describe(<cnp.ndarray>array, &buffers[0][<Field>field])
            arrays.append(array)
        return arrays

    cdef cnp.ndarray view(self, int field, FieldShape shape):
        cdef bint is_empty = shape.rows == 0 and field != <int>Field.kBlockTable
        if is_empty and self.empties[field] is not None:
            return <cnp.ndarray>self.empties[field]
        cdef cnp.ndarray store = <cnp.ndarray>self.stores[field]
        cdef FieldShape room
        room.rows = room.columns = 0
        if store is not None:
            room = shape_of_array(store)
        if store is None or shape.rows > room.rows or shape.columns > room.columns:
            store = self.grow(field, shape, room)

        cdef cnp.npy_intp[2] dims = [shape.rows, shape.columns]
        # The block table is only patched from step to step, so a caller's edit would last.
        cdef int flags = 0 if field == <int>Field.kBlockTable else cnp.NPY_ARRAY_WRITEABLE
        cdef cnp.ndarray view = cnp.PyArray_New(
            cnp.ndarray, cnp.PyArray_NDIM(store), dims, cnp.PyArray_TYPE(store),
            cnp.PyArray_STRIDES(store), cnp.PyArray_DATA(store), 0, flags, None
        )
        cnp.set_array_base(view, store)
        if is_empty:
            self.empties[field] = view
        return view

    cdef cnp.ndarray grow(self, int field, FieldShape shape, FieldShape room):
        rows = max(shape.rows, 2 * room.rows) if shape.rows > room.rows else max(room.rows, 1)
        if field == <int>Field.kBlockTable:
            wider = shape.columns > room.columns
            columns = shape.columns + shape.columns // 2 if wider else max(room.columns, 1)
            store = np.empty((rows, columns), np.int32)
            store.flags.writeable = False
            self.block_table_id += 1
        else:
            dims = [rows, shape.columns] if is_matrix(<Field>field) else [rows]
            store = np.empty(dims, DTYPES.get(NAMES[field], np.int32))
        self.stores[field] = store
        return store
