// Reading Python arguments, and making NumPy results. `name` words the error.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "bindings/errors.hpp"
#include "containers/buffer.hpp"
#include "containers/fail.hpp"
#include "kvcore/scope.hpp"

namespace kvcore::bindings {

namespace py = pybind11;

// Without a GIL, another thread could change an array between its check and its use.
#ifdef Py_GIL_DISABLED
inline constexpr bool kMayBorrow = false;
#else
inline constexpr bool kMayBorrow = true;
#endif

// An int of one digit, which covers every vocabulary, is read without a call.
inline bool read_small(PyObject* object, std::int32_t& out) noexcept {
  if (!PyLong_CheckExact(object)) return false;
  auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030C0000
  if (PyUnstable_Long_IsCompact(number) == 0) return false;
  out = static_cast<std::int32_t>(PyUnstable_Long_CompactValue(number));
#else
  const Py_ssize_t digits = Py_SIZE(number);
  if (digits < -1 || digits > 1) return false;
  out = digits == 0 ? 0 : static_cast<std::int32_t>(digits * number->ob_digit[0]);
#endif
  return true;
}

// 32-bit integers from an int, an iterable of ints, an integer array or a CPU tensor. A contiguous
// int32 array is borrowed if it may be.
class Ints {
 public:
  enum class Shape : std::uint8_t {
    kVector,
    kVectorOrScalar,
    kRows,  // each item may be an int, several, or None; short rows are padded with -1
  };

  Ints(py::handle source, const char* name, Shape shape = Shape::kVector) {
    if (shape != Shape::kVector && read_small(source.ptr(), scalar_)) {
      view_scalar();
    } else {
      read(source, name, shape);
    }
  }
  Ints(const Ints&) = delete;
  Ints& operator=(const Ints&) = delete;

  [[nodiscard]] std::span<const std::int32_t> view() const noexcept { return view_; }
  [[nodiscard]] bool is_scalar() const noexcept { return is_scalar_; }
  [[nodiscard]] std::size_t rows() const noexcept { return rows_; }
  [[nodiscard]] std::size_t columns() const noexcept { return columns_; }

 private:
  void view_scalar() noexcept {
    is_scalar_ = true;
    view_ = {&scalar_, 1};
  }
  void read(py::handle source, const char* name, Shape shape);
  void read_array(const py::array& array, const char* name, Shape shape);
  void read_items(py::handle items, const char* name, Shape shape);
  void read_rows(py::handle items, const char* name);

  std::span<const std::int32_t> view_;
  Buffer<std::int32_t> converted_;
  py::object borrowed_;
  std::int32_t scalar_ = 0;
  bool is_scalar_ = false;
  std::size_t rows_ = 1;
  std::size_t columns_ = 1;
};

// Not given, or None.
inline bool is_absent(py::handle source) noexcept { return !source || source.is_none(); }

// From 0 to kMaxCount.
std::uint32_t read_count(py::handle source, const char* name);
// As read_count(), where more than kMaxCount means the same as kMaxCount.
std::uint32_t read_limit(py::handle source, const char* name);
std::uint64_t read_hash(py::handle source, const char* name);
// As a flat array of uint64, which is borrowed if it may be.
py::array read_hashes(py::handle source);
bool read_flag(py::handle source, const char* name);
double read_number(py::handle source, const char* name);
Label read_label(py::handle source, const char* name);

// The place of `name` among `count` names.
template <class NameOf>
std::uint32_t read_choice(py::handle name, const char* what, std::size_t count, NameOf name_of) {
  if (!py::isinstance<py::str>(name)) fail_type(what, "a name", name);
  std::string known;
  for (std::uint32_t i = 0; i < count; ++i) {
    if (name.equal(py::str(name_of(i)))) return i;
    known += compose(i == 0 ? "'" : ", '", name_of(i), "'");
  }
  fail(ErrorKind::kArgument, what, " is ", std::string(py::repr(name)), " but must be one of ",
       known);
}

std::vector<Media> read_media(py::handle media);
Scope read_scope(py::handle salt, py::handle adapter, py::handle media);

py::array_t<std::int32_t> to_array(std::span<const std::int32_t> values);
py::array_t<std::int64_t> to_array(std::span<const std::uint64_t> values);

py::array_t<std::int64_t> to_array(std::span<const std::int64_t> values);

// A row for each, of its two members.
template <class Value, class Pair>
py::array to_pairs(const std::vector<Pair>& pairs) {
  py::array_t<Value> array({pairs.size(), std::size_t{2}});
  for (auto* out = array.mutable_data(); const auto& [first, second] : pairs) {
    *out++ = first;
    *out++ = second;
  }
  return array;
}

// A field of each record. Counts become int64, so that arithmetic on them does not wrap.
template <class Record, class Field>
py::array to_column(std::span<const Record> records, Field field) {
  using Value = std::decay_t<std::invoke_result_t<Field, const Record&>>;
  py::array_t<std::conditional_t<std::is_same_v<Value, std::uint32_t>, std::int64_t, Value>> values(
      static_cast<py::ssize_t>(records.size()));
  std::ranges::transform(records, values.mutable_data(), field);
  return values;
}

}  // namespace kvcore::bindings
