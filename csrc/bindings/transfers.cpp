// `Transfer`, and the manager's methods that hand them out.
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <utility>

#include "bindings/convert.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/manager.hpp"
#include "containers/fail.hpp"

namespace kvcore::bindings {
namespace {

constexpr std::array kKinds{"demote", "promote", "prefetch", "load", "replicate", "erase"};

// A transfer that is given up if nobody finishes it.
struct Ticket : Transfer {
  Ticket(Transfer&& transfer, py::handle manager_object, BlockManager& its_manager) noexcept
      : Transfer(std::move(transfer)),
        owner(py::reinterpret_borrow<py::object>(manager_object)),
        manager(its_manager) {}
  Ticket(const Ticket&) = delete;
  Ticket& operator=(const Ticket&) = delete;
  ~Ticket() {
    if (!finished) manager.discard(id);
  }

  [[nodiscard]] const char* kind_name() const { return kKinds.at(static_cast<std::size_t>(kind)); }
  [[nodiscard]] bool has(const Location& end) const noexcept { return !end.blocks.empty(); }

  py::object owner;  // keeps the manager alive
  BlockManager& manager;
  bool finished = false;
};

}  // namespace
}  // namespace kvcore::bindings

template <>
class pybind11::detail::type_caster<kvcore::bindings::Ticket>
    : public kvcore::bindings::ConstructedCaster<kvcore::bindings::Ticket> {};

namespace kvcore::bindings {
namespace {

constexpr Signature<0> kTransfers{"transfers", 0, {}, R"(transfers($self)
--

A list of the `Transfer`s that can start now. They may run at the same time, and end in any order.

Those that must wait for one of them come from a later call.)"};

py::object transfers(py::handle self, Manager& manager) {
  std::vector<Transfer> ready = manager.transfers();
  try {
    py::list tickets;
    for (Transfer& each : ready) {
      tickets.append(py::cast(std::make_unique<Ticket>(std::move(each), self, manager)));
    }
    return tickets;
  } catch (...) {
    for (const Transfer& each : ready) manager.discard(each.id);
    throw;
  }
}

constexpr Signature<2> kFinish{.name = "finish",
                               .required = 0,
                               .parameters = {"arrived", "keep_source"},
                               .doc = R"(finish($self, arrived=None, *, keep_source=False)
--

Ends the transfer: its first `arrived` blocks, by default all, are in place.

After a failed read, the other blocks leave the tier that they were read from, unless
`keep_source` says that the failure will pass.)",
                               .optional = 1};

py::object finish(py::handle /*self*/, Ticket& ticket, py::handle arrived, py::handle keep_source) {
  ticket.manager.finish(ticket.id, is_absent(arrived) ? kAny : read_count(arrived, "arrived"),
                        keep_source && read_flag(keep_source, "keep_source"));
  ticket.finished = true;
  return py::none();
}

void bind_end(py::class_<Ticket>& cls, const std::string& name, Location Transfer::* end) {
  using Name = std::optional<std::string>;
  cls.def_property_readonly(
      name.c_str(),
      [end](const Ticket& self) {
        return self.has(self.*end) ? Name(tier_name(self.manager, (self.*end).tier)) : Name();
      },
      "The tier's name. The pool itself is \"device\", and an erase has no target.");
  cls.def_property_readonly(
      (name + "_codec").c_str(),
      [end](const Ticket& self) -> std::string {
        const Location& at = self.*end;
        if (at.tier == kDevice) return "none";
        return self.manager.options().tiers[at.tier - 1].codecs[at.codec].name;
      },
      "The codec that the blocks have there.");
  cls.def_property_readonly((name + "_blocks").c_str(),
                            [end](const Ticket& self) { return to_array((self.*end).blocks); },
                            "Block ids, as an int32 array. Each group and codec has its own.");
  cls.def_property_readonly(
      (name + "_offsets").c_str(),
      [end](const Ticket& self) { return to_array((self.*end).offsets); },
      "Where each block starts, in the unit of the tier's size, as an int64 array.");
}

py::array_t<std::int32_t> spans(const Ticket& self) {
  py::array_t<std::int32_t> array({self.spans.size(), std::size_t{3}});
  std::int32_t* out = array.mutable_data();
  for (const auto& [source, target, count] : self.spans) {
    out = std::ranges::copy(std::array{source, target, count}, out).out;
  }
  return array;
}

std::string describe_transfer(const Ticket& self) {
  return compose("<Transfer: ", self.kind_name(), " ", self.source.blocks.size(), " blocks from ",
                 tier_name(self.manager, self.source.tier),
                 self.has(self.target) ? " to " + tier_name(self.manager, self.target.tier) : "",
                 self.blocking ? "; blocking" : "", self.finished ? "; finished>" : ">");
}

}  // namespace

void bind_transfers(py::module_& module, py::class_<Manager>& manager) {
  py::class_<Ticket> cls(module, "Transfer", py::is_final(),
                         R"(Consecutive blocks of one sequence, to copy between tiers or domains.

`BlockManager.transfers` makes one. Copy the blocks and call `finish`. One that is garbage-collected
before that counts as failed, so keep it for as long as its bytes are moving.)");
  cls.attr("__module__") = "kvcore";
  bind_end(cls, "source", &Transfer::source);
  bind_end(cls, "target", &Transfer::target);
  cls.def_property_readonly("kind", &Ticket::kind_name,
                            "demote, promote, prefetch, load, replicate or erase.");
  cls.def_property_readonly(
      "blocking", [](const Ticket& self) { return self.blocking; },
      "Must it end before the next forward pass? Its source may already have a new owner.");
  cls.def_property_readonly(
      "urgent", [](const Ticket& self) { return self.urgent; },
      "Is it blocking, or could a blocking transfer be waiting for it? Then run it first.");
  cls.def_property_readonly(
      "current", [](const Ticket& self) { return self.manager.is_current(self.id); },
      "False once a `drop` or a `reset` has covered its blocks. Any thread may ask, until "
      "`finish`.");
  cls.def_property_readonly(
      "fidelity",
      [](const Ticket& self) { return kFidelities.at(static_cast<std::size_t>(self.fidelity)); },
      "Of the target: exact, derived (computed after lossy KV) or quantized.");
  cls.def_property_readonly(
      "group", [](const Ticket& self) { return self.group; }, "The layer group of its blocks.");
  cls.def_property_readonly("spans", &spans,
                            "Rows of (source block, target block, count), adjacent at both ends.");
  cls.def_property_readonly(
      "filled", [](const Ticket& self) { return self.filled; },
      "Written slots in its last block. The others may hold anything.");
  cls.def_property_readonly(
      "start", [](const Ticket& self) { return self.start; },
      "How many blocks of the sequence come before it.");
  cls.def_property_readonly(
      "tokens", [](const Ticket& self) { return to_array(self.prefix.tokens); },
      "For a persistent target: the sequence's tokens, from its first to the transfer's last.");
  cls.def_property_readonly(
      "marks", [](const Ticket& self) { return to_marks(self.prefix.marks); },
      "For a persistent target: the encoded scope, by the block it takes effect on.");
  def_fast<kFinish, finish>(cls);
  cls.def("__len__", [](const Ticket& self) { return self.source.blocks.size(); });
  cls.def("__repr__", &describe_transfer);

  def_fast<kTransfers, transfers>(manager);
  manager.def_property_readonly(
      "blocking", &Manager::blocking,
      "Blocking transfers that have not ended. No forward pass may begin until this is 0.");
}

}  // namespace kvcore::bindings
