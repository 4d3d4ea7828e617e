// The router's index with numbered workers. kvcore/cluster/router.py gives them their names.
#include "kvcore/router.hpp"

#include <pybind11/critical_section.h>

#include <algorithm>
#include <array>
#include <list>
#include <memory>
#include <vector>

#include "bindings/classes.hpp"
#include "bindings/convert.hpp"
#include "bindings/errors.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/manager.hpp"

namespace kvcore::bindings {
namespace {

py::object interned(const char* text) {
  PyObject* object = PyUnicode_InternFromString(text);
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

struct Router : RouterIndex {
  using RouterIndex::RouterIndex;

  std::vector<py::object> tiers;  // names, fastest first
  py::object event_class = py::module_::import("kvcore.results").attr("CacheEvent");
  // Made once, since making a name costs more than reading its field.
  py::object kind = interned("kind"), tier = interned("tier"), hashes = interned("hashes"),
             parent = interned("parent"), tokens = interned("tokens"), salt = interned("salt"),
             adapter = interned("adapter"), media = interned("media"), groups = interned("groups"),
             group_hashes = interned("group_hashes"), layout = interned("layout");
  std::array<py::object, 4> kinds{interned("stored"), interned("removed"), interned("cleared"),
                                  interned("overflow")};
};

}  // namespace
}  // namespace kvcore::bindings

template <>
class pybind11::detail::type_caster<kvcore::bindings::Router>
    : public kvcore::bindings::ConstructedCaster<kvcore::bindings::Router> {};

namespace kvcore::bindings {
namespace {

bool is_empty_tuple(py::handle source) noexcept {
  return PyTuple_Check(source.ptr()) && PyTuple_GET_SIZE(source.ptr()) == 0;
}

std::uint16_t read_group_bits(py::handle source) {
  if (!PyList_Check(source.ptr()) && !PyTuple_Check(source.ptr())) {
    fail_type("an event's groups", "a tuple of numbers", source);
  }
  std::uint16_t bits = 0;
  for (const py::handle item : py::tuple(py::reinterpret_borrow<py::object>(source))) {
    const std::uint32_t group = read_count(item, "an event's group");
    if (group >= kMaxGroups) {
      fail(ErrorKind::kArgument, "an event's group is ", group, " but must be below ", kMaxGroups);
    }
    bits |= static_cast<std::uint16_t>(1U << group);
  }
  return bits;
}

template <class Names>
std::size_t position_of(const Names& names, py::handle name) {
  const auto found = std::ranges::find_if(
      names, [&](py::handle known) { return PyUnicode_Compare(known.ptr(), name.ptr()) == 0; });
  return static_cast<std::size_t>(found - names.begin());
}

// A new name goes to the end of `names`.
std::uint32_t number_tier(std::vector<py::object>& names, py::handle name) {
  const std::size_t number = position_of(names, name);
  if (number == names.size()) {
    if (number == RouterIndex::kMaxTiers) {
      fail(ErrorKind::kArgument, "tier ", std::string(py::repr(name)),
           " is one too many: an index tells at most ", RouterIndex::kMaxTiers, " apart");
    }
    names.push_back(py::reinterpret_steal<py::object>(PyUnicode_FromObject(name.ptr())));
  }
  return static_cast<std::uint32_t>(number);
}

py::object read_name(py::object name, const char* what) {
  if (!PyUnicode_Check(name.ptr())) fail_type(what, "a name", name);
  return name;
}

std::unique_ptr<Router> make_router(py::handle block_size, py::handle tiers) {
  auto router = std::make_unique<Router>(read_count(block_size, "block_size"));
  if (!PyList_Check(tiers.ptr()) && !PyTuple_Check(tiers.ptr())) {
    fail_type("tiers", "a list of names", tiers);
  }
  for (const py::handle name : tiers) {
    number_tier(router->tiers, read_name(py::reinterpret_borrow<py::object>(name), "each tier"));
  }
  return router;
}

// Events, and the objects that they borrow from.
struct Batch {
  std::vector<RouterIndex::Event> events;
  std::vector<py::object> tiers;  // for each event; null if it has none
  std::vector<py::array> hashes;
  std::list<Ints> tokens;
  std::list<std::vector<GroupOptions>> layouts;

  std::span<const std::uint64_t> borrow_hashes(py::handle source) {
    const py::array& array = hashes.emplace_back(read_hashes(source));
    return {static_cast<const std::uint64_t*>(array.data()),
            static_cast<std::size_t>(array.size())};
  }

  void add(const Router& router, py::handle source) {
    if (!py::isinstance(source, router.event_class)) {
      fail_type("each event", "a kvcore.CacheEvent", source);
    }
    const py::object name = read_name(source.attr(router.kind), "an event's kind");
    const std::size_t kind = position_of(router.kinds, name);
    if (kind == router.kinds.size()) {
      fail(ErrorKind::kArgument, "an event's kind is ", std::string(py::repr(name)),
           " but must be 'stored', 'removed', 'cleared' or 'overflow'");
    }
    RouterIndex::Event& event = events.emplace_back();
    py::object& tier = tiers.emplace_back();
    event.kind = static_cast<CacheEvent::Kind>(kind);
    if (event.kind != CacheEvent::Kind::kStored && event.kind != CacheEvent::Kind::kRemoved) return;
    tier = read_name(source.attr(router.tier), "an event's tier");
    event.hashes = borrow_hashes(source.attr(router.hashes));
    if (const py::object groups = source.attr(router.groups); !is_empty_tuple(groups)) {
      event.groups = read_group_bits(groups);
      event.group_hashes = borrow_hashes(source.attr(router.group_hashes));
    }
    if (event.kind != CacheEvent::Kind::kStored) return;
    if (const py::object layout = source.attr(router.layout); !is_empty_tuple(layout)) {
      event.layout = layouts.emplace_back(read_groups(list_groups(layout)));
    }
    event.parent = read_hash(source.attr(router.parent), "an event's parent");
    event.tokens = tokens.emplace_back(source.attr(router.tokens), "an event's tokens").view();
    event.scope = read_scope(source.attr(router.salt), source.attr(router.adapter),
                             source.attr(router.media));
  }
};

py::object apply(py::handle self, Router& router, py::handle worker, py::handle events) {
  if (!PyList_Check(events.ptr()) && !py::isinstance<py::iterable>(events)) {
    fail_type("events", "a list of kvcore.CacheEvent", events);
  }
  const std::uint64_t id = read_hash(worker, "worker");
  Batch batch;
  for (const py::handle event : events) batch.add(router, event);
  // No Python runs from here on, so no other thread sees a tier of a batch that is refused.
  const py::scoped_critical_section of_tiers(self);
  const std::size_t known = router.tiers.size();
  try {
    for (std::size_t i = 0; i < batch.events.size(); ++i) {
      if (batch.tiers[i]) batch.events[i].tier = number_tier(router.tiers, batch.tiers[i]);
    }
    return py::int_(router.apply(id, batch.events));
  } catch (const Error&) {
    router.tiers.resize(known);
    throw;
  }
}

py::object overlaps(py::handle self, Router& router, py::handle names, py::handle tokens,
                    py::handle salt, py::handle adapter, py::handle media) {
  if (!PyDict_Check(names.ptr())) fail_type("names", "a dict", names);
  const Scope scope = read_scope(salt, adapter, media);
  const auto found = router.overlaps(Ints(tokens, "tokens").view(), scope);
  py::dict workers;
  const py::scoped_critical_section unchanged(self, names);
  for (auto entry = found.begin(); entry != found.end();) {
    const RouterIndex::WorkerId id = entry->worker;
    py::dict tiers;
    for (; entry != found.end() && entry->worker == id; ++entry) {
      tiers[router.tiers.at(entry->tier)] = entry->blocks;
    }
    // Another thread may have removed the worker since.
    const auto name =
        py::reinterpret_borrow<py::object>(PyDict_GetItem(names.ptr(), py::int_(id).ptr()));
    if (name) workers[name] = tiers;
  }
  return workers;
}

// The same as an array, with a column for each of `workers` and a row for each tier that is in use.
py::object overlap_table(py::handle self, Router& router, py::handle workers, py::handle tokens,
                         py::handle salt, py::handle adapter, py::handle media) {
  const py::array columns = read_hashes(workers);
  const std::span ids(static_cast<const RouterIndex::WorkerId*>(columns.data()),
                      static_cast<std::size_t>(columns.size()));
  const Scope scope = read_scope(salt, adapter, media);
  const auto found = router.overlaps(Ints(tokens, "tokens").view(), scope);
  std::size_t rows = 0;
  for (const RouterIndex::Overlap& entry : found)
    rows = std::max<std::size_t>(rows, entry.tier + 1);
  py::array_t<double> table({rows, ids.size()});
  double* const cells = table.mutable_data();
  std::fill_n(cells, table.size(), 0.0);
  auto entry = found.begin();
  for (std::size_t column = 0; column < ids.size(); ++column) {
    // Both are usually in the order in which the workers came.
    if (entry == found.end() || entry->worker != ids[column]) {
      entry = std::ranges::lower_bound(found, ids[column], {}, &RouterIndex::Overlap::worker);
    }
    for (; entry != found.end() && entry->worker == ids[column]; ++entry) {
      cells[(entry->tier * ids.size()) + column] = entry->blocks;
    }
  }
  py::tuple tiers(rows);
  const py::scoped_critical_section of_tiers(self);
  for (std::size_t row = 0; row < rows; ++row) tiers[row] = router.tiers.at(row);
  return py::make_tuple(tiers, table);
}

constexpr Signature<2> kApply{
    .name = "apply", .required = 2, .parameters = {"worker", "events"}, .doc = nullptr};
constexpr Signature<5> kOverlaps{.name = "overlaps",
                                 .required = 5,
                                 .parameters = {"names", "tokens", "salt", "adapter", "media"},
                                 .doc = nullptr};
constexpr Signature<5> kOverlapTable{
    .name = "overlap_table",
    .required = 5,
    .parameters = {"workers", "tokens", "salt", "adapter", "media"},
    .doc = nullptr};

}  // namespace

void bind_router(py::module_& module) {
  py::class_<Router> cls(module, "RouterIndex", "Use `kvcore.cluster.RouterIndex`.");
  cls.def(py::init(&make_router));
  def_fast<kApply, apply>(cls);
  def_fast<kOverlaps, overlaps>(cls);
  def_fast<kOverlapTable, overlap_table>(cls);
  cls.def("remove_worker", [](Router& router, std::uint64_t id) { router.remove_worker(id); });
  cls.def("check", [](const Router& router) { router.check(); });
  cls.def("stats", [](const Router& router) {
    const RouterIndex::Stats now = router.stats();
    return py::make_tuple(now.workers, now.blocks, now.distinct_blocks, now.runs);
  });
  cls.def_property_readonly("block_size", [](const Router& router) { return router.block_size(); });
}

}  // namespace kvcore::bindings
