// What the files that bind BlockManager's methods share.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "bindings/classes.hpp"
#include "bindings/convert.hpp"
#include "bindings/events.hpp"
#include "bindings/keeping.hpp"
#include "kvcore/manager.hpp"

namespace kvcore::bindings {

namespace py = pybind11;

py::tuple name_tiers(const BlockManager& manager);

// The manager, with what its Python object needs to answer quickly.
struct Manager : BlockManager {
  using BlockManager::BlockManager;

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(drop_listeners->ptr());
    return hooks.traverse(visit, arg);
  }

  py::object results = py::module_::import("kvcore.results");
  py::object allocation_class = results.attr("Allocation");
  py::object retention_class = py::module_::import("kvcore.retention").attr("Retention");
  py::object hints_class = py::module_::import("kvcore.hints").attr("Hints");
  py::object segment_class = py::module_::import("kvcore.segment").attr("Segment");
  EventMaker event_maker;
  py::tuple tier_names = name_tiers(*this);  // from the device down
  py::tuple tiers;                           // as they were given
  py::tuple groups;
  Hooks hooks;
  std::shared_ptr<py::list> drop_listeners;
};

}  // namespace kvcore::bindings

template <>
class pybind11::detail::type_caster<kvcore::bindings::Manager>
    : public kvcore::bindings::ConstructedCaster<kvcore::bindings::Manager> {};

namespace kvcore::bindings {

SequenceId read_sequence(py::handle seq);
std::vector<SequenceId> read_victims(py::handle victims);

// Each is null where def_fast() got no such keyword.
AdmitOptions read_options(py::handle salt, py::handle adapter, py::handle media, py::handle max_hit,
                          py::handle store, py::handle exact, py::handle home);

void read_keeping(const Manager& manager, py::handle retention, py::handle kind,
                  AdmitOptions& options);

// The Python object for a new sequence or step.
template <class Id, class Wrap>
py::object wrap(py::handle self, Manager& manager, Id id, Wrap make) {
  PyObject* object = make(self.ptr(), &manager, id);
  if (object == nullptr) {
    manager.discard(id);
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(object);
}

// segments.cpp
// The tokens of what is given, which sets `segment` if it is one.
py::object read_segment(const Manager& manager, py::handle given, std::optional<Segment>& segment);
inline Ints read_tokens(const Manager& manager, py::handle given, AdmitOptions& options) {
  return {read_segment(manager, given, options.segment), "tokens"};
}
void bind_segments(py::module_& module, py::class_<Manager>& cls);

// tiers.cpp
std::vector<TierOptions> read_tiers(const py::tuple& tiers);
Prefix read_prefix(py::handle tokens, py::handle marks);
const std::string& tier_name(const BlockManager& manager, std::size_t tier);
py::object to_runs(Manager& manager, std::span<const RunInfo> runs);
void bind_tiers(py::class_<Manager>& cls);

// {tier name: value}
template <class Values>
py::dict by_tier(const BlockManager& manager, const Values& values) {
  py::dict named;
  for (std::size_t tier = 0; tier < values.size(); ++tier) {
    named[py::str(tier_name(manager, tier))] = values[tier];
  }
  return named;
}

// events.cpp
py::dict to_marks(std::span<const Prefix::Mark> marks);
void bind_events(py::class_<Manager>& cls);

// groups.cpp
py::tuple list_groups(py::handle groups);
std::vector<GroupOptions> read_groups(const py::tuple& groups);
Stripes read_stripes(py::handle stripes);
void bind_groups(py::class_<Manager>& cls);

// keeping.cpp
void read_quotas(py::handle quota, py::handle quotas, ManagerOptions& options);
void bind_keeping(py::module_& module, py::class_<Manager>& cls);

// own_tables.cpp
void bind_own_tables(py::class_<Manager>& cls);

// transfers.cpp
inline constexpr std::array kFidelities{"exact", "derived", "quantized"};
void bind_transfers(py::module_& module, py::class_<Manager>& manager);

}  // namespace kvcore::bindings
