#include "bindings/convert.hpp"

#include <pybind11/critical_section.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "bindings/errors.hpp"
#include "containers/fail.hpp"

namespace kvcore::bindings {
namespace {

constexpr const char* kIntegers = "a list, array or CPU tensor of integers";

py::object steal(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// Saturates at the ends of int64. Gives nothing for what is no integer.
std::optional<std::int64_t> as_integer(py::handle source) {
  if (std::int32_t small = 0; read_small(source.ptr(), small)) return small;
  if (PyBool_Check(source.ptr()) || PyIndex_Check(source.ptr()) == 0) return std::nullopt;
  PyObject* index = PyNumber_Index(source.ptr());
  if (index == nullptr && PyErr_ExceptionMatches(PyExc_TypeError) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(steal(index).ptr(), &overflow);
  return overflow == 0 ? value : overflow * std::numeric_limits<std::int64_t>::max();
}

std::int64_t read_integer(py::handle source, const char* name) {
  const std::optional<std::int64_t> value = as_integer(source);
  if (!value) fail_type(name, "an integer", source);
  return *value;
}

// The quick way for an item of a list. It gives up on anything that needs its name for a message.
bool read_item(PyObject* item, std::int32_t& out) {
  if (read_small(item, out)) return true;
  if (PySequence_Check(item) != 0) return false;
  const std::optional<std::int64_t> value = as_integer(item);
  if (!value || !std::in_range<std::int32_t>(*value)) return false;
  out = static_cast<std::int32_t>(*value);
  return true;
}

// The same for a row that is an integer or a list of small ints. It may give up halfway.
bool append_plain(PyObject* row, std::vector<std::int32_t>& values) {
  if (!PyList_Check(row) && !PyTuple_Check(row)) return read_item(row, values.emplace_back());
  const py::scoped_critical_section unchanged(row);
  const std::span items(PySequence_Fast_ITEMS(row),
                        static_cast<std::size_t>(PySequence_Fast_GET_SIZE(row)));
  return std::ranges::all_of(
      items, [&](PyObject* item) { return read_small(item, values.emplace_back()); });
}

[[noreturn]] void fail_range(const std::string& name, py::handle value) {
  fail(ErrorKind::kArgument, name, " is ", std::string(py::str(value)), " but must be from 0 to ",
       kMaxCount);
}

std::int32_t read_int32(py::handle source, const std::string& name) {
  const std::int64_t value = read_integer(source, name.c_str());
  if (!std::in_range<std::int32_t>(value)) fail_range(name, source);
  return static_cast<std::int32_t>(value);
}

template <class Wide>
void narrow(const py::array& array, const char* name, Buffer<std::int32_t>& out) {
  const py::array_t<Wide, py::array::c_style | py::array::forcecast |
                              py::detail::npy_api::NPY_ARRAY_ALIGNED_>
      wide(array);
  const std::span<const Wide> values(wide.data(), static_cast<std::size_t>(wide.size()));
  std::int32_t* target = out.extend(values.size());
  // Adding 2^31 moves the range of int32 to that of uint32, and unsigned input has only its top
  // half.
  std::uint64_t high = 0;
  for (const Wide value : values) {
    const auto bits = static_cast<std::uint64_t>(value);
    high |= std::is_signed_v<Wide> ? (bits + (std::uint64_t{1} << 31U)) >> 32U : bits >> 31U;
    *target++ = static_cast<std::int32_t>(value);
  }
  if (high == 0) return;
  const auto bad = std::ranges::find_if_not(values, std::in_range<std::int32_t, Wide>);
  fail_range(compose(name, "[", bad - values.begin(), "]"), py::int_(*bad));
}

py::array as_array(py::handle source, const char* name) {
  try {
    return py::module_::import("numpy").attr("asarray")(source);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_RuntimeError)) throw;
    throw py::type_error(
        compose(name, " must be ", kIntegers, ": ", std::string(py::str(error.value()))));
  }
}

void check_size(std::size_t size, const char* name) {
  if (size <= kMaxLength) return;
  fail(ErrorKind::kCapacity, name, " has ", size, " entries; the most is ", kMaxLength);
}

// A range can promise more items than there is memory for.
py::object list_items(py::handle source, const char* name) {
  const Py_ssize_t size = PyObject_LengthHint(source.ptr(), 0);
  if (size < 0) throw py::error_already_set();
  check_size(static_cast<std::size_t>(size), name);
  return steal(PySequence_List(source.ptr()));
}

// Text and bytes iterate, but not over what the caller meant; sets and dicts have no order to
// trust.
bool is_ordered_collection(py::handle source) {
  PyObject* object = source.ptr();
  return !PyUnicode_Check(object) && !PyBytes_Check(object) && !PyByteArray_Check(object) &&
         !PyAnySet_Check(object) && !PyDict_Check(object) &&
         (PySequence_Check(object) != 0 || PyIter_Check(object) != 0) &&
         !py::hasattr(source, "keys");
}

std::uint64_t hash_of(PyObject* number, const char* name) {
  static_assert(sizeof(std::size_t) == sizeof(std::uint64_t));
  const std::uint64_t hash = PyLong_AsSize_t(number);  // much faster than as a long long
  if (hash == UINT64_MAX && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    fail(ErrorKind::kArgument, name, " is ", std::string(py::str(number)),
         " but must be from 0 to 2**64 - 1");
  }
  return hash;
}

}  // namespace

void Ints::read(py::handle source, const char* name, Shape shape) {
  PyObject* object = source.ptr();
  if (PyList_Check(object) || PyTuple_Check(object)) {
    read_items(source, name, shape);
  } else if (PyLong_Check(object) && shape != Shape::kVector) {
    scalar_ = read_int32(source, name);
    view_scalar();
  } else if (py::isinstance<py::array>(source)) {
    read_array(py::reinterpret_borrow<py::array>(source), name, shape);
  } else if (py::hasattr(source, "__array__") ||
             (is_ordered_collection(source) && PyObject_CheckBuffer(object) != 0)) {
    read_array(as_array(source, name), name, shape);
  } else if (is_ordered_collection(source)) {
    read_items(list_items(source, name), name, shape);
  } else {
    fail_type(name, shape == Shape::kVectorOrScalar ? "an integer, or a list of them" : kIntegers,
              source);
  }
}

void Ints::read_array(const py::array& array, const char* name, Shape shape) {
  const py::dtype type = array.dtype();
  const auto size = static_cast<std::size_t>(array.size());
  if (type.kind() != 'i' && type.kind() != 'u' && size > 0) {
    throw py::type_error(compose(name, " must hold integers, not ", std::string(py::str(type))));
  }
  const py::ssize_t dims = array.ndim();
  if (dims > (shape == Shape::kRows ? 2 : 1) || (dims == 0 && shape == Shape::kVector)) {
    fail(ErrorKind::kArgument, name, " has ", dims, " dimensions but must have ",
         shape == Shape::kRows ? "1 or 2" : "1");
  }
  check_size(size, name);
  is_scalar_ = dims == 0;
  if (dims > 0) rows_ = static_cast<std::size_t>(array.shape(0));
  if (dims > 1) columns_ = static_cast<std::size_t>(array.shape(1));
  if (size == 0) return;

  constexpr int kPlain =
      py::detail::npy_api::NPY_ARRAY_C_CONTIGUOUS_ | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
  if (type.kind() == 'i' && type.itemsize() == 4 && type.byteorder() == '=' &&
      (array.flags() & kPlain) == kPlain) {
    borrowed_ = array;
    view_ = {static_cast<const std::int32_t*>(array.data()), size};
    if constexpr (!kMayBorrow) {
      converted_.append(view_);
      view_ = converted_.view();
    }
    return;
  }
  if (type.kind() == 'i') {
    narrow<std::int64_t>(array, name, converted_);
  } else {
    narrow<std::uint64_t>(array, name, converted_);
  }
  view_ = converted_.view();
}

// `items` is a list or a tuple.
void Ints::read_items(py::handle items, const char* name, Shape shape) {
  const py::scoped_critical_section unchanged(items);
  PyObject** item = PySequence_Fast_ITEMS(items.ptr());
  const auto size = static_cast<std::size_t>(PySequence_Fast_GET_SIZE(items.ptr()));
  std::int32_t* target = converted_.extend(size);
  rows_ = size;
  view_ = converted_.view();
  std::size_t done = 0;
  while (done < size && read_small(item[done], target[done])) ++done;
  if (done == size) return;

  // From here on Python code may run, and change a list under our feet.
  const py::tuple fixed = steal(PySequence_Tuple(items.ptr()));
  if (shape == Shape::kRows) {
    read_rows(fixed, name);
    return;
  }
  if (fixed.size() != size) fail(ErrorKind::kState, name, " changed while it was being read");
  for (; done < size; ++done) {
    PyObject* value = PyTuple_GET_ITEM(fixed.ptr(), done);
    if (read_item(value, target[done])) continue;
    target[done] = read_int32(value, compose(name, "[", done, "]"));
  }
}

void Ints::read_rows(py::handle items, const char* name) {
  std::vector<std::int32_t> values;
  std::vector<std::size_t> sizes;
  for (const py::handle item : items) {
    const std::size_t before = values.size();
    if (!item.is_none() && !append_plain(item.ptr(), values)) {
      const Ints row(item, compose(name, "[", sizes.size(), "]").c_str(), Shape::kVectorOrScalar);
      values.resize(before);
      values.insert(values.end(), row.view().begin(), row.view().end());
    }
    sizes.push_back(values.size() - before);
    columns_ = std::max(columns_, sizes.back());
  }
  rows_ = sizes.size();
  check_size(rows_ * columns_, name);
  converted_.truncate(0);
  std::int32_t* target = converted_.extend(rows_ * columns_);
  const std::int32_t* source = values.data();
  for (const std::size_t size : sizes) {
    target = std::fill_n(std::copy_n(source, size, target), columns_ - size, -1);
    source += size;
  }
  view_ = converted_.view();
}

std::uint32_t read_count(py::handle source, const char* name) {
  const std::int64_t value = read_integer(source, name);
  if (value < 0 || std::cmp_greater(value, kMaxCount)) fail_range(name, source);
  return static_cast<std::uint32_t>(value);
}

std::uint32_t read_limit(py::handle source, const char* name) {
  const std::int64_t value = read_integer(source, name);
  if (value < 0) fail_range(name, source);
  return static_cast<std::uint32_t>(std::min<std::int64_t>(value, kMaxCount));
}

std::uint64_t read_hash(py::handle source, const char* name) {
  if (PyBool_Check(source.ptr()) || PyIndex_Check(source.ptr()) == 0) {
    fail_type(name, "an integer", source);
  }
  const auto number = py::reinterpret_steal<py::object>(PyNumber_Index(source.ptr()));
  if (!number) throw py::error_already_set();
  return hash_of(number.ptr(), name);
}

py::array read_hashes(py::handle source) {
  constexpr int kPlain =
      py::detail::npy_api::NPY_ARRAY_C_CONTIGUOUS_ | py::detail::npy_api::NPY_ARRAY_ALIGNED_;
  if (py::isinstance<py::array_t<std::uint64_t>>(source)) {
    auto array = py::reinterpret_borrow<py::array>(source);
    if (array.ndim() == 1 && (array.flags() & kPlain) == kPlain) {
      return kMayBorrow ? array : py::array(array.attr("copy")());
    }
  }
  if (py::isinstance<py::array>(source)
          ? py::reinterpret_borrow<py::array>(source).ndim() != 1
          : !PyList_Check(source.ptr()) && !PyTuple_Check(source.ptr())) {
    fail_type("an event's hashes", "a flat list or array of integers", source);
  }
  const py::tuple items(py::reinterpret_borrow<py::object>(source));
  py::array_t<std::uint64_t> array(static_cast<py::ssize_t>(items.size()));
  for (std::uint64_t* out = array.mutable_data(); const py::handle item : items) {
    constexpr const char* kName = "an event's hash";
    *out++ = PyLong_CheckExact(item.ptr()) ? hash_of(item.ptr(), kName) : read_hash(item, kName);
  }
  return array;
}

bool read_flag(py::handle source, const char* name) {
  py::detail::make_caster<bool> flag;
  if (!flag.load(source, false)) fail_type(name, "True or False", source);
  return static_cast<bool>(flag);
}

double read_number(py::handle source, const char* name) {
  const double value = PyFloat_AsDouble(source.ptr());
  if (value == -1 && PyErr_Occurred() != nullptr) {
    if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw py::error_already_set();
    PyErr_Clear();
    fail_type(name, "a number", source);
  }
  return value;
}

Label read_label(py::handle source, const char* name) {
  PyObject* object = source.ptr();
  if (is_absent(source)) return {};
  if (PyBytes_Check(object))
    return {Label::Type::kBytes, py::reinterpret_borrow<py::bytes>(source)};
  if (PyUnicode_Check(object)) {
    return {Label::Type::kText,
            py::bytes(steal(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass")))};
  }
  if (PyBool_Check(object) || PyIndex_Check(object) == 0) {
    fail_type(name, "a str, bytes or int", source);
  }
  read_integer(source, name);  // for its type errors
  return {Label::Type::kInteger, py::str(steal(PyNumber_ToBase(object, 10)))};
}

std::vector<Media> read_media(py::handle media) {
  std::vector<Media> ranges;
  if (is_absent(media) || (PyTuple_Check(media.ptr()) && PyTuple_GET_SIZE(media.ptr()) == 0)) {
    return ranges;
  }
  if (!is_ordered_collection(media)) fail_type("media", "a list of (start, end, digest)", media);
  for (const py::handle item : steal(PySequence_Tuple(media.ptr()))) {
    if (!is_ordered_collection(item)) fail_type("each of media", "(start, end, digest)", item);
    const py::tuple range = steal(PySequence_Tuple(item.ptr()));
    if (range.size() != 3) {
      fail(ErrorKind::kArgument, "media[", ranges.size(), "] has ", range.size(),
           " items but must be (start, end, digest)");
    }
    ranges.push_back({.start = read_count(range[0], "a media range's start"),
                      .end = read_count(range[1], "a media range's end"),
                      .digest = read_label(range[2], "a media range's digest")});
  }
  return ranges;
}

Scope read_scope(py::handle salt, py::handle adapter, py::handle media) {
  return {.salt = read_label(salt, "salt"),
          .adapter = read_label(adapter, "adapter"),
          .media = read_media(media)};
}

py::array_t<std::int64_t> to_array(std::span<const std::int64_t> values) {
  return py::array_t<std::int64_t>(static_cast<py::ssize_t>(values.size()), values.data());
}

py::array_t<std::int64_t> to_array(std::span<const std::uint64_t> values) {
  return to_array(std::span(reinterpret_cast<const std::int64_t*>(values.data()), values.size()));
}

py::array_t<std::int32_t> to_array(std::span<const std::int32_t> values) {
  py::array_t<std::int32_t> array(static_cast<py::ssize_t>(values.size()));
  std::ranges::copy(values, array.mutable_data());
  return array;
}

}  // namespace kvcore::bindings
