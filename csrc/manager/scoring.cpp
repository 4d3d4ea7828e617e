#include "manager/scoring.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace kvcore {
namespace {

constexpr std::size_t kEventBatch = 4096;

RunInfo describe(const Tree& tree, ExtentId id) noexcept {
  const Extent& extent = tree.extent(id);
  const Run& run = tree.run(extent.run);
  RunInfo info{.handle = tree.handle(extent.run),
               .age = tree.clock() - run.used,
               .hits = run.hits,
               .length = run.length(),
               .depth = run.begin,
               .tier = extent.traits.tier,
               .codec = extent.traits.codec,
               .domain = extent.traits.domain,
               .group = extent.traits.group};
  info.units = static_cast<std::int64_t>(tree.lanes().units(extent.traits.group, run.length()));
  info.priority = run.priority;
  if (const Notes* notes = run.notes.get()) {
    info.id = notes->id;
    info.inserted = tree.observer().is_on() ? tree.clock() - notes->inserted : 0;
    info.kind = notes->kind;
    if (!notes->claims.empty()) info.expires = notes->claims.front().until;
  }
  tree.for_each_extent(extent.run, [&](ExtentId each) {
    const Traits& traits = tree.extent(each).traits;
    if (tree.extent(each).holds > 0) info.age = 0;
    if (traits.state == State::kFailed || traits.group != info.group) return;
    info.tiers |= std::uint64_t{1} << traits.tier;
    info.replicas += traits.replica ? 1 : 0;
  });
  return info;
}

}  // namespace

std::vector<RunInfo> runs_in(BlockPool& pool, std::uint32_t tier, std::uint64_t blocks,
                             bool with_held) {
  pool.check_place(tier);
  Tree& tree = pool.tree();
  std::vector<ExtentId> extents = tree.order().coldest(tier, blocks);
  if (const auto unheld = std::ssize(extents); with_held && tier == kDevice) {
    tree.for_each_device_extent([&](ExtentId id, const Extent& extent) {
      if (extent.holds > 0) extents.push_back(id);
    });
    std::ranges::stable_sort(extents.begin() + unheld, extents.end(), std::greater(),
                             [&](ExtentId id) { return tree.run(tree.extent(id).run).begin; });
  }
  std::vector<RunInfo> found;
  for (const ExtentId id : extents) {
    const Run& run = tree.run(tree.extent(id).run);
    if (run.epoch == tree.epoch() && tree.extent(id).traits.state != State::kFailed &&
        !run.is_fragment()) {
      found.push_back(describe(tree, id));
    }
  }
  return found;
}

std::vector<RunInfo> runs_of(const BlockPool& pool, const Sequence& seq) {
  const Tree& tree = pool.tree();
  const Tree::Found part = Tree::in_lane(seq.find_hit(in_any_tier(seq.want())), pool.lanes()[0]);
  std::vector<RunInfo> found;
  tree.for_each_found(part, [&](const Extent& extent, std::uint32_t, std::uint32_t end) {
    RunInfo& info = found.emplace_back(describe(tree, tree.choose(extent.run, part.want)));
    info.length = end - info.depth;
    info.units = static_cast<std::int64_t>(pool.lanes().units(extent.traits.group, info.length));
  });
  std::ranges::reverse(found);
  return found;
}

Scoring::Round Scoring::begin_round(std::uint64_t blocks, std::uint32_t first_tier) {
  Round round;
  for (std::uint32_t number = first_tier; number < pool_.tiers().size(); ++number) {
    const Tier& tier = pool_.tiers()[number];
    const std::uint64_t taken = blocks - std::min<std::uint64_t>(blocks, tier.unused());
    const std::uint64_t evicted = std::min<std::uint64_t>(taken, pool_.cached_in(number));
    if (evicted == 0 || tier.totals.evicted_blocks + evicted <= scored_until_[number]) continue;
    round.tiers.push_back(runs_in(pool_, number, UINT64_MAX, false));
    const double batch = pool_.options().scorer->batch * static_cast<double>(tier.capacity());
    scored_until_[number] =
        tier.totals.evicted_blocks + (batch > 0 ? evicted + static_cast<std::uint64_t>(batch) : 0);
  }
  RunObserver& observer = pool_.tree().observer();
  if (!round.tiers.empty() || observer.events() >= kEventBatch) round.events = observer.drain();
  return round;
}

// A parent must not go before its children, so it takes the highest score among them.
void Scoring::end_round(std::span<const RunInfo> runs, std::span<const double> scores) {
  if (runs.empty() || scores.size() != runs.size()) return;
  Tree& tree = pool_.tree();
  struct Entry {
    double score;
    std::uint32_t depth;
    RunId run;
  };
  std::vector<Entry> entries;
  entries.reserve(runs.size());
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const RunId run = tree.find(runs[i].handle);
    if (run != kNone && !std::isnan(scores[i]))
      entries.push_back({scores[i], tree.run(run).begin, run});
  }
  std::ranges::stable_sort(entries, std::greater(), &Entry::depth);
  std::unordered_map<RunId, double> highest_child;
  for (Entry& entry : entries) {
    const Run& run = tree.run(entry.run);
    if (const auto child = run.children > 0 ? highest_child.find(entry.run) : highest_child.end();
        child != highest_child.end()) {
      entry.score = std::max(entry.score, child->second);
    }
    if (run.parent == kRoot || tree.run(run.parent).priority != run.priority) continue;
    double& highest = highest_child.try_emplace(run.parent, entry.score).first->second;
    highest = std::max(highest, entry.score);
  }
  std::ranges::stable_sort(entries, {}, &Entry::score);
  for (const Entry& entry : entries) {
    tree.for_each_extent(entry.run, [&](ExtentId id) {
      const Extent& extent = tree.extent(id);
      if (extent.traits.tier == runs[0].tier && extent.holds == 0) tree.order().file_scored(id);
    });
  }
}

}  // namespace kvcore
