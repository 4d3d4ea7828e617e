// The manager's methods for those who share its cache: its events, and the encoding of scopes.
#include "bindings/events.hpp"

#include <array>
#include <bit>

#include "bindings/convert.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/manager.hpp"

namespace kvcore::bindings {
namespace {

constexpr std::array kEventKinds{"stored", "removed", "cleared", "overflow"};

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

// An array on memory that `owner` keeps, and that no other event has. It spares the vectors in
// which pybind11 would pass the shape.
template <class T>
py::object view(std::span<const T> values, py::handle owner) {
  const auto& numpy = py::detail::npy_api::get();
  Py_intptr_t size = std::ssize(values);
  // Given no address, NumPy would allocate even for no values.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast)
  void* const data = size > 0 ? const_cast<T*>(values.data()) : static_cast<void*>(owner.ptr());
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

py::object to_event(py::handle self, const Events& events, const CacheEvent& event) {
  const std::array<py::object, 12> fields{
      py::str(kEventKinds.at(static_cast<std::size_t>(event.kind))),
      events.tier_names[event.tier],
      view(event.hashes, self),
      py::int_(event.parent),
      py::int_(event.start),
      view(event.tokens, self),
      to_label(event.scope.salt),
      to_label(event.scope.adapter),
      to_media(event.scope),
      event.layout.empty() ? py::tuple(0) : events.groups,
      to_groups(event.groups),
      view(event.group_hashes, self)};
  std::array<PyObject*, fields.size()> arguments{};
  std::ranges::transform(fields, arguments.begin(), [](py::handle field) { return field.ptr(); });
  PyObject* const made =
      PyObject_Vectorcall(events.event_class.ptr(), arguments.data(), arguments.size(), nullptr);
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

py::list to_list(py::handle self) {
  const auto& events = self.cast<const Events&>();
  py::list listed;
  for (const CacheEvent& event : events.all) listed.append(to_event(self, events, event));
  return listed;
}

py::object event_at(py::handle self, py::handle index) {
  if (PyIndex_Check(index.ptr()) == 0) return to_list(self)[index];
  const auto& events = self.cast<const Events&>();
  const Py_ssize_t size = std::ssize(events.all);
  const Py_ssize_t at = PyNumber_AsSsize_t(index.ptr(), PyExc_IndexError);
  if (at == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (at < -size || at >= size) {
    PyErr_Format(PyExc_IndexError, "index is %zd but there are %zd events", at, size);
    throw py::error_already_set();
  }
  return to_event(self, events, events.all[static_cast<std::size_t>(at < 0 ? at + size : at)]);
}

void bind_event_batch(py::module_& module) {
  py::class_<Events> cls(module, "Events", py::is_final(),
                         R"(The `CacheEvent`s of one call, as a sequence that cannot be changed.

Each is made when it is asked for, and its arrays are views that keep the whole batch alive.
`RouterIndex.apply` reads the batch without making any. A slice, a sum or a pickled copy is a list.)");
  cls.attr("__module__") = "kvcore";
  cls.def("__len__", [](const Events& self) { return self.all.size(); });
  cls.def("__getitem__", &event_at);
  cls.def("__iter__", [](py::handle self) { return py::iter(to_list(self)); });
  cls.def("__eq__", [](py::handle self, py::handle other) {
    return self.is(other) || to_list(self).equal(other);
  });
  // There is no __radd__, with which `+=` would replace a list and not extend it.
  cls.def("__add__",
          [](py::handle self, const py::object& other) { return to_list(self) + py::list(other); });
  cls.def("__repr__", [](py::handle self) { return py::repr(to_list(self)); });
  cls.def("__reduce__", [](py::handle self) {
    const py::list listed = to_list(self);
    return py::make_tuple(py::type::of(listed), py::make_tuple(listed));
  });
}

py::object to_events(const Manager& manager, std::vector<CacheEvent> all) {
  return py::cast(Events{std::move(all), manager.event_class, manager.tier_names, manager.groups});
}

constexpr Signature<0> kEvents{"events", 0, {}, R"(events($self)
--

Takes the `Events` since the last call, in order. It needs `BlockManager(..., events=BLOCKS)`.

Once more than that many blocks have queued up, it gives one "overflow" until you take a `snapshot`.)"};

py::object take_events(py::handle /*self*/, Manager& manager) {
  return to_events(manager, manager.events());
}

}  // namespace

py::dict to_marks(std::span<const Prefix::Mark> marks) {
  py::dict texts;
  for (const auto& [position, text] : marks) texts[py::int_(position)] = py::bytes(text);
  return texts;
}

void bind_events(py::module_& module, py::class_<Manager>& cls) {
  bind_event_batch(module);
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
