// The manager's methods for those who share its cache: its events, and the encoding of scopes.
#include "bindings/events.hpp"

#include <structmember.h>

#include <array>
#include <bit>
#include <memory>
#include <tuple>

#include "bindings/convert.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/manager.hpp"

namespace kvcore::bindings {
namespace {

py::object to_label(const Label& label) {
  switch (label.type) {
    case Label::Type::kBytes:
      return py::bytes(label.value);
    case Label::Type::kText:
      return py::bytes(label.value).attr("decode")("utf-8", "surrogatepass");
    case Label::Type::kInteger:
      return py::int_(py::str(label.value));
    default:
      return py::none();
  }
}

py::tuple to_media(const Scope& scope) {
  if (scope.media.empty()) return py::tuple(0);
  py::list media;
  for (const auto& [start, end, digest] : scope.media)
    media.append(py::make_tuple(start, end, to_label(digest)));
  return {media};
}

py::object to_owner(const std::shared_ptr<const void>& storage) {
  using Storage = std::shared_ptr<const void>;
  auto share = std::make_unique<Storage>(storage);
  PyObject* const owner = PyCapsule_New(share.get(), nullptr, [](PyObject* self) {
    const std::unique_ptr<Storage> gone(static_cast<Storage*>(PyCapsule_GetPointer(self, nullptr)));
  });
  if (owner == nullptr) throw py::error_already_set();
  std::ignore = share.release();
  return py::reinterpret_steal<py::object>(owner);
}

// An array on memory that `owner` keeps, and that no other event has. It spares the vectors in
// which pybind11 would pass the shape.
template <class T>
py::object view(std::span<const T> values, py::handle owner) {
  const auto& numpy = py::detail::npy_api::get();
  Py_intptr_t size = std::ssize(values);
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  void* const data = const_cast<T*>(values.data());
  auto array = py::reinterpret_steal<py::object>(numpy.PyArray_NewFromDescr_(
      numpy.PyArray_Type_, py::dtype::of<T>().release().ptr(), 1, &size, nullptr, data,
      py::detail::npy_api::NPY_ARRAY_WRITEABLE_, nullptr));
  if (!array || numpy.PyArray_SetBaseObject_(array.ptr(), owner.inc_ref().ptr()) != 0) {
    throw py::error_already_set();
  }
  return array;
}

py::tuple to_groups(std::uint32_t bits) {
  if (bits == 0) return py::tuple(0);
  py::list groups;
  for (; bits != 0; bits &= bits - 1) groups.append(std::countr_zero(bits));
  return {groups};
}

py::list to_events(const Manager& manager, std::span<const CacheEvent> events) {
  return manager.event_maker.make(events, manager.tier_names, manager.groups);
}

constexpr Signature<0> kEvents{"events", 0, {}, R"(events($self)
--

Takes the `CacheEvent`s since the last call, in order. It needs `BlockManager(..., events=BLOCKS)`.

Once more than that many blocks have queued up, it gives one "overflow" until you take a `snapshot`.)"};

py::object take_events(py::handle /*self*/, Manager& manager) {
  return to_events(manager, manager.events());
}

}  // namespace

EventMaker::EventMaker()
    : class_(py::module_::import("kvcore.results").attr("CacheEvent")),
      kinds_(py::make_tuple("stored", "removed", "cleared", "overflow")),
      no_hashes_(py::array_t<std::uint64_t>(0)),
      no_tokens_(py::array_t<Token>(0)) {
  const py::tuple names = class_.attr("__slots__");
  if (names.size() != kFields) fail(ErrorKind::kState, "kvcore.CacheEvent has other fields");
  for (std::size_t i = 0; i < kFields; ++i) {
    const py::object slot = class_.attr(names[i]);
    if (!Py_IS_TYPE(slot.ptr(), &PyMemberDescr_Type)) fail_type("each field", "a slot", slot);
    offsets_.at(i) = reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset;
  }
}

py::list EventMaker::make(std::span<const CacheEvent> events, const py::tuple& tier_names,
                          const py::tuple& groups) const {
  py::list listed;
  if (events.empty()) return listed;
  const py::object owner = to_owner(events.front().storage);
  auto* const type = reinterpret_cast<PyTypeObject*>(class_.ptr());
  for (const CacheEvent& event : events) {
    // In the order of the class's fields.
    std::array<py::object, kFields> fields{
        kinds_[static_cast<std::size_t>(event.kind)],
        tier_names[event.tier],
        event.hashes.empty() ? no_hashes_ : view(event.hashes, owner),
        py::int_(event.parent),
        py::int_(event.start),
        event.tokens.empty() ? no_tokens_ : view(event.tokens, owner),
        to_label(event.scope.salt),
        to_label(event.scope.adapter),
        to_media(event.scope),
        event.layout.empty() ? py::tuple(0) : groups,
        to_groups(event.groups),
        event.group_hashes.empty() ? no_hashes_ : view(event.group_hashes, owner)};
    const auto made = py::reinterpret_steal<py::object>(type->tp_alloc(type, 0));
    if (!made) throw py::error_already_set();
    for (std::size_t i = 0; i < kFields; ++i) {
      *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(made.ptr()) + offsets_[i]) =
          fields[i].release().ptr();
    }
    listed.append(made);
  }
  return listed;
}

py::dict to_marks(std::span<const Prefix::Mark> marks) {
  py::dict texts;
  for (const auto& [position, text] : marks) texts[py::int_(position)] = py::bytes(text);
  return texts;
}

void bind_events(py::class_<Manager>& cls) {
  def_fast<kEvents, take_events>(cls);

  cls.def(
      "snapshot", [](Manager& manager) { return to_events(manager, manager.snapshot()); },
      R"(snapshot(self)
--

A "cleared" event, and a "stored" for all that is cached. It replaces the events not yet taken.)");

  cls.def(
      "origin",
      [](Manager& manager, py::handle seq) {
        const auto [scope, store, current, segment] = manager.origin(read_sequence(seq));
        return manager.results.attr("Origin")(to_label(scope.salt), to_label(scope.adapter),
                                              to_media(scope), store, current, segment);
      },
      py::arg("seq"),
      "origin(self, seq)\n--\n\nWhat the KV of `seq` was computed under, as an `Origin`.");

  cls.def(
      "prefix",
      [](Manager& manager, py::handle tokens, py::handle salt, py::handle adapter,
         py::handle media) {
        AdmitOptions options{.scope = read_scope(salt, adapter, media)};
        const Prefix prefix = manager.prefix(read_tokens(manager, tokens, options).view(), options);
        return py::make_tuple(to_array(prefix.tokens), to_marks(prefix.marks));
      },
      py::arg("tokens"), py::kw_only(), py::arg("salt") = py::none(),
      py::arg("adapter") = py::none(), py::arg("media") = py::tuple(),
      R"(prefix(self, tokens, *, salt=None, adapter=None, media=())
--

The `(tokens, marks)` of a prompt's whole blocks, as a `Transfer` has them and `restore` takes them.)");
}

}  // namespace kvcore::bindings
