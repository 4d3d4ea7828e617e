#include <memory>
#include <utility>

#include "bindings/classes.hpp"
#include "bindings/convert.hpp"
#include "bindings/errors.hpp"
#include "containers/fail.hpp"
#include "kvcore/prefix_index.hpp"

namespace kvcore::bindings {
namespace {

// Releases its blocks when it is garbage-collected. The index never runs Python under its lock, so
// a destructor may take that lock.
struct OwnedHold {
  OwnedHold(std::shared_ptr<PrefixIndex> owner, PrefixIndex::Held what)
      : index(std::move(owner)), held(std::move(what)) {}
  OwnedHold(const OwnedHold&) = delete;
  OwnedHold& operator=(const OwnedHold&) = delete;
  ~OwnedHold() {
    if (!released) index->release(held.id);
  }

  std::shared_ptr<PrefixIndex> index;
  PrefixIndex::Held held;
  bool released = false;
};

}  // namespace
}  // namespace kvcore::bindings

template <>
class pybind11::detail::type_caster<kvcore::bindings::OwnedHold>
    : public kvcore::bindings::ConstructedCaster<kvcore::bindings::OwnedHold> {};

template <>
class pybind11::detail::type_caster<kvcore::PrefixIndex>
    : public kvcore::bindings::ConstructedCaster<kvcore::PrefixIndex> {};

namespace kvcore::bindings {
namespace {

std::shared_ptr<PrefixIndex> make_index(py::handle block_size, py::handle hash_bits) {
  return std::make_shared<PrefixIndex>(
      IndexOptions{.block_size = read_count(block_size, "block_size"),
                   .hash_bits = read_count(hash_bits, "hash_bits")});
}

py::array match(const PrefixIndex& index, py::handle tokens, py::handle salt, py::handle adapter,
                py::handle media) {
  const Scope scope = read_scope(salt, adapter, media);
  return to_array(index.match(Ints(tokens, "tokens").view(), scope));
}

py::array insert(PrefixIndex& index, py::handle tokens, py::handle blocks, py::handle salt,
                 py::handle adapter, py::handle media) {
  const Scope scope = read_scope(salt, adapter, media);
  return to_array(
      index.insert(Ints(tokens, "tokens").view(), Ints(blocks, "blocks").view(), scope));
}

std::unique_ptr<OwnedHold> hold(const std::shared_ptr<PrefixIndex>& index, py::handle tokens,
                                py::handle salt, py::handle adapter, py::handle media) {
  if (!index) fail_type("self", "a PrefixIndex", py::none());
  const Scope scope = read_scope(salt, adapter, media);
  return std::make_unique<OwnedHold>(index, index->hold(Ints(tokens, "tokens").view(), scope));
}

void release_hold(PrefixIndex& index, py::handle object) {
  if (!py::isinstance<OwnedHold>(object)) fail_type("hold", "a Hold", object);
  auto& owned = object.cast<OwnedHold&>();
  index.release(owned.held.id);
  owned.released = true;
}

void bind_hold(py::module_& module) {
  py::class_<OwnedHold> cls(module, "Hold",
                            "Keeps a prefix in a `PrefixIndex` until it is released or collected.");
  cls.attr("__module__") = "kvcore";
  cls.def_property_readonly(
      "blocks",
      [](const OwnedHold& owned) {
        if (owned.released) fail(ErrorKind::kHandle, "this hold was already released");
        return to_array(owned.held.blocks);
      },
      "The ids of the held blocks, in order.");
  cls.def("__repr__", [](const OwnedHold& owned) {
    return owned.released ? "<Hold: released>"
                          : compose("<Hold: ", owned.held.blocks.size(), " blocks>");
  });
}

}  // namespace

void bind_index(py::module_& module) {
  bind_hold(module);
  py::class_<PrefixIndex, std::shared_ptr<PrefixIndex>> cls(module, "PrefixIndex",
                                                            R"(The radix tree on its own.

It maps prefixes to block ids that the caller allocates. Only whole blocks count; tokens after the
last one are ignored. `salt`, `adapter` and `media` are as in `BlockManager.admit`.)");
  cls.attr("__module__") = "kvcore";

  cls.def(py::init(&make_index), py::arg("block_size") = 16, py::kw_only(),
          py::arg("hash_bits") = 32,
          R"(__init__(self, block_size=16, *, hash_bits=32)
--

An empty index. `hash_bits` below 32 forces hash collisions in tests.)");

  const auto def_scoped = [&cls](const char* name, auto function, const char* doc, auto... args) {
    cls.def(name, function, py::arg("tokens"), args..., py::kw_only(), py::arg("salt") = py::none(),
            py::arg("adapter") = py::none(), py::arg("media") = py::tuple(), doc);
  };
  def_scoped("match", &match, R"(match(self, tokens, *, salt=None, adapter=None, media=())
--

The blocks of the longest indexed prefix. Changes nothing, not even recency.)");
  def_scoped("insert", &insert,
             R"(insert(self, tokens, blocks, *, salt=None, adapter=None, media=())
--

Indexes `blocks`, one for each whole block of `tokens`, as the most recently used.

Where the prefix is indexed already, the old block stays. Returns the ids that were therefore not
taken, for the caller to free.)",
             py::arg("blocks"));
  def_scoped("hold", &hold, R"(hold(self, tokens, *, salt=None, adapter=None, media=())
--

A `Hold` on the longest indexed prefix, which cannot be evicted until it is released.)");

  cls.def("release", &release_hold, py::arg("hold"),
          "release(self, hold)\n--\n\nEnds a hold. Its blocks become the most recently used.");
  cls.def(
      "evict",
      [](PrefixIndex& index, py::handle count) {
        return to_array(index.evict(read_limit(count, "count")));
      },
      py::arg("count"), R"(evict(self, count)
--

Removes and returns `count` blocks, least recently used first, from tails.

Returns fewer if the rest are held.)");
  cls.def("check", &PrefixIndex::check,
          "check(self)\n--\n\nA full audit. Raises `InvariantError` on the first fault.");

  cls.def_property_readonly("block_size", &PrefixIndex::block_size, "Tokens in a block.");
  cls.def_property_readonly(
      "cached", [](const PrefixIndex& index) { return index.stats().cached; },
      "Blocks that `evict` could take.");
  cls.def_property_readonly(
      "held", [](const PrefixIndex& index) { return index.stats().held; }, "Blocks under a hold.");
  cls.def("__repr__", [](const PrefixIndex& index) {
    const PrefixIndex::Stats now = index.stats();
    return compose("<PrefixIndex: blocks of ", index.block_size(), " tokens; ", now.cached,
                   " cached, ", now.held, " held, in ", now.runs, " runs>");
  });
}

}  // namespace kvcore::bindings
