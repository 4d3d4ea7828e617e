// Methods that are called once for each request or block. pybind11's dispatch, with keywords and
// defaults, takes longer than their work, so these use CPython's calling convention directly.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <tuple>

#include "bindings/classes.hpp"
#include "bindings/errors.hpp"
#include "containers/fail.hpp"

namespace kvcore::bindings {

// The first `required` parameters may be given by position. The rest are optional keywords.
template <std::size_t kCount>
struct Signature {
  const char* name;
  std::size_t required;
  std::array<const char*, kCount> parameters;
  const char* doc;
  std::size_t optional = 0;  // so many of those may be given by position too
};

// An argument that was not given is a null handle.
template <std::size_t kCount>
[[gnu::noinline]] std::array<pybind11::handle, kCount> match_arguments(
    const Signature<kCount>& signature, PyObject* const* values, std::size_t positional,
    PyObject* keywords) {
  const auto refuse = [&](const auto&... why) {
    throw pybind11::type_error(compose(signature.name, "() ", why...));
  };
  if (positional > signature.required + signature.optional) {
    refuse("takes ", signature.required + signature.optional, " positional arguments but got ",
           positional);
  }
  std::array<pybind11::handle, kCount> arguments;
  std::copy_n(values, positional, arguments.begin());
  for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
    const pybind11::handle keyword = PyTuple_GET_ITEM(keywords, i);
    const auto known = std::ranges::find_if(signature.parameters, [&](const char* parameter) {
      return PyUnicode_CompareWithASCIIString(keyword.ptr(), parameter) == 0;
    });
    if (known == signature.parameters.end()) {
      refuse("has no argument ", std::string(pybind11::repr(keyword)));
    }
    pybind11::handle& argument =
        arguments.at(static_cast<std::size_t>(known - signature.parameters.begin()));
    if (argument) refuse("got '", *known, "' twice");
    argument = values[positional + static_cast<std::size_t>(i)];
  }
  for (std::size_t i = positional; i < signature.required; ++i) {
    if (!arguments.at(i)) refuse("needs '", signature.parameters.at(i), "'");
  }
  return arguments;
}

// `kFunction` takes the Python object, the C++ object and the arguments, and returns a py::object.
template <const auto& kSignature, auto kFunction, class Class>
void def_fast(Class& cls) {
  constexpr auto kCall = [](PyObject* self, PyObject* const* values, Py_ssize_t positional,
                            PyObject* keywords) -> PyObject* {
    return guarded_object([&] {
      auto& object = constructed<typename Class::type>(self);
      std::array<pybind11::handle, kSignature.parameters.size()> given;
      if (keywords == nullptr && positional == kSignature.required) {
        std::copy_n(values, kSignature.required, given.begin());
      } else {
        given = match_arguments(kSignature, values, static_cast<std::size_t>(positional), keywords);
      }
      return std::apply([&](auto... arguments) { return kFunction(self, object, arguments...); },
                        given);
    });
  };
  // CPython stores every kind of method under one function type.
  static PyMethodDef method = {kSignature.name,
                               reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(+kCall)),
                               METH_FASTCALL | METH_KEYWORDS, kSignature.doc};
  cls.attr(kSignature.name) = pybind11::reinterpret_steal<pybind11::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(cls.ptr()), &method));
}

}  // namespace kvcore::bindings
