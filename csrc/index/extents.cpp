// The life of an extent: how it enters the tree, who holds it, and how it leaves.
#include <algorithm>
#include <new>
#include <utility>

#include "index/tree.hpp"

namespace kvcore {
namespace {

constexpr std::size_t kPrefetchedIds = 128;

}  // namespace

// Needs extents_.reserve(1).
void Tree::attach(Extent&& extent) noexcept {
  const RunId run_id = extent.run;
  Run& run = runs_[run_id];
  const ExtentId id = extents_.make();
  if (extent.traits.replica) replica_blocks_ += run.length();
  if (!plain_) ++below(run.parent, extent.traits);
  if (observer_.is_on())
    observer_.count(run, extent.traits.tier, units(extent.traits, run.length()));
  extents_[id] = std::move(extent);
  if (extents_[id].holds == 0) order_.enter(id);
  const ExtentId last = std::exchange(run.last_extent, id);
  (last == kNone ? run.extent : extents_[last].next) = id;
  if (last != kNone) sweep(run_id);
}

void Tree::attach(std::span<Extent> extents) {
  extents_.reserve(static_cast<std::uint32_t>(extents.size()));
  for (Extent& extent : extents) attach(std::move(extent));
  std::for_each(extents.rbegin(), extents.rend(),
                [this](const Extent& each) { announce(each.run); });
}

// Frees the extents that another has made needless. That one stays, and so does the run.
void Tree::sweep(RunId run) noexcept {
  const auto tidy = [this](ExtentId id) {
    if (is_useless(id)) discard(id);
  };
  plain_ ? tidy(runs_[run].extent) : for_each_extent(run, tidy);
}

void Tree::hold(ExtentId id, bool is_hit) noexcept {
  Extent& extent = extents_[id];
  if (extent.holds++ == 0) order_.leave(id);
  extent.traits.is_leaving = false;
  if (!is_hit) return;
  extent.traits.awaited = Awaited::kNo;
  if (extent.traits.group != lanes_[0].group) return;
  ++runs_[extent.run].hits;
  if (observer_.is_on())
    observer_.record(RunEvent::Type::kHit, runs_[extent.run], extent.traits.origin);
}

Hold Tree::acquire(const Found& found, std::uint32_t new_from) {
  const Hold range = split(found.run, found.begin, found.end);
  for_each_run(range, [&](RunId id) { hold(choose(id, found.want), runs_[id].begin >= new_from); });
  return range;
}

void Tree::retain(Hold hold, Path path, bool is_hit) noexcept {
  for_each_run(hold, [&](RunId id) { this->hold(extent_on(id, path), is_hit); });
}

void Tree::release(Hold hold, Path path) noexcept {
  for_each_run(hold, [&](RunId run_id) {
    Run& run = runs_[run_id];
    const ExtentId id = extent_on(run_id, path);
    Extent& extent = extents_[id];
    run.used = clock_;
    if (--extent.holds > 0) return run.tokens.shrink_if_orphaned();
    if (extent.traits.state == State::kFilling) extent.traits.state = State::kReady;
    order_.enter(id);
    if (is_useless(id)) {
      run.tokens.shrink_if_orphaned();
      return discard(id);
    }
    run.tokens.shrink();
    extent.blocks.shrink();
    merge_with_child(run_id);
  });
}

void Tree::anchor(Hold range, Path path) noexcept {
  for_each_run(range, [&](RunId run) {
    Extent& extent = extents_[extent_on(run, path)];
    if (extent.is_idle()) order_.count(extent, extent.blocks.view(), false);
    ++extent.anchors;
  });
}

void Tree::unanchor(ExtentId id) noexcept {
  Extent& extent = extents_[id];
  --extent.anchors;
  if (!extent.is_idle()) return;
  order_.count(extent, extent.blocks.view(), true);
  order_.unpark(id);
  if (is_useless(id)) discard(id);
}

void Tree::unanchor(const Stretch& stretch) noexcept {
  for_each_run(stretch.range, [&](RunId run) { unanchor(extent_on(run, stretch.path())); });
}

void Tree::land(const Stretch& target, std::uint32_t arrived) noexcept {
  for_each_run(target.range, [&](RunId run) {
    const ExtentId id = extent_on(run, target.path());
    const bool is_kept = runs_[run].begin < arrived && runs_[run].epoch == epoch_;
    extents_[id].traits.state = runs_[run].begin < arrived ? State::kReady : State::kFailed;
    extents_[id].traits.origin = kDevice;
    announce(run);
    unanchor(id);
    if (!is_kept) return;
    sweep(run);
    merge_with_child(run);
  });
}

void Tree::spoil(const Stretch& anchored, std::uint32_t from) noexcept {
  for_each_run({.run = anchored.range.run, .begin = from, .end = anchored.range.end},
               [&](RunId run) {
                 extents_[extent_on(run, anchored.path())].traits.state = State::kFailed;
                 announce(run);
               });
}

void Tree::await(Hold hold, Path path, Awaited awaited) noexcept {
  for_each_run(hold, [&](RunId run) {
    Traits& traits = extents_[extent_on(run, path)].traits;
    traits.awaited = std::max(traits.awaited, awaited);
  });
}

void Tree::touch(Hold range, std::uint32_t tier, std::uint32_t group) noexcept {
  for_each_run(range, [&](RunId run) {
    for_each_extent(run, [&](ExtentId id) {
      const Extent& extent = extents_[id];
      if (extent.traits.tier != tier || extent.traits.group != group || extent.holds > 0) return;
      order_.renew(id);
    });
  });
}

void Tree::mark(RunId id, std::uint32_t reusable, bool is_minor) noexcept {
  Run& run = runs_[id];
  const std::uint32_t changed =
      (run.reusable ^ reusable) | (run.is_minor != is_minor ? reusable : 0);
  run.reusable = static_cast<std::uint16_t>(reusable);
  run.is_minor = is_minor && reusable != 0;
  if (changed == 0) return;
  for_each_extent(id, [&](ExtentId each) {
    if ((changed >> extents_[each].traits.group & 1U) != 0) order_.refile(each);
  });
}

void Tree::mark_reusable(Hold range, std::uint32_t group, bool is_minor) noexcept {
  if (lanes_.kind_of(group) == GroupKind::kFull) return;
  for_each_run(range, [&](RunId id) {
    const Run& run = runs_[id];
    mark(id, run.reusable | (1U << group),
         is_minor && ((run.reusable & lanes_.local_groups()) == 0 || run.is_minor));
  });
}

void Tree::mark_expendable(RunId run, std::uint32_t group) noexcept {
  mark(run, runs_[run].reusable & ~(1U << group), runs_[run].is_minor);
}

void Tree::free_idle(RunId run, std::uint32_t group) noexcept {
  for_each_extent(run, [&](ExtentId id) {
    if (extents_[id].traits.group == group && extents_[id].is_idle()) discard(id);
  });
}

void Tree::detach(ExtentId id) noexcept {
  const RunId run_id = extents_[id].run;
  Run& run = runs_[run_id];
  ExtentId* link = &run.extent;
  ExtentId previous = kNone;
  while (*link != id) link = &extents_[previous = *link].next;
  if (run.last_extent == id) run.last_extent = previous;
  *link = extents_[id].next;
  if (extents_[id].traits.replica) replica_blocks_ -= run.length();
  const Traits traits = extents_[id].traits;
  if (observer_.is_on()) observer_.count(run, traits.tier, -units(traits, run.length()));
  extents_.destroy(id);
  if (replica_blocks_ > 0) promote_replica(run_id);
  announce(run_id);

  // The parent's turn may have come already.
  const RunId parent = run.parent;
  const bool frees_parent =
      plain_ ? run.extent == kNone && runs_[parent].children == 1 : --below(parent, traits) == 0;
  if (frees_parent) for_each_extent(parent, [this](ExtentId each) { order_.unpark(each); });
  remove_if_empty(run_id);
}

// A replica that is left alone on the device takes the original's place.
void Tree::promote_replica(RunId run) noexcept {
  ExtentId heir = kNone;
  for (ExtentId id = runs_[run].extent; id != kNone; id = extents_[id].next) {
    const Traits& traits = extents_[id].traits;
    if (traits.tier == kDevice && !traits.replica) return;
    if (traits.replica && (heir == kNone || traits.state == State::kReady)) heir = id;
  }
  if (heir == kNone) return;
  Extent& extent = extents_[heir];
  if (extent.holds == 0) order_.leave(heir);
  extent.traits.replica = false;
  if (extent.holds == 0) order_.enter(heir);
  replica_blocks_ -= extent.blocks.size();
}

// Of an idle extent.
void Tree::discard(ExtentId id) noexcept {
  order_.leave(id);
  sink_(extents_[id].traits, extents_[id].blocks.view());
  detach(id);
}

// Of an idle extent that is alone on a leaf, and longer than `count`. The eviction order must have
// been told.
void Tree::cut_tail(ExtentId id, std::uint32_t count) noexcept {
  Extent& extent = extents_[id];
  Run& run = runs_[extent.run];
  if (observer_.is_on()) {
    observer_.announcer().shorten(extent.run, run.end - count);
    observer_.evict(run, run.end - count, extent.traits.tier, is_reported(extent.traits));
    observer_.count(run, extent.traits.tier, -units(extent.traits, count));
  }
  run.end -= count;
  extent.blocks.truncate(run.length());
  extent.blocks.shrink();
  run.tokens.truncate(static_cast<std::uint32_t>(tokens_in(run.length())));
  run.tokens.shrink();
}

ExtentId Tree::victim(std::uint32_t tier, std::uint32_t domain) noexcept {
  for (ExtentId id = order_.next(tier, domain); id != kNone; id = order_.next(tier, domain)) {
    const Extent& extent = extents_[id];
    if (extent.anchors == 0 &&
        (is_leaf(extent) || extent.traits.replica || has_equal(id, kDevice))) {
      return id;
    }
    if (!order_.park(id)) break;
  }
  if (!plain_) return order_.last_resort(tier, domain);
  // Without the memory to park one. A plain tree can have no hole, so it must be a leaf.
  ExtentId leaf = kNone;
  extents_.for_each([&](ExtentId id, const Extent& extent) {
    if (extent.is_idle() && is_leaf(extent)) leaf = id;
  });
  return leaf;
}

void Tree::shorten(ExtentId id, std::uint32_t count) noexcept {
  const RunId run_id = extents_[id].run;
  const Run& run = runs_[run_id];
  const bool is_alone = run.extent == run.last_extent;
  if (count < run.length() && is_alone && run.children == 0) {
    const Blocks tail = extents_[id].blocks.view().last(count);
    order_.resized(id, tail, false);
    sink_(extents_[id].traits, tail);
    return cut_tail(id, count);
  }
  try {
    split(run_id, run.end - count);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a cache may miss
  }
  const Traits& traits = extents_[id].traits;
  if (observer_.is_on()) observer_.evict(run, run.begin, traits.tier, is_reported(traits));
  discard(id);
  if (!is_alone) merge_with_child(run_id);
}

void Tree::evict(std::span<BlockId> out) noexcept {
  while (!out.empty()) {
    const ExtentId id = victim(kDevice, 0);
    const Blocks blocks = extents_[id].blocks.view();
    const std::size_t count = std::min(blocks.size(), out.size());
    // Victims have long left the processor's caches. This one's ids hide the wait for the rest.
    runs_[extents_[id].run].tokens.prefetch(0);
    if (const ExtentId next = extents_[id].links.newer; next != kNone) {
      extents_[next].blocks.prefetch(kPrefetchedIds);
      __builtin_prefetch(&runs_[extents_[next].run]);
    }
    std::copy_n(blocks.last(count).data(), count, out.last(count).data());
    out = out.first(out.size() - count);
    if (count < blocks.size()) {
      order_.resized(id, blocks.last(count), false);
      return cut_tail(id, static_cast<std::uint32_t>(count));
    }
    const Run& run = runs_[extents_[id].run];
    if (observer_.is_on()) observer_.evict(run, run.begin, kDevice);
    order_.leave(id);
    detach(id);
  }
}

}  // namespace kvcore
