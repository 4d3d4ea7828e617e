// The manager's methods for policies and storage: what is in each tier, and what to copy where.
#include <algorithm>
#include <string>

#include "bindings/convert.hpp"
#include "bindings/errors.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/manager.hpp"
#include "containers/fail.hpp"

namespace kvcore::bindings {
namespace {

std::uint32_t read_tier(const Manager& manager, py::handle name) {
  return read_choice(name, "tier", manager.options().tiers.size() + 1,
                     [&](std::size_t i) { return tier_name(manager, i); });
}

std::uint32_t read_codec(const Manager& manager, std::uint32_t tier, py::handle name) {
  if (is_absent(name) || tier == kDevice) return kAny;
  const std::vector<CodecOptions>& codecs = manager.options().tiers[tier - 1].codecs;
  return read_choice(name, "codec", codecs.size(), [&](std::size_t i) { return codecs[i].name; });
}

// A `Runs`, or entries of its `handle`.
std::vector<RunHandle> read_runs(const Manager& manager, py::handle runs) {
  const py::object handles = py::isinstance(runs, manager.results.attr("Runs"))
                                 ? runs.attr("handle")
                                 : py::reinterpret_borrow<py::object>(runs);
  const auto given = py::array::ensure(handles);
  const bool is_integers =
      given && (given.size() == 0 || given.dtype().kind() == 'i' || given.dtype().kind() == 'u');
  if (!is_integers) fail_type("runs", "a Runs, or handles from one", runs);
  const py::array_t<RunHandle, py::array::c_style | py::array::forcecast> array(given);
  return {array.data(), array.data() + array.size()};
}

py::object runs(Manager& manager, py::handle of, py::handle blocks, py::handle held) {
  if (!py::isinstance<py::str>(of)) return to_runs(manager, manager.runs(read_sequence(of)));
  return to_runs(manager,
                 manager.runs(read_tier(manager, of),
                              is_absent(blocks) ? UINT64_MAX : read_limit(blocks, "blocks"),
                              read_flag(held, "held")));
}

constexpr Signature<3> kLoad{"load",
                             1,
                             {"seq", "limit", "victims"},
                             R"(load($self, seq, *, limit=None, victims=())
--

Plans to load what any tier has for `seq`, up to token `limit`. Returns 0, or the blocks missing.

While `seq.loading` is not 0, it cannot join a step and is no victim. What has arrived by then is
added to `seq.computed`. A sequence in an open step stays as it is.)"};

py::object load(py::handle /*self*/, Manager& manager, py::handle seq, py::handle limit,
                py::handle victims) {
  return py::int_(manager.load(read_sequence(seq),
                               is_absent(limit) ? kMaxCount : read_limit(limit, "limit"),
                               victims ? read_victims(victims) : std::vector<SequenceId>()));
}

constexpr Signature<8> kPrefetch{
    "prefetch",
    1,
    {"tokens", "salt", "adapter", "media", "max_hit", "exact", "home", "tier"},
    R"(prefetch($self, tokens, *, salt=None, adapter=None, media=(), max_hit=None, exact=False, home=None, tier="device")
--

Plans to bring a prompt's cached prefix up to `tier`, before it is admitted. Returns the blocks.

Nobody holds them, so they may be evicted again.)"};

py::object prefetch(py::handle /*self*/, Manager& manager, py::handle tokens, py::handle salt,
                    py::handle adapter, py::handle media, py::handle max_hit, py::handle exact,
                    py::handle home, py::handle tier) {
  AdmitOptions options = read_options(salt, adapter, media, max_hit, {}, exact, home);
  return py::int_(manager.prefetch(read_tokens(manager, tokens, options).view(), options,
                                   tier ? read_tier(manager, tier) : kDevice));
}

py::tuple restore(Manager& manager, py::handle tier_name, py::handle tokens, py::handle marks,
                  py::handle start, py::handle codec, py::handle fidelity, py::handle group,
                  py::handle evict) {
  const std::uint32_t tier = read_tier(manager, tier_name);
  const auto level = static_cast<Fidelity>(read_choice(
      fidelity, "fidelity", kFidelities.size(), [](std::size_t i) { return kFidelities.at(i); }));
  const Location at = manager.restore(tier, read_codec(manager, tier, codec), level,
                                      read_prefix(tokens, marks), read_count(start, "start"),
                                      read_count(group, "group"), read_flag(evict, "evict"));
  return py::make_tuple(to_array(at.blocks), to_array(at.offsets));
}

void clear_tier(Manager& manager, py::handle tier, py::handle offsets) {
  if (is_absent(offsets)) return manager.clear(read_tier(manager, tier));
  const auto array = py::array_t<std::int64_t, py::array::c_style>::ensure(offsets);
  if (!array || array.ndim() != 1) fail_type("offsets", "an array of integers", offsets);
  manager.clear(read_tier(manager, tier), {array.data(), array.data() + array.size()});
}

}  // namespace

Prefix read_prefix(py::handle tokens, py::handle marks) {
  const Ints read(tokens, "tokens");
  Prefix prefix{.tokens = {read.view().begin(), read.view().end()}};
  if (!py::isinstance<py::dict>(marks)) fail_type("marks", "a dict of bytes by position", marks);
  for (const py::handle item : py::list(marks.attr("items")())) {
    const py::object text = item[py::int_(1)];
    if (!py::isinstance<py::bytes>(text)) fail_type("a mark", "bytes", text);
    prefix.marks.push_back({.position = read_count(item[py::int_(0)], "a mark's position"),
                            .text = text.cast<std::string>()});
  }
  std::ranges::sort(prefix.marks, {}, &Prefix::Mark::position);
  return prefix;
}

const std::string& tier_name(const BlockManager& manager, std::size_t tier) {
  static const std::string device = "device";
  return tier == kDevice ? device : manager.options().tiers[tier - 1].name;
}

py::tuple name_tiers(const BlockManager& manager) {
  py::list names;
  for (std::size_t i = 0; i <= manager.options().tiers.size(); ++i)
    names.append(tier_name(manager, i));
  return {names};
}

py::object to_runs(Manager& manager, std::span<const RunInfo> runs) {
  return to_runs(runs, manager.tier_names, manager.kinds(), manager.stops());
}

// `Tier` has checked the types.
std::vector<TierOptions> read_tiers(const py::tuple& tiers) {
  std::vector<TierOptions> all;
  for (const py::handle tier : tiers) {
    if (!py::isinstance(tier, py::module_::import("kvcore.tier").attr("Tier"))) {
      fail_type("each of tiers", "a kvcore.Tier", tier);
    }
    TierOptions& options =
        all.emplace_back(TierOptions{.name = py::str(tier.attr("name")),
                                     .size = tier.attr("size").cast<std::uint64_t>(),
                                     .codecs = {},
                                     .domains = read_count(tier.attr("domains"), "domains"),
                                     .spill = read_flag(tier.attr("spill"), "spill"),
                                     .persistent = read_flag(tier.attr("persistent"), "persistent"),
                                     .shared = read_flag(tier.attr("shared"), "shared")});
    for (const auto [name, size] : py::dict(tier.attr("codecs"))) {
      options.codecs.push_back({.name = py::str(name), .size = size.cast<std::uint64_t>()});
    }
  }
  return all;
}

void bind_tiers(py::class_<Manager>& cls) {
  def_fast<kLoad, load>(cls);

  cls.def(
      "overlap",
      [](Manager& manager, py::handle seq) { return manager.overlap(read_sequence(seq)); },
      py::arg("seq"), R"(overlap(self, seq)
--

Lets `seq` join steps while it is loading. Returns whether it may.

It may not until its transfers are handed out, nor with a recurrent state or an unfinished block.
Each layer of its row must wait for that layer's KV, and the commit until `seq.loading` is 0. If the
load has failed, the commit voids the row, which gains no token.)");

  cls.def("runs", &runs, py::arg("of") = "device", py::kw_only(), py::arg("blocks") = py::none(),
          py::arg("held") = false,
          R"(runs(self, of="device", *, blocks=None, held=False)
--

A `Runs` for a policy to look at.

Of a tier: those that no sequence holds, coldest first, until they have `blocks` blocks; with
`held`, then the others too. Of a `Sequence`: those of the longest prefix that any tier has,
from its start.)");

  cls.def(
      "expected",
      [](Manager& manager, py::handle tier, py::handle after, py::handle within) {
        return to_runs(manager, manager.expected(
                                    read_tier(manager, tier), read_number(after, "after"),
                                    is_absent(within) ? kForever : read_number(within, "within")));
      },
      py::arg("tier") = "device", py::kw_only(), py::arg("after") = 0,
      py::arg("within") = py::none(),
      R"(expected(self, tier="device", *, after=0, within=None)
--

The `Runs` of the sessions that are expected later than `after` seconds from now, and `within` so many.

They are those of a session's last turn that nobody holds, and whose highest copy is in `tier`. On
the device, those that others have used too are left out. The soonest session comes first, and each
from its start.)");

  cls.def(
      "next_return",
      [](Manager& manager, py::handle after) {
        return manager.next_return(read_number(after, "after"));
      },
      py::arg("after") = 0, R"(next_return(self, after=0)
--

The seconds until the first session that is expected later than `after` from now, or infinity.)");

  cls.def(
      "demote",
      [](Manager& manager, py::handle runs, py::handle tier_name, py::handle codec,
         py::handle frees) {
        const std::uint32_t tier = read_tier(manager, tier_name);
        return manager.demote(read_runs(manager, runs), tier, read_codec(manager, tier, codec),
                              read_flag(frees, "free"));
      },
      py::arg("runs"), py::arg("tier"), py::arg("codec") = py::none(), py::kw_only(),
      py::arg("free") = false,
      R"(demote(self, runs, tier, codec=None, *, free=False)
--

Plans copies of `runs` in a lower tier, so that evicting them need not wait. Returns the blocks.

It skips what is there already, and does less if there is no room. A block that was quantized keeps
its codec, or is stored as "none", or is skipped. With `free`, a run's highest copy is freed as soon
as a lower one is ready, unless a sequence has held it by then.)");

  cls.def(
      "promote",
      [](Manager& manager, py::handle runs, py::handle tier, py::handle domain) {
        return manager.promote(read_runs(manager, runs), read_tier(manager, tier),
                               is_absent(domain) ? kAny : read_count(domain, "domain"));
      },
      py::arg("runs"), py::arg("tier") = "device", py::arg("domain") = py::none(),
      R"(promote(self, runs, tier="device", domain=None)
--

Plans copies of `runs`, and of their ancestors, in a higher tier. Returns the blocks.)");

  cls.def(
      "replicate",
      [](Manager& manager, py::handle runs, py::handle domain) {
        return manager.replicate(read_runs(manager, runs), read_count(domain, "domain"));
      },
      py::arg("runs"), py::arg("domain"), R"(replicate(self, runs, domain)
--

Plans copies of device `runs` in another domain, within `max_replicas` and `replica_budget`.

Returns the blocks. Replicas that nobody holds are the first to be evicted.)");

  def_fast<kPrefetch, prefetch>(cls);

  cls.def(
      "restore", &restore, py::arg("tier"), py::arg("tokens"), py::arg("marks"), py::arg("start"),
      py::arg("codec") = "none", py::arg("fidelity") = "exact", py::arg("group") = 0, py::kw_only(),
      py::arg("evict") = false,
      R"(restore(self, tier, tokens, marks, start, codec="none", fidelity="exact", group=0, *, evict=False)
--

`tier` has this prefix's blocks from `start` on, from before a restart or from another process.

Returns their new block ids and offsets; -1 for one that the tier has already or has no room for. It
makes room only with `evict`. Later calls count as more recently used.)");

  cls.def("clear", &clear_tier, py::arg("tier"), py::arg("offsets") = py::none(),
          R"(clear(self, tier, offsets=None)
--

Forgets what a tier or the "device" has, except the blocks that are held.

With `offsets`, it forgets only the blocks there, and the rest of their runs.)");

  cls.def_property_readonly(
      "tiers", [](const Manager& manager) { return manager.tiers; }, "The tiers below the device.");
  cls.def_property_readonly(
      "domains", [](const Manager& manager) { return manager.options().domains; },
      "How many equal ranges the device's block ids are divided into.");
}

}  // namespace kvcore::bindings
