// The core's construction, and its counters.
#include "manager/core.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

TreeOptions tree_options(const ManagerOptions& options, std::vector<Tier>& tiers) {
  if (options.scorer && !(options.scorer->batch >= 0 && options.scorer->batch <= 1)) {
    fail(ErrorKind::kArgument, "the policy's batch is ", options.scorer->batch,
         " but must be a share of the cache, 0 to 1");
  }
  TreeOptions tree{.block_size = options.block_size,
                   .hash_bits = options.hash_bits,
                   .domains = {},
                   .capacities = {},
                   .eviction = options.eviction,
                   .scored = options.scorer != nullptr,
                   .quota = options.quota,
                   .quotas = options.quotas,
                   .events = options.events,
                   .groups = options.groups};
  if (!Lanes(options.groups, options.block_size).are_plain()) {
    tree.on_idle = [&tiers](const Traits& traits, Blocks blocks, bool is_idle) {
      Tier& tier = tiers[traits.tier];
      tier.arena.mark_idle(blocks, tier.class_of(traits), is_idle);
    };
  }
  for (const Tier& tier : tiers) {
    tree.domains.push_back(tier.options.domains);
    tree.capacities.push_back(tier.capacity());
  }
  return tree;
}

void check_stripes(const ManagerOptions& options) {
  const auto [heads, positions] = options.stripes;
  const std::uint64_t domains = std::uint64_t{heads} * positions;
  if (domains == 0 || domains > kMaxDomains) {
    fail(ErrorKind::kArgument, "the stripes make ", domains, " domains but must make from 1 to ",
         kMaxDomains);
  }
  if (options.block_size % positions != 0) {
    fail(ErrorKind::kArgument, "block_size is ", options.block_size,
         " but must be a multiple of the ", positions, " positions that a block is striped over");
  }
  if (domains > 1 && options.domains > 1) {
    fail(ErrorKind::kArgument,
         "a block lies either in one of the domains or in stripes over all; give only one");
  }
  if (positions > 1 && std::ranges::count(options.groups, GroupKind::kFull, &GroupOptions::kind) <
                           std::ssize(options.groups)) {
    fail(ErrorKind::kArgument, "only full groups can be striped by position");
  }
}

}  // namespace

Core::Core(ManagerOptions options)
    : options_(std::move(options)),
      tiers_(make_tiers(options_)),
      arena_(tiers_[kDevice].arena),
      tree_(tree_options(options_, tiers_),
            [this](const Traits& traits, Blocks blocks) {
              Tier& tier = tiers_[traits.tier];
              tier.arena.free(blocks, tier.class_of(traits));
              if (tier.options.persistent) transfers_.erase(traits, blocks);
            }),
      block_shift_(std::has_single_bit(options_.block_size)
                       ? static_cast<std::uint32_t>(std::countr_zero(options_.block_size))
                       : kNone) {
  check_size(options_.num_blocks);
  set_size(options_.num_blocks);
  if (max_length_ == 0) refuse_length(1, "sequence");
  if (options_.history < kMaxCount && lanes_[0].is_full()) {
    fail(ErrorKind::kArgument,
         "history is for models without a full group, which keeps every token");
  }
  if (options_.events > 0 && !lanes_[0].is_full()) {
    fail(ErrorKind::kArgument, "events describe whole prefixes, which only a full group keeps");
  }
  check_stripes(options_);
  std::vector<BlockId> null_slab(options_.null_block ? arena_.per_slab(0) : 0);
  if (options_.null_block) arena_.allocate(null_slab);
}

Announcer& Core::announcer() {
  if (options_.events == 0) {
    fail(ErrorKind::kState, "this manager records no events; make it with events=BLOCKS");
  }
  return tree_.observer().announcer();
}

std::vector<GroupStats> Core::group_stats() const {
  if (lanes_.are_plain()) return {{.held = capacity_ - available(), .cached = tree_.cached()}};
  std::vector<GroupStats> all;
  all.reserve(lanes_.groups());
  for (std::uint32_t group = 0; group < lanes_.groups(); ++group) {
    all.push_back(
        {lanes_.units(group, arena_.held(group)), lanes_.units(group, arena_.idle(group))});
  }
  if (options_.null_block) all[0].held -= tiers_[kDevice].slab_size;
  return all;
}

Stats Core::stats() const noexcept {
  Stats stats = totals_;
  stats.capacity = capacity_;
  stats.cached = cached_in(kDevice);
  stats.free = available() - stats.cached;
  stats.event_overflows = tree_.observer().announcer().overflows();
  stats.num_blocks = num_blocks_;
  stats.usable = usable(capacity_);
  stats.slab_size = tiers_[kDevice].slab_size;
  for (std::uint32_t group = 0; lanes_.groups() > 1 && group < lanes_.groups(); ++group) {
    stats.stranded +=
        (arena_.busy_slabs(group) * stats.slab_size) - lanes_.units(group, arena_.held(group));
  }
  stats.held = capacity_ - available();
  stats.sequences = sequences_.size();
  stats.runs = tree_.runs();
  stats.max_length = max_length_;
  stats.pinned_blocks = tree_.pinned_blocks();
  stats.transfers = transfers_.size();
  stats.replica_blocks = tree_.replica_blocks();
  stats.evicted_blocks = tiers_[kDevice].totals.evicted_blocks;
  return stats;
}

}  // namespace kvcore
