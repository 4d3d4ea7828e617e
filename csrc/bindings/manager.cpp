#include "bindings/manager.hpp"

#include <pybind11/stl.h>

#include <memory>

#include "bindings/bridge.hpp"
#include "bindings/convert.hpp"
#include "bindings/errors.hpp"
#include "bindings/fast_method.hpp"
#include "containers/fail.hpp"

namespace kvcore::bindings {

SequenceId read_sequence(py::handle seq) {
  SequenceId id;
  if (bridge().unwrap_sequence(seq.ptr(), &id) != 0) throw py::error_already_set();
  return id;
}

std::vector<SequenceId> read_victims(py::handle victims) {
  std::vector<SequenceId> ids;
  if (bridge().unwrap_victims(victims.ptr(), &ids) != 0) throw py::error_already_set();
  return ids;
}

AdmitOptions read_options(py::handle salt, py::handle adapter, py::handle media, py::handle max_hit,
                          py::handle store, py::handle exact, py::handle home) {
  return {.scope = read_scope(salt, adapter, media),
          .max_hit = is_absent(max_hit) ? kMaxCount : read_limit(max_hit, "max_hit"),
          .store = !store || read_flag(store, "store"),
          .exact = exact && read_flag(exact, "exact"),
          .home = is_absent(home) ? kAny : read_count(home, "home")};
}

void read_keeping(const Manager& manager, py::handle retention, py::handle kind,
                  AdmitOptions& options) {
  options.retention = read_retention(manager.retention_class, retention);
  options.kind = read_kind(kind);
}

namespace {

std::unique_ptr<Manager> make_manager(py::handle num_blocks, py::handle block_size,
                                      py::handle null_block, py::handle groups, py::handle history,
                                      py::handle partial_hits, py::handle key_lookahead,
                                      py::handle stripes, py::handle tiers, py::handle domains,
                                      py::handle max_replicas, py::handle replica_budget,
                                      py::handle eviction, py::handle pin_budget, py::handle quota,
                                      py::handle quotas, py::handle events, py::handle clock,
                                      py::handle hash_bits) {
  if (!py::isinstance<py::iterable>(tiers)) fail_type("tiers", "a list of kvcore.Tier", tiers);
  const py::tuple given(py::reinterpret_borrow<py::object>(tiers));
  const py::tuple layers = list_groups(groups);
  ManagerOptions options{.num_blocks = read_count(num_blocks, "num_blocks"),
                         .block_size = read_count(block_size, "block_size"),
                         .null_block = read_flag(null_block, "null_block"),
                         .hash_bits = read_count(hash_bits, "hash_bits"),
                         .groups = read_groups(layers),
                         .history = is_absent(history) ? kMaxCount : read_count(history, "history"),
                         .partial_hits = read_flag(partial_hits, "partial_hits"),
                         .key_lookahead = read_count(key_lookahead, "key_lookahead"),
                         .stripes = read_stripes(stripes),
                         .tiers = read_tiers(given),
                         .domains = read_count(domains, "domains"),
                         .max_replicas = read_limit(max_replicas, "max_replicas"),
                         .replica_budget = read_limit(replica_budget, "replica_budget"),
                         .pin_budget = read_count(pin_budget, "pin_budget"),
                         .events = read_count(events, "events")};
  read_quotas(quota, quotas, options);
  Hooks hooks;
  hooks.read_eviction(eviction, options.eviction);
  options.scorer = hooks.scorer;
  options.clock = hooks.read_clock(clock);
  const auto listeners = std::make_shared<py::list>();
  options.on_drop = [listeners](const Prefix& dropped, std::uint32_t head) {
    const py::gil_scoped_acquire gil;
    for (const py::handle listener : py::tuple(*listeners))
      listener(to_array(dropped.tokens), to_marks(dropped.marks), head);
  };
  auto manager = std::make_unique<Manager>(options);
  manager->drop_listeners = listeners;
  manager->tiers = given;
  manager->groups = layers;
  manager->hooks = hooks;
  if (hooks.scorer) {
    hooks.scorer->to_columns = [own = manager.get()](auto runs) { return to_runs(*own, runs); };
  }
  return manager;
}

constexpr std::array kPromptParameters{"tokens", "salt",  "adapter", "media",     "max_hit",
                                       "store",  "exact", "home",    "retention", "kind"};

constexpr Signature<11> kAdmit{
    "admit",
    1,
    {"tokens", "salt", "adapter", "media", "max_hit", "store", "exact", "home", "retention", "kind",
     "counted"},
    R"(admit($self, tokens, *, salt=None, adapter=None, media=(), max_hit=None, store=True, exact=False, home=None, retention=None, kind=None, counted=True)
--

A new `Sequence` that holds the longest cached prefix of `tokens`. Allocates no block.

The hit is in whole blocks, at most `max_hit` tokens, and short of the last token. Blocks are shared
only under the same `salt` and `adapter` (each a str, bytes or int) and the same `media`, a list of
`(start, end, digest)` for placeholder tokens. With `store=False` its blocks, and those of its
forks, are never cached. With `exact=True` it never gets KV that a lossy codec has touched. It takes
blocks and replicas from the domain `home` first. `retention` is a `Retention`, and `kind` names
its class for the eviction policy. `tokens` may be a `Segment`. With `counted=False` it only holds
blocks on behalf of another request, and `stats()` counts neither its prompt nor its hit.

Raises `CapacityError` if the prompt could never fit the pool.)"};

py::object admit(py::handle self, Manager& manager, py::handle tokens, py::handle salt,
                 py::handle adapter, py::handle media, py::handle max_hit, py::handle store,
                 py::handle exact, py::handle home, py::handle retention, py::handle kind,
                 py::handle counted) {
  AdmitOptions options = read_options(salt, adapter, media, max_hit, store, exact, home);
  options.counted = !counted || read_flag(counted, "counted");
  read_keeping(manager, retention, kind, options);
  const SequenceId id = manager.admit(read_tokens(manager, tokens, options).view(), options);
  return wrap(self, manager, id, bridge().wrap_sequence);
}

constexpr Signature<10> kLookup{
    "lookup", 1, kPromptParameters,
    R"(lookup($self, tokens, *, salt=None, adapter=None, media=(), max_hit=None, store=True, exact=False, home=None, retention=None, kind=None)
--

The `Match` that `admit` would find. Changes nothing, not even recency.)"};

py::object lookup(py::handle /*self*/, Manager& manager, py::handle tokens, py::handle salt,
                  py::handle adapter, py::handle media, py::handle max_hit, py::handle store,
                  py::handle exact, py::handle home, py::handle retention, py::handle kind) {
  AdmitOptions options = read_options(salt, adapter, media, max_hit, store, exact, home);
  read_keeping(manager, retention, kind, options);
  const Match match = manager.lookup(read_tokens(manager, tokens, options).view(), options);
  return manager.results.attr("Match")(match.tokens, by_tier(manager, match.by_tier),
                                       match.blocks_needed, match.by_domain, match.lossy_tokens,
                                       match.blocks_taken, match.checkpoints);
}

constexpr Signature<2> kStep{
    "step", 0, {"lookahead", "shift"}, R"(step($self, *, lookahead=0, shift=False)
--

A new, empty `Step`. Reuse it; make several to keep several steps open at once.

Each row gets `lookahead` slots beyond its tokens, for a drafter to write to. With `shift`, a row
that builds on drafts is not voided when those are rejected, but moves back by as many slots.)"};

py::object step(py::handle self, Manager& manager, py::handle lookahead, py::handle shift) {
  const StepOptions options{.lookahead = lookahead ? read_count(lookahead, "lookahead") : 0,
                            .shift = shift && read_flag(shift, "shift")};
  return wrap(self, manager, manager.step(options), bridge().wrap_step);
}

constexpr Signature<1> kFork{"fork", 1, {"seq"}, R"(fork($self, seq)
--

A second sequence on the computed blocks of `seq`, which must not be in an open step.

Allocates no block. A step that would write to a shared block lists a copy of it.)"};

py::object fork_sequence(py::handle self, Manager& manager, py::handle seq) {
  return wrap(self, manager, manager.fork(read_sequence(seq)), bridge().wrap_sequence);
}

constexpr Signature<3> kRelease{
    "release", 1, {"seq", "hints", "valid"}, R"(release($self, seq, *, hints=None, valid=None)
--

Ends `seq` and voids its open rows. Its computed full blocks stay cached.

`hints` is a `Hints`, which says what is known of its session now that the turn has ended.
If you keep its table, `valid` says how many of its tokens have their KV, as for `roll_back`.)"};

py::object release(py::handle /*self*/, Manager& manager, py::handle seq, py::handle hints,
                   py::handle valid) {
  const std::uint32_t tokens = is_absent(valid) ? kMaxCount : read_limit(valid, "valid");
  if (is_absent(hints)) {
    manager.release(read_sequence(seq), tokens);
  } else {
    manager.release(read_sequence(seq),
                    read_hints(manager.hints_class, manager.retention_class, hints), tokens);
  }
  return py::none();
}

py::object stats(Manager& manager) {
  const auto [now, of_tiers, of_groups] = manager.all_stats();
  std::vector<py::object> tiers;
  tiers.reserve(of_tiers.size());
  for (const TierStats& tier : of_tiers) {
    tiers.push_back(manager.results.attr("TierStats")(
        tier.capacity, tier.free, tier.cached, tier.held, tier.transfers, tier.available_by_domain,
        tier.hit_tokens, tier.written_blocks, tier.read_blocks, tier.evicted_blocks,
        tier.failed_blocks, tier.first_hit_tokens, tier.dormant));
  }
  py::list groups;
  for (const GroupStats& group : of_groups) {
    groups.append(manager.results.attr("GroupStats")(group.held, group.cached));
  }
  return manager.results.attr("Stats")(
      now.capacity, now.free, now.cached, now.held, now.stranded, now.sequences, now.runs,
      now.transfers, now.replica_blocks, now.pinned_blocks, now.admitted, now.prompt_tokens,
      now.hit_tokens, now.resumed_tokens, now.evicted_blocks, now.trimmed_blocks,
      now.trimmed_tokens, now.copied_blocks, now.resets, now.event_overflows,
      manager.hooks.scorer ? manager.hooks.scorer->errors.load() : 0, by_tier(manager, tiers),
      groups);
}

std::string describe_manager(Manager& manager) {
  const Stats now = manager.stats();
  return compose("<BlockManager: ", now.capacity, " blocks of ", manager.options().block_size,
                 " tokens; ", now.free, " free, ", now.cached, " cached, ", now.held, " held by ",
                 now.sequences, " sequences>");
}

}  // namespace

void bind_manager(py::module_& module) {
  py::class_<Manager> cls(module, "BlockManager", py::custom_type_setup(expose_references<Manager>),
                          R"(One KV cache.

It decides which block holds which tokens, who shares it, and what goes when memory is short. The
engine keeps the KV itself, in tensors indexed by block id. A call that raises, or that reports
missing blocks, has changed nothing.)");
  cls.attr("__module__") = "kvcore";

  cls.def(
      py::init(&make_manager), py::arg("num_blocks"), py::arg("block_size") = 16, py::kw_only(),
      py::arg("null_block") = false, py::arg("groups") = py::none(),
      py::arg("history") = py::none(), py::arg("partial_hits") = false,
      py::arg("key_lookahead") = 0, py::arg("stripes") = py::none(), py::arg("tiers") = py::tuple(),
      py::arg("domains") = 1, py::arg("max_replicas") = 1, py::arg("replica_budget") = 0,
      py::arg("eviction") = "lru", py::arg("pin_budget") = 0, py::arg("quota") = py::none(),
      py::arg("quotas") = py::none(), py::arg("events") = 0, py::arg("clock") = py::none(),
      py::arg("hash_bits") = 32,
      R"(__init__(self, num_blocks, block_size=16, *, null_block=False, groups=None, history=None, partial_hits=False, key_lookahead=0, stripes=None, tiers=(), domains=1, max_replicas=1, replica_budget=0, eviction="lru", pin_budget=0, quota=None, quotas=None, events=0, clock=None, hash_bits=32)
--

A pool of blocks 0 to `num_blocks - 1`, of `block_size` tokens each.

`null_block` sets block 0 aside, for kernels that pad with it. `tiers` lists the `Tier`s below the
pool, fastest first. `domains` divides its ids into equal ranges. A run may have `max_replicas`
copies in other domains, and all of those together `replica_budget` blocks.

`groups` lists a `Group` for each kind of layer; the default is one of full attention. Without a
full group, a sequence keeps the ids of only its first `history` tokens and of those in its windows.
With `stripes`, a `Stripes`, every block is spread over several domains that each get a table.

With `partial_hits`, a hit may end inside a block, which the sequence's first step then copies.
With `key_lookahead`, a block is hit only if so many tokens after it match too, as the KV of an EAGLE
or MTP drafter requires.

`eviction` is "lru", "lfu", "slru", "adaptive" or a `kvcore.policy.Eviction`. Pins may hold
`pin_budget` blocks, which no sequence can count on. A tenant (a salt) that has more than its share
of a tier, `quotas[salt]` or else `quota`, loses its blocks first. `clock()` gives the seconds for
durations. `hash_bits` below 32 forces hash collisions in tests; they cost time, never a wrong hit.

With `events`, it records what is stored and removed, and up to that many blocks may queue up.)");

  bind_events(cls);
  bind_groups(cls);
  bind_segments(module, cls);
  bind_tiers(cls);
  bind_keeping(module, cls);
  bind_transfers(module, cls);
  bind_own_tables(cls);
  def_fast<kAdmit, admit>(cls);
  def_fast<kLookup, lookup>(cls);
  def_fast<kStep, step>(cls);
  def_fast<kFork, fork_sequence>(cls);
  def_fast<kRelease, release>(cls);

  cls.def(
      "reserve",
      [](Manager& manager, py::handle seq, py::handle length, py::handle victims) {
        return manager.reserve(read_sequence(seq), read_count(length, "length"),
                               read_victims(victims));
      },
      py::arg("seq"), py::arg("length"), py::kw_only(), py::arg("victims") = py::tuple(),
      R"(reserve(self, seq, length, *, victims=())
--

Gives `seq` blocks for `length` tokens ahead of time. Returns 0, or the blocks missing.

It does not cover a copy, a window or a state. `truncate` ends the reservation; trimming and voided rows shorten it.)");

  cls.def(
      "reclaim",
      [](Manager& manager, py::handle blocks, py::handle victims) {
        return manager.reclaim(read_limit(blocks, "blocks"), read_victims(victims));
      },
      py::arg("blocks"), py::arg("victims"), R"(reclaim(self, blocks, victims)
--

Trims the victims' tails, in order, until `blocks` more are available. Returns how many it got.

Victims keep their tokens, and their `computed` falls. Those in open steps are skipped.)");

  cls.def(
      "resume", [](Manager& manager, py::handle seq) { return manager.resume(read_sequence(seq)); },
      py::arg("seq"), R"(resume(self, seq)
--

Moves `seq` to cached blocks if they reach beyond `seq.computed`. Returns the tokens gained.

A sequence in an open step stays as it is.)");

  cls.def("reset", &Manager::reset, R"(reset(self)
--

Forgets all cached KV in every tier, as new weights require, and ends loads and pins.

Live sequences keep theirs, but neither publish nor resume until their `computed` is 0.)");

  cls.def("stats", &stats, "stats(self)\n--\n\nThe counters, as a `Stats`.");
  cls.def("check", &Manager::check,
          "check(self)\n--\n\nA full audit. Raises `InvariantError` on the first fault.");

  cls.def_property_readonly("available", &Manager::available, "Free plus cached blocks.");
  cls.def_property_readonly(
      "capacity", [](Manager& manager) { return manager.stats().capacity; },
      "Usable blocks: `num_blocks`, in whole slabs, less the null block's.");
  cls.def_property_readonly(
      "num_blocks", [](Manager& manager) { return manager.stats().num_blocks; },
      "Block ids run from 0 to one below this.");
  cls.def_property_readonly(
      "max_length", [](Manager& manager) { return manager.stats().max_length; },
      "The longest sequence that fits `capacity`, less `pin_budget`.");
  cls.def_property_readonly(
      "block_size", [](const Manager& manager) { return manager.options().block_size; },
      "Tokens in a block.");
  cls.def_property_readonly(
      "partial_hits", [](const Manager& manager) { return manager.options().partial_hits; },
      "May a hit end inside a block?");
  cls.def_property_readonly(
      "key_lookahead", [](const Manager& manager) { return manager.options().key_lookahead; },
      "The tokens after a block that are part of its key.");
  cls.def("__repr__", &describe_manager);
}

}  // namespace kvcore::bindings
