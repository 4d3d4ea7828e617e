// The table of <kvcore/python.h>, through which other extensions call kvcore.h.
#include <bit>

#include "bindings/bridge.hpp"
#include "bindings/errors.hpp"
#include "bindings/manager.hpp"
#include "capi/boundary.hpp"
#include "kvcore/python.h"

namespace kvcore::bindings {
namespace {

kvcore_manager* borrow_manager(PyObject* object) {
  BlockManager* manager = nullptr;
  guarded([&] {
    if (!py::isinstance<Manager>(object)) fail_type("manager", "a BlockManager", object);
    manager = &constructed<Manager>(object);
  });
  return reinterpret_cast<kvcore_manager*>(manager);
}

int borrow_sequence(PyObject* seq, kvcore_sequence* out) {
  return guarded(
      [&] { capi::require(out, "out") = std::bit_cast<kvcore_sequence>(read_sequence(seq)); });
}

int borrow_step(PyObject* step, kvcore_step* out) {
  return guarded([&] {
    kvcore_step& handle = capi::require(out, "out");
    StepId id;
    if (bridge().lend_step(step, &id) != 0) throw py::error_already_set();
    handle = std::bit_cast<kvcore_step>(id);
  });
}

int raise_for(kvcore_status status, const kvcore_error* error) {
  if (status == KVCORE_OK) return 0;
  const py::gil_scoped_acquire gil;
  return guarded([&] { capi::throw_for(status, error); });
}

#define KVCORE_ADDRESS(name) kvcore_##name,
constexpr kvcore_functions kFunctions{KVCORE_FUNCTIONS_1(KVCORE_ADDRESS) borrow_manager,
                                      borrow_sequence, borrow_step, raise_for,
                                      KVCORE_FUNCTIONS_2(KVCORE_ADDRESS)};

}  // namespace

void bind_native(py::module_& module) {
  module.attr("_native") = py::capsule(&kFunctions, KVCORE_CAPSULE);
}

}  // namespace kvcore::bindings
