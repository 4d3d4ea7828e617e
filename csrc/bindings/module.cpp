#include <exception>

#include "bindings/bridge.hpp"
#include "bindings/classes.hpp"
#include "bindings/errors.hpp"

namespace py = pybind11;

PYBIND11_MODULE(_core, module, py::mod_gil_not_used()) {
  using namespace kvcore::bindings;
  module.doc() = "The manager, the allocator and the index. Import them from `kvcore`.";

  // Arguments arrive as plain objects, so that a bad one gets our message. pybind11's signatures
  // would only say `object`; each docstring begins with its own, which `inspect` can read.
  py::options options;
  options.disable_function_signatures();

  py::register_local_exception_translator([](std::exception_ptr error) {  // NOLINT: its signature
    guarded([&] { std::rethrow_exception(error); });
  });
  bind_allocator(module);
  bind_index(module);
  bind_manager(module);
  bind_router(module);
  bind_packing(module);
  bind_survey(module);
  bind_kernels(module);
  bind_native(module);
  module.attr("_bridge") = py::capsule(&bridge(), kBridgeName);
}
