#include "manager/migration.hpp"

#include <algorithm>
#include <new>
#include <utility>

namespace kvcore {

std::uint32_t Migration::take(std::span<BlockId> out, const Traits& kind, std::uint32_t home,
                              bool strict) noexcept {
  Tier& tier = tiers_[kind.tier];
  Arena& arena = tier.arena;
  const std::uint32_t own = tier.class_of(kind);
  const auto wanted = static_cast<std::uint32_t>(out.size());
  while (arena.available(own, home) < wanted) {
    const ExtentId id = tree_.victim(kind.tier, home);
    if (id == kNone) break;
    const Extent& victim = tree_.extent(id);
    std::uint64_t count = wanted - arena.available(own, home);
    if (victim.traits.group != kind.group) {
      count = ((count - 1) / tier.per_slab[own] * tier.per_slab[tier.class_of(victim.traits)]) + 1;
    }
    evict(id, count);
  }
  const std::uint32_t got = std::min(wanted, arena.available(own, home));
  if (got > 0) arena.allocate(out.first(got), own, home);
  if (got == wanted || strict || home == kAny) return got;
  return got + take(out.subspan(got), kind, kAny);
}

// Each round takes what would just be enough if the victim's blocks lay together.
void Migration::free_up(const Demand& demand) noexcept {
  const Arena& arena = tiers_[kDevice].arena;
  const auto beyond_gaps = [&](std::uint32_t group) {
    return demand[group] - std::min<std::uint64_t>(demand[group], arena.gaps(group));
  };
  for (;;) {
    std::uint64_t slabs = 0;
    for (std::uint32_t group = 0; group < tree_.lanes().groups(); ++group) {
      slabs += (beyond_gaps(group) + arena.per_slab(group) - 1) / arena.per_slab(group);
    }
    if (slabs <= arena.empty_slabs()) return;
    const ExtentId id = tree_.victim(kDevice, kAny);
    const std::uint32_t group = tree_.extent(id).traits.group;
    const std::uint64_t per_slab = arena.per_slab(group);
    const std::uint64_t last = (std::max<std::uint64_t>(beyond_gaps(group), 1) - 1) % per_slab;
    evict(id, ((slabs - arena.empty_slabs() - 1) * per_slab) + last + 1);
  }
}

void Migration::evict_to_fit(std::uint32_t slabs) noexcept {
  const Arena& arena = tiers_[kDevice].arena;
  for (;;) {
    std::uint64_t needed = 0;
    for (std::uint32_t group = 0; group < tree_.lanes().groups(); ++group)
      needed += arena.packed_slabs(group);
    if (needed <= slabs) return;
    const ExtentId id = tree_.victim(kDevice, kAny);
    const std::uint32_t group = tree_.extent(id).traits.group;
    const std::uint64_t per_slab = arena.per_slab(group);
    evict(id, ((needed - slabs - 1) * per_slab) + ((arena.allocated(group) - 1) % per_slab) + 1);
  }
}

bool Migration::is_worth_saving(ExtentId id) const noexcept {
  const Extent& extent = tree_.extent(id);
  return extent.traits.tier + 1U < tiers_.size() && !extent.traits.replica &&
         !tree_.order().is_expendable(extent) && tree_.run(extent.run).epoch == tree_.epoch() &&
         (tree_.run(extent.run).priority >= kOffloadPriority ||
          extent.traits.awaited != Awaited::kNo) &&
         !tree_.has_equal(id, kDevice);
}

// Frees the last blocks of an idle extent.
void Migration::evict(ExtentId id, std::uint64_t most) noexcept {
  const Extent& extent = tree_.extent(id);
  const auto count =
      static_cast<std::uint32_t>(std::min<std::uint64_t>(most, extent.blocks.size()));
  tiers_[extent.traits.tier].totals.evicted_blocks +=
      tree_.lanes().units(extent.traits.group, count);
  std::optional<Stretch> saved;
  try {
    if (is_worth_saving(id)) {
      tree_.split(extent.run, tree_.run(extent.run).end - count);
      saved = save(id);
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a cache may miss
  }
  if (!saved) return tree_.shorten(id, count);
  tree_.for_each_run(saved->range, [&](RunId run) {
    tree_.shorten(tree_.extent_on(run, saved->path()), tree_.run(run).length());
  });
  tree_.spare_ids().give(std::move(saved->blocks));
}

// To the first tier below that wants it and has room.
std::optional<Stretch> Migration::save(ExtentId id) noexcept {
  if (!is_worth_saving(id)) return std::nullopt;
  Stretch victim;
  try {
    victim = tree_.stretch(id);
  } catch (const std::bad_alloc&) {
    return std::nullopt;
  }
  tree_.anchor(victim);
  const Awaited awaited = victim.traits.awaited;
  const std::uint32_t group = victim.traits.group;
  std::uint64_t planned = 0;
  for (std::uint32_t tier = victim.traits.tier + 1U; tier < tiers_.size(); ++tier) {
    if (awaited == Awaited::kNo &&
        (dormancy_.declines(tier, tree_.run(victim.range.run)) || !tiers_[tier].options.spill)) {
      tree_.touch(victim.range, tier, group);
    } else if (copy(victim.range,
                    {.group = group, .tier = tier, .awaited = awaited, .evicting = true},
                    planned)) {
      break;
    }
  }
  tree_.unanchor(victim);
  return victim;
}

void Migration::save_piece(RunId fragment, BlockId block, const Traits& traits) {
  const Stretch source{.range = {fragment, 0, 1}, .traits = traits, .blocks = {block}};
  for (std::uint32_t tier = 1; tier < tiers_.size(); ++tier) {
    // Exactly, if it can: once it is full, the block may then still be quantized.
    const Order order{
        .group = traits.group, .tier = tier, .awaited = Awaited::kExactly, .evicting = true};
    const std::uint32_t codec = codec_for(traits, order);
    if (tiers_[tier].options.persistent || codec == kNone) continue;
    if (send(source, order, codec) == 1) return;
  }
}

// kNone if the tier could only quantize it a second time, or quantize an opaque block.
std::uint32_t Migration::codec_for(const Traits& source, const Order& order) const noexcept {
  const Tier& to = tiers_[order.tier];
  if (tree_.lanes().is_opaque(source.group)) return to.exact_codec;
  if (source.fidelity == Fidelity::kQuantized) {
    const std::uint32_t same =
        to.codec_named(tiers_[source.tier].options.codecs[source.codec].name);
    return same != kNone ? same : to.exact_codec;
  }
  if (order.awaited == Awaited::kExactly && to.exact_codec != kNone) return to.exact_codec;
  return order.codec == kAny ? 0 : order.codec;
}

Traits Migration::target_of(const Traits& source, const Order& order,
                            std::uint32_t codec) const noexcept {
  return {
      .tier = static_cast<std::uint8_t>(order.tier),
      .codec = static_cast<std::uint8_t>(codec),
      .group = source.group,
      .fidelity = codec == tiers_[order.tier].exact_codec ? source.fidelity : Fidelity::kQuantized,
      .replica = order.kind == TransferKind::kReplicate,
      .awaited = order.awaited};
}

Migration::Choice Migration::choose(RunId run, const Order& order) const noexcept {
  if (order.kind == TransferKind::kDemote) return choose_down(run, order);
  if (order.kind == TransferKind::kReplicate) return choose_replica(run, order);
  const ExtentId best = tree_.choose(
      run,
      Want{.worst = order.worst, .last_tier = kAny, .state = State::kArriving}.of(order.group));
  if (best == kNone || tree_.extent(best).traits.tier <= order.tier) return {best};
  const std::uint32_t codec = codec_for(tree_.extent(best).traits, order);
  return codec == kNone ? Choice() : Choice{best, codec};
}

Migration::Choice Migration::choose_down(RunId run, const Order& order) const noexcept {
  // A source that is not anchored cannot be waited for.
  Want want{.worst = Fidelity::kDerived,
            .last_tier = order.tier - 1,
            .state = order.evicting ? State::kReady : State::kArriving,
            .group = static_cast<std::uint8_t>(order.group)};
  ExtentId source = tree_.choose(run, want);
  want.worst = Fidelity::kQuantized;
  if (source == kNone) source = tree_.choose(run, want);
  // As good a copy nearer the target spares the faster tiers the read.
  for (want.first_tier = order.tier - 1;
       source != kNone && want.first_tier > tree_.extent(source).traits.tier; --want.first_tier) {
    want.worst = tree_.extent(source).traits.fidelity;
    if (const ExtentId nearer = tree_.choose(run, want); nearer != kNone) source = nearer;
  }
  const std::uint32_t codec =
      source == kNone ? kNone : codec_for(tree_.extent(source).traits, order);

  want = Want{.first_tier = order.tier, .last_tier = order.tier, .state = State::kArriving}.of(
      order.group);
  // Eviction does not overrule the codec that a policy chose.
  if (codec != kNone && (!order.evicting || order.awaited == Awaited::kExactly)) {
    want.worst = target_of(tree_.extent(source).traits, order, codec).fidelity;
  }
  const ExtentId there = tree_.choose(run, want);
  return there != kNone || codec == kNone ? Choice{there} : Choice{source, codec};
}

Migration::Choice Migration::choose_replica(RunId run, const Order& order) const noexcept {
  ExtentId there = kNone;
  std::uint32_t replicas = 0;
  tree_.for_each_extent(run, [&](ExtentId id) {
    const Traits& traits = tree_.extent(id).traits;
    replicas += traits.replica ? 1 : 0;
    if (traits.tier == kDevice && traits.domain == order.domain) there = id;
  });
  if (there != kNone) return {there};
  const ExtentId source = tree_.choose(run, {});
  return source != kNone && replicas < options_.max_replicas ? Choice{source, 0} : Choice();
}

// Returns how many of its first blocks there was room for.
std::uint32_t Migration::send(const Stretch& source, const Order& order, std::uint32_t codec) {
  const Traits target = target_of(source.traits, order, codec);
  std::vector<BlockId> blocks = tree_.spare_ids().take();
  blocks.resize(source.blocks.size());
  if (target.replica) {
    blocks.resize(
        std::min<std::size_t>(blocks.size(), options_.replica_budget - tree_.replica_blocks()));
  }
  Tier& tier = tiers_[order.tier];
  const bool are_paired = tiers_[source.traits.tier].options.domains == tier.options.domains;
  const std::uint32_t home =
      order.domain == kAny && are_paired ? source.traits.domain : order.domain;
  blocks.resize(take(blocks, target, home, target.replica));
  try {
    if (!blocks.empty()) transfers_.send(order.kind, source, !order.evicting, target, blocks);
  } catch (const std::bad_alloc&) {
    tier.arena.free(blocks, tier.class_of(target));
    throw;
  }
  const auto sent = static_cast<std::uint32_t>(blocks.size());
  dormancy_.note_copy(source.traits, target, sent);
  tree_.spare_ids().give(std::move(blocks));
  return sent;
}

bool Migration::copy(Hold range, const Order& order, std::uint64_t& planned) noexcept {
  if (tiers_[order.tier].options.persistent) {
    if (tree_.run(range.run).is_fragment() || tree_.run(range.run).is_unfinished) return false;
    if (tree_.lanes().kind_of(order.group) == GroupKind::kFull) range.begin = 0;
  }
  try {
    std::vector<Choice> choices;  // from the tail up; nothing below a hole is of use
    tree_.for_each_run(range, [&](RunId run) {
      const auto [extent, codec] = choices.emplace_back(choose(run, order));
      if (extent == kNone || (codec != kNone && early_blocks_.has_part_of(tree_.extent(extent))))
        choices.clear();
    });
    if (choices.empty()) return false;
    std::ranges::reverse(choices);
    Anchors anchors(tree_);
    for (const Choice& choice : choices) anchors.add(choice.extent);

    Hold done{.begin = range.begin, .end = range.begin};
    for (const Choice* choice = choices.data(); const Stretch& source : anchors.stretches()) {
      const std::uint32_t codec = choice++->codec;
      const std::uint32_t sent = codec == kNone ? 0 : send(source, order, codec);
      planned += tree_.lanes().units(order.group, sent);
      const std::uint32_t end = codec == kNone ? source.range.end : source.range.begin + sent;
      done = tree_.part(source.range, range.begin, end);
      if (end < source.range.end) break;
    }
    tree_.touch(done, order.tier, order.group);
    return done.end == range.end;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

}  // namespace kvcore
