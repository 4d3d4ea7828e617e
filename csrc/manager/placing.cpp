// What policies see of the runs, and the moves that they can ask for.
#include <algorithm>
#include <iterator>
#include <new>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {

void Core::check_place(std::uint32_t tier, std::uint32_t codec, std::uint32_t domain) const {
  if (tier >= tiers_.size()) {
    fail(ErrorKind::kArgument, "tier is ", tier, " but must be below ", tiers_.size());
  }
  const TierOptions& options = tiers_[tier].options;
  if (codec != kAny && codec >= options.codecs.size()) {
    fail(ErrorKind::kArgument, "codec is ", codec, " but tier '", options.name, "' has ",
         options.codecs.size());
  }
  if (domain != kAny && domain >= options.domains) {
    fail(ErrorKind::kArgument, "there is no domain ", domain, "; tier '", options.name,
         "' has domains 0 to ", options.domains - 1);
  }
}

void Core::check_group(std::uint32_t group) const {
  if (group < lanes_.groups()) [[likely]]
    return;
  fail(ErrorKind::kArgument, "there is no group ", group, "; the manager has groups 0 to ",
       lanes_.groups() - 1);
}

// Adds what each tier and each domain has of the longest prefix that could be loaded. A token
// counts for the slowest tier that it needs anything from, and all of them need the windows and
// states.
void Core::survey(const Tree::Found& found, Match& match) const {
  match.by_tier.resize(tiers_.size());
  match.by_domain.resize(options_.domains);
  const auto source_of = [](const Traits& traits) -> std::uint32_t {
    return traits.state == State::kArriving && traits.tier == kDevice ? traits.origin : traits.tier;
  };
  std::uint32_t slowest = kDevice;
  bool is_lossy = false;
  for (std::uint32_t lane = lanes_[0].is_full() ? 1 : 0; lane < lanes_.size(); ++lane) {
    tree_.for_each_found(Tree::in_lane(found, lanes_[lane]), [&](const Extent& best, auto, auto) {
      slowest = std::max(slowest, source_of(best.traits));
      is_lossy |= best.traits.fidelity != Fidelity::kExact;
    });
  }
  if (!lanes_[0].is_full()) {
    match.by_tier[slowest] = found.end * options_.block_size;
    match.by_domain[0] = match.by_tier[kDevice];
    match.lossy_tokens = is_lossy ? match.by_tier[slowest] : 0;
    return;
  }
  std::vector<RunId> counted(options_.domains, kNone);
  tree_.for_each_found(Tree::in_lane(found, lanes_[0]),
                       [&](const Extent& best, auto begin, auto end) {
                         const std::uint32_t tokens = (end - begin) * options_.block_size;
                         match.by_tier[std::max(slowest, source_of(best.traits))] += tokens;
                         if (is_lossy || best.traits.fidelity != Fidelity::kExact)
                           match.lossy_tokens += tokens;
                         tree_.for_each_extent(best.run, [&](ExtentId each) {
                           const Traits& traits = tree_.extent(each).traits;
                           if (std::max<std::uint32_t>(slowest, traits.tier) == kDevice &&
                               traits.group == best.traits.group && traits.state == State::kReady &&
                               traits.fidelity <= found.want.worst &&
                               std::exchange(counted[traits.domain], best.run) != best.run) {
                             match.by_domain[traits.domain] += tokens;
                           }
                         });
                       });
}

std::vector<RunInfo> Core::runs(std::uint32_t tier, std::uint64_t blocks, bool with_held) const {
  check_place(tier);
  std::vector<RunInfo> found;
  std::vector<ExtentId> extents = tree_.order().coldest(tier, blocks);
  if (with_held && tier == kDevice) std::ranges::copy(tree_.held(), std::back_inserter(extents));
  for (const ExtentId id : extents) {
    const Extent& extent = tree_.extent(id);
    if (tree_.run(extent.run).epoch == tree_.epoch() && extent.traits.state != State::kFailed &&
        !tree_.is_fragment(extent.run)) {
      found.push_back(tree_.describe(id));
    }
  }
  return found;
}

std::vector<RunInfo> Core::runs(const Sequence& seq) const {
  const Tree::Found hit =
      find_hit(seq.key(), seq.tokens.size(), seq.most_cached(), in_any_tier(seq.want));
  std::vector<RunInfo> found;
  const Tree::Found part = Tree::in_lane(hit, lanes_[0]);
  tree_.for_each_found(part, [&](const Extent& extent, std::uint32_t, std::uint32_t end) {
    found.push_back(tree_.describe(tree_.choose(extent.run, part.want)));
    found.back().length = end - found.back().depth;
    found.back().units =
        static_cast<std::int64_t>(lanes_.units(extent.traits.group, found.back().length));
  });
  std::ranges::reverse(found);
  return found;
}

std::uint64_t Core::units_of(std::span<const RunHandle> runs, bool with_ancestors) const noexcept {
  std::uint64_t units = 0;
  for (const RunHandle handle : runs) {
    const RunId id = tree_.find(handle);
    if (id == kNone) continue;
    const Run& run = tree_.run(id);
    for (std::uint32_t group = 0; group < lanes_.groups(); ++group)
      units += lanes_.units(group, with_ancestors ? run.end : run.length());
  }
  return units;
}

std::uint64_t Core::move(std::span<const RunHandle> runs, Migration::Order order) {
  check_place(order.tier, order.codec, order.domain);
  if (order.kind == TransferKind::kDemote && order.tier == kDevice) {
    fail(ErrorKind::kArgument, "nothing can be demoted to the device; name a lower tier");
  }
  if (order.kind == TransferKind::kReplicate && order.domain == kAny) {
    fail(ErrorKind::kArgument, "a replica needs a domain");
  }
  // Anchored, they keep their ranges while room is made, and none is evicted for another's sake.
  Anchors anchors(tree_);
  for (const RunHandle handle : runs) {
    const RunId run = tree_.find(handle);
    if (run == kNone || tree_.is_fragment(run)) continue;
    if (order.kind == TransferKind::kDemote && tree_.run(run).priority < kOffloadPriority) continue;
    for (std::uint32_t group = 0; group < lanes_.groups(); ++group) {
      const ExtentId best = tree_.choose(run, in_any_tier({}).of(group));
      if (best != kNone && !tree_.order().is_expendable(tree_.extent(best))) anchors.add(best);
    }
  }
  std::uint64_t planned = 0;
  for (const Stretch& stretch : anchors.stretches()) {
    Hold range = stretch.range;
    order.group = stretch.traits.group;
    if (order.kind == TransferKind::kPromote && lanes_.kind_of(order.group) == GroupKind::kFull)
      range.begin = 0;
    migration_.copy(range, order, planned);
  }
  return planned;
}

std::uint64_t Core::prefetch(Tokens tokens, const AdmitOptions& options, std::uint32_t tier) {
  check_place(tier);
  const Want want = in_any_tier(want_of(options));
  const Prompt prompt = check_prompt(tokens, options);
  const Tree::Found found = find_hit(prompt.key(), prompt.tokens().size(), options.max_hit, want);
  std::uint64_t planned = 0;
  // All are anchored first, lest room for one lane be made at the cost of the next.
  Anchors anchors(tree_);
  std::vector<Hold> ranges;
  for (const Lane& lane : lanes_) {
    const Tree::Found part = Tree::in_lane(found, lane);
    ranges.push_back(tree_.split(part.run, part.begin, part.end));
    tree_.for_each_run(ranges.back(),
                       [&](RunId run) { anchors.add(tree_.choose(run, part.want)); });
  }
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    migration_.copy(
        ranges[lane],
        {.kind = TransferKind::kPrefetch,
         .group = lanes_[lane].group,
         .tier = tier,
         .domain = tier == kDevice ? want.home : kAny,
         .worst = want.worst,
         .awaited = options.exact && tier != kDevice ? Awaited::kExactly : Awaited::kNo},
        planned);
  }
  return planned;
}

// Frees room in a tier for those of a key's blocks [start, end) that it lacks, and spares the
// others.
void Core::make_way(Key key, std::uint32_t start, std::uint32_t end, const Traits& traits) {
  const Want there{.first_tier = traits.tier,
                   .last_tier = traits.tier,
                   .state = State::kArriving,
                   .group = traits.group};
  Anchors anchors(tree_);
  std::uint32_t lacking = end - start;
  tree_.for_each_run(tree_.follow(key, end), [&](RunId id) {
    const ExtentId extent = tree_.choose(id, there);
    if (extent == kNone) return;
    anchors.add(extent);
    lacking -= std::max(tree_.run(id).end, start) - std::max(tree_.run(id).begin, start);
  });
  std::vector<BlockId> blocks(lacking);
  blocks.resize(migration_.take(blocks, traits, kAny));
  tiers_[traits.tier].arena.free(blocks, tiers_[traits.tier].class_of(traits));
}

void Core::clear(std::uint32_t tier) {
  check_place(tier);
  if (tier == kDevice) fail(ErrorKind::kArgument, "only a lower tier can be cleared; see reset()");
  tree_.clear(tier);
}

Location Core::restore(std::uint32_t tier_number, std::uint32_t codec, Fidelity fidelity,
                       const Prefix& prefix, std::uint32_t start, std::uint32_t group, bool evict) {
  check_group(group);
  if (codec == kAny) codec = 0;
  check_place(tier_number, codec);
  if (tier_number == kDevice) fail(ErrorKind::kArgument, "only a lower tier can be restored");
  const std::size_t length = prefix.tokens.size();
  const auto end = static_cast<std::uint32_t>(length / options_.block_size);
  if (length > kMaxLength || length % options_.block_size != 0 || start > end) {
    fail(ErrorKind::kArgument, "there are ", length, " tokens, but they must be whole blocks of ",
         options_.block_size, " that reach block ", start);
  }
  copy_tokens(prefix.tokens, nullptr);
  const Marks marks(prefix.marks, end);
  Tier& tier = tiers_[tier_number];
  if (lanes_.kind_of(group) == GroupKind::kRecurrent && codec != tier.exact_codec) {
    fail(ErrorKind::kArgument, "group ", group,
         " is recurrent, and a state is only stored as 'none'");
  }
  const Traits traits{.tier = static_cast<std::uint8_t>(tier_number),
                      .codec = static_cast<std::uint8_t>(codec),
                      .group = static_cast<std::uint8_t>(group),
                      .fidelity = codec == tier.exact_codec ? fidelity : Fidelity::kQuantized};
  const std::uint32_t size_class = tier.class_of(traits);
  Location at{tier_number, codec, std::vector<BlockId>(end - start, -1),
              std::vector<std::uint64_t>(end - start, UINT64_MAX)};

  if (evict) make_way({prefix.tokens.data(), marks}, start, end, traits);
  RunId run = kRoot;
  std::span<BlockId> taken;
  try {
    for (std::uint32_t begin = 0; begin < end; begin = tree_.run(run).end) {
      const std::uint32_t room = tier.arena.available(size_class);
      run = tree_.descend(run, {prefix.tokens.data(), marks},
                          begin < start ? start
                          : room == 0   ? end
                                        : begin + std::min(end - begin, room));
      const Want there{.first_tier = tier_number,
                       .last_tier = tier_number,
                       .state = State::kArriving,
                       .group = traits.group};
      if (begin < start || room == 0 || tree_.choose(run, there) != kNone) continue;
      taken = std::span(at.blocks).subspan(begin - start, tree_.run(run).length());
      tier.arena.allocate(taken, size_class);
      tree_.mark_reusable({run, begin, tree_.run(run).end}, group);
      transfers_.place({run, begin, tree_.run(run).end}, traits, taken);
      taken = {};
    }
  } catch (const std::bad_alloc&) {
    tier.arena.free(taken, size_class);
    std::ranges::fill(taken, -1);
  }
  tree_.touch({run, 0, tree_.run(run).end}, tier_number, group);
  tree_.remove_if_empty(run);
  for (std::size_t i = 0; i < at.blocks.size(); ++i) {
    if (at.blocks[i] >= 0) at.offsets[i] = tier.offset(traits, at.blocks[i]);
  }
  return at;
}

std::vector<TierStats> Core::tier_stats() const {
  std::vector<TierStats> all;
  for (const Tier& tier : tiers_) {
    const auto number = static_cast<std::uint32_t>(all.size());
    TierStats& stats = all.emplace_back(tier.totals);
    stats.capacity = number == kDevice ? capacity_ : tier.capacity();
    stats.free = tier.unused();
    stats.cached = cached_in(number);
    stats.held = tier.units(&Arena::allocated) - stats.cached;
    stats.transfers = transfers_.anchored_in(number);
    for (std::uint32_t domain = 0; domain < tier.options.domains; ++domain) {
      stats.available_by_domain.push_back(tier.options.domains == 1
                                              ? static_cast<std::uint32_t>(std::min<std::uint64_t>(
                                                    stats.free + stats.cached, kMaxCount))
                                              : tier.arena.available(0, domain) +
                                                    tree_.order().cached(number, domain));
    }
  }
  all[kDevice].held = capacity_ - available();
  all[kDevice].first_hit_tokens = totals_.hit_tokens;
  for (const TierStats& lower : std::span(all).subspan(1))
    all[kDevice].first_hit_tokens -= lower.first_hit_tokens;
  return all;
}

}  // namespace kvcore
