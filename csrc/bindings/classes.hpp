#pragma once

#include <pybind11/pybind11.h>

#include <atomic>

#include "containers/fail.hpp"

namespace kvcore::bindings {

// The C++ object inside an instance of its class. pybind11 alone would hand out raw memory for one
// whose __init__ has not run, as in a subclass that uses it too early.
template <class T>
[[gnu::always_inline]] inline T& constructed(pybind11::handle self) {
  // A thread that waited for a static's initializer would hold up the garbage collector.
  static constinit std::atomic<const pybind11::detail::type_info*> known = nullptr;
  const auto* type = known.load(std::memory_order_relaxed);
  if (type == nullptr) known = type = pybind11::detail::get_type_info(typeid(T), true);
  auto* instance = reinterpret_cast<pybind11::detail::instance*>(self.ptr());
  // Only in a subclass must the object be searched for, which pybind11 never does inline.
  const auto held = Py_TYPE(self.ptr()) == type->type
                        ? pybind11::detail::value_and_holder(instance, type, 0, 0)
                        : instance->get_value_and_holder(type);
  if (!held.holder_constructed()) {
    fail(ErrorKind::kState, "this ", Py_TYPE(self.ptr())->tp_name,
         " is used before its __init__ has run");
  }
  return *held.template value_ptr<T>();
}

template <class T>
class ConstructedCaster : public pybind11::detail::type_caster_base<T> {
 public:
  bool load(pybind11::handle source,
            bool /*convert*/) {  // NOLINT: pybind11 expects it to be hidden
    if (PyObject_TypeCheck(source.ptr(), this->typeinfo->type) == 0) return false;
    this->value = &constructed<T>(source);
    return true;
  }
};

void bind_allocator(pybind11::module_& module);
void bind_index(pybind11::module_& module);
void bind_manager(pybind11::module_& module);
void bind_router(pybind11::module_& module);
void bind_packing(pybind11::module_& module);
void bind_survey(pybind11::module_& module);
void bind_kernels(pybind11::module_& module);
void bind_native(pybind11::module_& module);

}  // namespace kvcore::bindings
