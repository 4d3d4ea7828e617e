// What callers ask the tree to keep, to give up first, or to forget.
#include <algorithm>
#include <cmath>
#include <new>
#include <unordered_map>

#include "index/tree.hpp"

namespace kvcore {

// Drops the claims that have expired, and follows the highest that is left.
void Tree::reprioritise(RunId id) noexcept {
  Run& run = runs_[id];
  Notes& notes = *run.notes;
  std::erase_if(notes.claims, [this](const ActiveClaim& claim) { return claim.until <= now_; });
  std::uint32_t priority = notes.claims.empty() ? kDefaultPriority : notes.claims.front().priority;
  if (run.has_plain_use) priority = std::max(priority, kDefaultPriority);
  if (notes.timer) {
    auto node = timers_.extract(*notes.timer);
    notes.timer.reset();
    if (!notes.claims.empty() && notes.claims.front().until != kForever) {
      node.key() = notes.claims.front().until;
      notes.timer = timers_.insert(std::move(node));
    }
  }
  if (std::exchange(run.priority, static_cast<std::uint8_t>(priority)) == priority) return;
  for_each_extent(id, [this](ExtentId extent) { order_.refile(extent); });
}

void Tree::claim(RunId id, const Claim& wanted) {
  Run& run = runs_[id];
  const ActiveClaim claim{wanted.priority, now_ + wanted.duration};
  if (!run.notes) run.notes = std::make_unique<Notes>();
  std::vector<ActiveClaim>& claims = run.notes->claims;
  const auto outlasts = [](const ActiveClaim& a, const ActiveClaim& b) {
    return a.priority >= b.priority && a.until >= b.until;
  };
  if (std::ranges::any_of(claims, [&](const ActiveClaim& old) { return outlasts(old, claim); }))
    return;
  reserve_more(claims, 1);
  if (!run.notes->timer && claim.until != kForever)
    run.notes->timer = timers_.emplace(claim.until, id);
  std::erase_if(claims, [&](const ActiveClaim& old) { return outlasts(claim, old); });
  claims.insert(std::ranges::upper_bound(claims, claim.until, {}, &ActiveClaim::until), claim);
  reprioritise(id);
}

void Tree::claim(Hold range, const Claim& wanted) noexcept {
  const bool is_plain_use = wanted.priority == kDefaultPriority && wanted.duration == kForever;
  for_each_run(range, [&](RunId id) {
    Run& run = runs_[id];
    run.has_plain_use |= is_plain_use;
    try {
      if (!is_plain_use) claim(id, wanted);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is only a preference
    }
    if (is_plain_use && run.priority < kDefaultPriority) reprioritise(id);
  });
}

void Tree::note_release(Hold hold, Path path, const Usage& usage) noexcept {
  EvictionPolicy* learner = observer_.learner();
  for_each_run(hold, [&](RunId id) {
    const Run& run = runs_[id];
    run.notes->kind = static_cast<std::uint8_t>(usage.kind);
    if (learner != nullptr && extents_[extent_on(id, path)].holds == 1) {
      learner->release(run, usage, hold.end);
    }
  });
}

void Tree::advance(double now) noexcept {
  now_ = now;
  while (!timers_.empty() && timers_.begin()->first <= now) reprioritise(timers_.begin()->second);
}

Usage Tree::observe(Key key, std::uint32_t blocks, const Found& found, std::uint32_t kind) {
  EvictionPolicy* learner = observer_.learner();
  if (learner == nullptr) return {.kind = kind};
  return learner->admit(split(found.run, found.end), key, blocks, kind);
}

std::uint32_t Tree::unpinned(const Found& found) const noexcept {
  std::uint32_t blocks = 0;
  for_each_found(found, [&](const Extent& extent, std::uint32_t begin, std::uint32_t end) {
    if (extent.pins == 0) blocks += static_cast<std::uint32_t>(units(extent.traits, end - begin));
  });
  return blocks;
}

void Tree::count_pin(Hold hold, Path path, bool is_added) noexcept {
  for_each_run(hold, [&](RunId id) {
    Extent& extent = extents_[extent_on(id, path)];
    const auto size = static_cast<std::uint32_t>(units(extent.traits, extent.blocks.size()));
    if (is_added && extent.pins++ == 0) pinned_blocks_ += size;
    if (!is_added && --extent.pins == 0) pinned_blocks_ -= size;
  });
}

// A parent must not go before its children, so it takes the highest score among them.
void Tree::rank(std::uint32_t tier, std::span<const RunInfo> runs, std::span<const double> scores) {
  struct Entry {
    double score;
    std::uint32_t depth;
    RunId run;
  };
  std::vector<Entry> entries;
  entries.reserve(runs.size());
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const RunId run = find(runs[i].handle);
    if (run != kNone && !std::isnan(scores[i]))
      entries.push_back({scores[i], runs_[run].begin, run});
  }
  std::ranges::stable_sort(entries, std::greater(), &Entry::depth);
  std::unordered_map<RunId, double> highest_child;
  for (Entry& entry : entries) {
    const Run& run = runs_[entry.run];
    if (const auto child = run.children > 0 ? highest_child.find(entry.run) : highest_child.end();
        child != highest_child.end()) {
      entry.score = std::max(entry.score, child->second);
    }
    if (run.parent == kRoot || runs_[run.parent].priority != run.priority) continue;
    double& highest = highest_child.try_emplace(run.parent, entry.score).first->second;
    highest = std::max(highest, entry.score);
  }
  std::ranges::stable_sort(entries, {}, &Entry::score);
  for (const Entry& entry : entries) {
    for_each_extent(entry.run, [&](ExtentId id) {
      if (extents_[id].traits.tier == tier && extents_[id].holds == 0) order_.file_scored(id);
    });
  }
}

RunId Tree::own_branch(Key key, std::uint32_t blocks) const noexcept {
  RunId run = kRoot;
  for (std::uint32_t end = 0; end < blocks;) {
    const RunId child = end == runs_[run].end ? find_child(run, key) : kNone;
    if (child == kNone) {
      // What is left of it, unless other prompts go on from there.
      if (run == kRoot || end < runs_[run].end || runs_[run].children > 0) return kNone;
      break;
    }
    end = agreement(runs_[run = child], key, blocks);
  }
  const auto holds = [this](RunId id) {
    std::uint32_t total = 0;
    for_each_extent(id, [&](ExtentId extent) { total += extents_[extent].holds; });
    return total;
  };
  for (RunId parent = runs_[run].parent;
       parent != kRoot && runs_[parent].children == 1 && holds(parent) <= holds(run) &&
       runs_[parent].priority <= runs_[run].priority;
       parent = runs_[run].parent) {
    run = parent;
  }
  return run;
}

std::uint64_t Tree::forget_below(const std::function<bool(RunId)>& is_top) {
  std::unordered_map<RunId, bool> is_below{{kRoot, false}};
  std::vector<RunId> chain;
  std::vector<RunId> doomed;
  std::vector<ExtentId> idle;
  runs_.for_each([&](RunId id, const Run&) {
    for (; !is_below.contains(id); id = runs_[id].parent) chain.push_back(id);
    for (bool below = is_below[id]; !chain.empty(); chain.pop_back()) {
      below = is_below[chain.back()] = below || is_top(chain.back());
      if (!below || runs_[chain.back()].epoch != epoch_) continue;
      doomed.push_back(chain.back());
      for_each_extent(chain.back(), [&](ExtentId extent) {
        if (extents_[extent].is_idle()) idle.push_back(extent);
      });
    }
  });

  std::uint64_t blocks = 0;
  for (const RunId id : doomed) {
    runs_[id].epoch = epoch_ - 1;
    std::uint32_t counted = 0;  // groups
    for_each_extent(id, [&](ExtentId extent) {
      const std::uint32_t group = extents_[extent].traits.group;
      if ((std::exchange(counted, counted | (1U << group)) >> group & 1U) != 0) return;
      blocks += lanes_.units(group, runs_[id].length());
    });
  }
  std::for_each(doomed.rbegin(), doomed.rend(), [this](RunId id) { announce(id); });
  for (const ExtentId id : idle) discard(id);
  return blocks;
}

}  // namespace kvcore
