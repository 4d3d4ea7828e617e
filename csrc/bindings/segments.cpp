// Segments and composition.
#include <deque>
#include <ranges>

#include "bindings/bridge.hpp"
#include "bindings/convert.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/manager.hpp"

namespace kvcore::bindings {
namespace {

constexpr Signature<10> kCompose{
    "compose",
    1,
    {"parts", "recompute", "salt", "adapter", "max_hit", "store", "exact", "home", "retention",
     "kind"},
    R"(compose($self, parts, *, recompute=0, salt=None, adapter=None, max_hit=None, store=True, exact=False, home=None, retention=None, kind=None)
--

As `admit`, for a prompt made of `Segment`s and lists of tokens, of which the last is tokens.

The first `recompute` tokens of each segment are computed in place. Its other slots are copied from
the `sources` of `Step.add`, so the KV is approximate, and only what comes before is hit or cached.)"};

py::object compose_parts(py::handle self, Manager& manager, py::handle parts, py::handle recompute,
                         py::handle salt, py::handle adapter, py::handle max_hit, py::handle store,
                         py::handle exact, py::handle home, py::handle retention, py::handle kind) {
  AdmitOptions options = read_options(salt, adapter, {}, max_hit, store, exact, home);
  read_keeping(manager, retention, kind, options);
  if (!py::isinstance<py::iterable>(parts)) {
    fail_type("parts", "a list of Segments and lists of tokens", parts);
  }
  std::deque<Ints> tokens;
  std::vector<Part> read;
  for (const py::handle part : py::tuple(py::reinterpret_borrow<py::object>(parts))) {
    std::optional<Segment> segment;
    const std::string name = compose("parts[", read.size(), "]");
    tokens.emplace_back(read_segment(manager, part, segment), name.c_str());
    read.push_back({.tokens = tokens.back().view(), .segment = std::move(segment)});
  }
  const std::uint32_t fresh = recompute ? read_limit(recompute, "recompute") : 0;
  return wrap(self, manager, manager.compose(read, options, fresh), bridge().wrap_sequence);
}

}  // namespace

py::object read_segment(const Manager& manager, py::handle given, std::optional<Segment>& segment) {
  if (PyObject_TypeCheck(given.ptr(),
                         reinterpret_cast<PyTypeObject*>(manager.segment_class.ptr())) == 0) {
    return py::reinterpret_borrow<py::object>(given);
  }
  const py::object tokens = given.attr("tokens");
  const Ints positions(given.attr("positions"), "positions");
  segment = {.extractor = read_label(given.attr("extractor"), "extractor"),
             .positions = {positions.view().begin(), positions.view().end()}};
  const bool is_every_token =
      std::ranges::equal(positions.view(), std::views::iota(0, static_cast<int>(py::len(tokens))));
  if (segment->extractor.type == Label::Type::kAbsent) {
    if (is_every_token) segment->positions.clear();
    if (!is_every_token) fail(ErrorKind::kArgument, "a segment with positions needs an extractor");
  }
  return tokens;
}

void bind_segments(py::module_& module, py::class_<Manager>& cls) {
  def_fast<kCompose, compose_parts>(cls);
  module.def("_read_integers", [](py::handle values, const std::string& name) {
    return to_array(Ints(values, name.c_str()).view());
  });
}

}  // namespace kvcore::bindings
