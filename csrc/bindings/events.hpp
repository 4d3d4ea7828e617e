#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstddef>
#include <span>

#include "kvcore/events.hpp"

namespace kvcore::bindings {

// Makes `kvcore.CacheEvent`s. A request has dozens, so it shares what they have in common and
// fills their slots itself, in a fraction of the time that their __init__ takes.
class EventMaker {
 public:
  EventMaker();

  // They are of one call, and so have one storage. Their arrays become views of it.
  [[nodiscard]] pybind11::list make(std::span<const CacheEvent> events,
                                    const pybind11::tuple& tier_names,
                                    const pybind11::tuple& groups) const;

 private:
  static constexpr std::size_t kFields = 12;

  pybind11::object class_;
  std::array<Py_ssize_t, kFields> offsets_{};
  pybind11::tuple kinds_;
  pybind11::object no_hashes_;
  pybind11::object no_tokens_;
};

}  // namespace kvcore::bindings
