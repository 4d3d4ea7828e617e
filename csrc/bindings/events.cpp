// The manager's methods for those who share its cache: its events, and the encoding of scopes.
#include <array>

#include "bindings/convert.hpp"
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
  py::list media;
  for (const auto& [start, end, digest] : scope.media)
    media.append(py::make_tuple(start, end, to_label(digest)));
  return {media};
}

py::list to_events(const Manager& manager, const std::vector<CacheEvent>& events) {
  const py::object make = manager.results.attr("CacheEvent");
  py::list listed;
  for (const CacheEvent& event : events) {
    listed.append(
        make(kEventKinds.at(static_cast<std::size_t>(event.kind)), tier_name(manager, event.tier),
             py::array_t<std::uint64_t>(std::ssize(event.hashes), event.hashes.data()),
             event.parent, event.start, to_array(event.tokens), to_label(event.scope.salt),
             to_label(event.scope.adapter), to_media(event.scope)));
  }
  return listed;
}

}  // namespace

py::dict to_marks(std::span<const Prefix::Mark> marks) {
  py::dict texts;
  for (const auto& [position, text] : marks) texts[py::int_(position)] = py::bytes(text);
  return texts;
}

void bind_events(py::class_<Manager>& cls) {
  cls.def(
      "events", [](Manager& manager) { return to_events(manager, manager.events()); },
      R"(events(self)
--

Takes the `CacheEvent`s since the last call, in order. It needs `BlockManager(..., events=BLOCKS)`.

Once more than that many blocks have queued up, it gives one "overflow" until you take a `snapshot`.)");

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
