#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "bindings/classes.hpp"
#include "kvcore/events.hpp"

namespace kvcore::bindings {

// The events of one call. It makes a Python object for one only when that is asked for.
struct Events {
  std::vector<CacheEvent> all;
  pybind11::object event_class;
  pybind11::tuple tier_names;
  pybind11::tuple groups;
};

}  // namespace kvcore::bindings

template <>
class pybind11::detail::type_caster<kvcore::bindings::Events>
    : public kvcore::bindings::ConstructedCaster<kvcore::bindings::Events> {};
