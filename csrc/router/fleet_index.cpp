#include "router/fleet_index.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore::router {
namespace {

template <class T>
void cut(std::vector<T>& items, std::size_t size) noexcept {
  items.resize(size);
  try {
    if (size < items.capacity() / 4) items.shrink_to_fit();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it stays as large as it is
  }
}

template <class A, class B>
std::uint32_t common_length(const A& a, const B& b) noexcept {
  return static_cast<std::uint32_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

}  // namespace

FleetIndex::FleetIndex() { runs_.make(); }

FleetIndex::Slot FleetIndex::slot_of(WorkerId id) const noexcept {
  const auto found = slots_.find(id);
  return found == slots_.end() ? kNone : found->second;
}

// From the back, where caches evict and where conversations fork.
FleetIndex::Place FleetIndex::locate(Slot worker, std::uint64_t hash) const noexcept {
  Place place;
  if (worker == kNone) return place;
  workers_[worker].locator.find(hash, [&](HoldingId id) {
    const Holding& holding = holdings_[id];
    for (std::uint32_t depth = holding.end(); depth-- > holding.begin;) {
      if (holding.hashes[depth - holding.begin] == hash && holding.piece_at(depth)->tiers != 0) {
        place = {.holding = id, .depth = depth};
        return true;
      }
    }
    return false;
  });
  return place;
}

FleetIndex::RunId FleetIndex::follow(RunId from, std::uint32_t depth,
                                     Digest digest) const noexcept {
  const Run& run = runs_[from];
  if (depth < run.end() && run.digests[depth - run.begin] == digest) return from;
  const auto child = children_.find({.parent = from, .depth = depth, .digest = digest});
  return child == children_.end() ? kNone : child->second;
}

std::uint32_t FleetIndex::match(RunId id, std::uint32_t depth,
                                std::span<const Digest> digests) const noexcept {
  return common_length(digests, std::span(runs_[id].digests).subspan(depth - runs_[id].begin));
}

bool FleetIndex::store(WorkerId id, std::uint32_t tier, std::uint64_t parent, Hashes hashes,
                       std::span<Digest> digests, const Marks& marks) {
  RunId run = kRoot;
  std::uint32_t depth = 0;
  if (parent != 0) {
    const Place place = locate(slot_of(id), parent);
    if (place.holding == kNone) return update(id, tier, true, hashes);
    run = holdings_[place.holding].run;
    depth = place.depth + 1;
  }
  if (hashes.size() > kMaxCount - depth) return false;
  add_marks(marks, depth, digests);
  const Slot worker = enrol(id);
  try {
    while (!hashes.empty()) {
      const RunId known = follow(run, depth, digests.front());
      run = known == kNone ? grow(run, depth, digests) : known;
      const std::size_t count = known == kNone ? hashes.size() : match(run, depth, digests);
      hold(worker, run, depth, hashes.first(count), tier);
      depth += static_cast<std::uint32_t>(count);
      hashes = hashes.subspan(count);
      digests = digests.subspan(count);
    }
  } catch (const std::bad_alloc&) {
    trim_run(run);
    throw;
  }
  return true;
}

bool FleetIndex::update(WorkerId id, std::uint32_t tier, bool present, Hashes hashes) {
  const Slot worker = slot_of(id);
  if (worker == kNone) return hashes.empty();
  bool placed = true;
  while (!hashes.empty()) {
    const auto [found, depth] = locate(worker, hashes.front());
    if (found == kNone) {
      placed = false;
      hashes = hashes.subspan(1);
      continue;
    }
    // As many as lie in this piece. kvcore lists a run's blocks from its head, vLLM from its tail.
    const Holding& holding = holdings_[found];
    const auto piece = holding.piece_at(depth);
    const std::uint32_t begin = piece == holding.pieces.begin() ? holding.begin : (piece - 1)->end;
    const Hashes after = holding.slice(depth, piece->end);
    const Hashes before = holding.slice(begin, depth + 1);
    const std::uint32_t forwards = common_length(hashes, after);
    const std::uint32_t backwards =
        forwards > 1 ? 1
                     : common_length(hashes, std::ranges::subrange(before.rbegin(), before.rend()));
    paint(found, depth + 1 - backwards, depth + forwards, tier, present);
    trim_holding(found);
    hashes = hashes.subspan(std::max(forwards, backwards));
  }
  if (workers_[worker].first == kNone) {
    clear(id);
  } else {
    workers_[worker].locator.shrink();
  }
  return placed;
}

void FleetIndex::clear(WorkerId id) noexcept {
  const Slot worker = slot_of(id);
  if (worker == kNone) return;
  while (workers_[worker].first != kNone) drop_holding(workers_[worker].first);
  workers_.destroy(worker);
  slots_.erase(id);
}

FleetIndex::Slot FleetIndex::enrol(WorkerId id) {
  workers_.reserve(1);
  const auto [entry, is_new] = slots_.try_emplace(id);
  if (is_new) {
    entry->second = workers_.make();
    workers_[entry->second].id = id;
    slot_limit_ = std::max(slot_limit_, entry->second + 1);
  }
  return entry->second;
}

FleetIndex::RunId FleetIndex::grow(RunId from, std::uint32_t depth,
                                   std::span<const Digest> digests) {
  RunId id = from;
  Run& parent = runs_[from];
  if (from != kRoot && depth == parent.end()) {
    parent.digests.insert(parent.digests.end(), digests.begin(), digests.end());
  } else {
    Run child{.parent = from, .begin = depth, .digests = {digests.begin(), digests.end()}};
    decltype(Run::forks) fork{{depth, 0}};
    runs_.reserve(1);
    RunId& link = children_[{.parent = from, .depth = depth, .digest = digests.front()}];
    // Nothing throws from here on.
    link = id = runs_.make();
    runs_[id] = std::move(child);
    parent.forks.merge(fork);
    ++parent.forks.find(depth)->second;
  }
  distinct_blocks_ += digests.size();
  return id;
}

void FleetIndex::hold(Slot worker, RunId run, std::uint32_t depth, Hashes hashes,
                      std::uint32_t tier) {
  while (!hashes.empty()) {
    HoldingId same = kNone;      // has this hash here
    HoldingId adjacent = kNone;  // ends here
    bool goes_on = false;
    for (const HoldingId id : runs_[run].holdings) {
      const Holding& holding = holdings_[id];
      if (holding.worker != worker) continue;
      if (holding.end() == depth) adjacent = id;
      if (holding.end() <= depth) continue;
      goes_on = true;
      if (holding.begin <= depth && holding.hashes[depth - holding.begin] == hashes[0]) same = id;
    }
    std::uint32_t count = 0;
    if (same != kNone) {
      const Holding& holding = holdings_[same];
      count = common_length(hashes, holding.slice(depth, holding.end()));
    } else {
      // Where the worker has other hashes for these blocks, any of the next may be among them.
      count = goes_on ? 1 : static_cast<std::uint32_t>(hashes.size());
      same = adjacent == kNone ? add_holding(worker, run, depth) : adjacent;
      Holding& holding = holdings_[same];
      holding.hashes.insert(holding.hashes.end(), hashes.begin(), hashes.begin() + count);
      holding.pieces.push_back({.end = depth + count, .tiers = 0});
    }
    paint(same, depth, depth + count, tier, true);
    depth += count;
    hashes = hashes.subspan(count);
  }
}

HoldingId FleetIndex::add_holding(Slot worker, RunId run, std::uint32_t depth) {
  reserve_more(runs_[run].holdings, 1);
  const HoldingId id = holdings_.make();
  const HoldingId next = std::exchange(workers_[worker].first, id);
  holdings_[id] = {.worker = worker, .run = run, .begin = depth, .next = next};
  if (next != kNone) holdings_[next].previous = id;
  runs_[run].holdings.push_back(id);
  return id;
}

void FleetIndex::paint(HoldingId id, std::uint32_t begin, std::uint32_t end, std::uint32_t tier,
                       bool present) {
  Holding& holding = holdings_[id];
  Locator& locator = workers_[holding.worker].locator;
  if (present) locator.reserve(end - begin);
  painted_.clear();
  std::uint32_t at = holding.begin;
  const auto extend = [&](std::uint32_t to, std::uint64_t tiers) {
    if (painted_.empty() || painted_.back().tiers != tiers) painted_.push_back({.tiers = tiers});
    at = painted_.back().end = to;
  };
  const std::uint64_t bit = std::uint64_t{1} << tier;
  for (const auto [stop, before] : holding.pieces) {
    if (at < begin) extend(std::min(stop, begin), before);
    if (const std::uint32_t to = std::min(stop, end); at < to) {
      const std::uint64_t after = present ? before | bit : before & ~bit;
      const Hashes hashes = holding.slice(at, to);
      if (before == 0 && after != 0) locator.insert(hashes, id);
      if (before != 0 && after == 0) locator.erase(hashes, id);
      extend(to, after);
    }
    if (at < stop) extend(stop, before);
  }
  holding.pieces = painted_;
}

void FleetIndex::trim_holding(HoldingId id) noexcept {
  Holding& holding = holdings_[id];
  if (holding.pieces.back().tiers != 0) return;
  holding.pieces.pop_back();
  if (holding.pieces.empty()) {
    drop_holding(id);
    return;
  }
  cut(holding.hashes, holding.pieces.back().end - holding.begin);
  trim_run(holding.run);
}

void FleetIndex::drop_holding(HoldingId id) noexcept {
  const Holding& holding = holdings_[id];
  const RunId run = holding.run;
  (holding.previous == kNone ? workers_[holding.worker].first : holdings_[holding.previous].next) =
      holding.next;
  if (holding.next != kNone) holdings_[holding.next].previous = holding.previous;
  std::erase(runs_[run].holdings, id);
  holdings_.destroy(id);
  trim_run(run);
}

void FleetIndex::trim_run(RunId id) noexcept {
  while (id != kRoot) {
    Run& run = runs_[id];
    std::uint32_t end = run.forks.empty() ? run.begin : run.forks.rbegin()->first;
    for (const HoldingId holding : run.holdings) end = std::max(end, holdings_[holding].end());
    // A holding is empty only if memory ran out, and then it is about to be dropped.
    if (end == run.begin && !run.holdings.empty()) return;
    distinct_blocks_ -= run.end() - end;
    if (end > run.begin) {
      cut(run.digests, end - run.begin);
      return;
    }
    const RunId parent = run.parent;
    children_.erase({.parent = parent, .depth = run.begin, .digest = run.digests.front()});
    const auto fork = runs_[parent].forks.find(run.begin);
    if (--fork->second == 0) runs_[parent].forks.erase(fork);
    runs_.destroy(std::exchange(id, parent));
  }
}

}  // namespace kvcore::router
