#include "index/announcer.hpp"

#include <algorithm>
#include <bit>
#include <new>
#include <utility>

#include "index/key.hpp"

namespace kvcore {
namespace {

std::uint32_t first_of(std::uint64_t tiers) noexcept {
  return static_cast<std::uint32_t>(std::countr_zero(tiers));
}

}  // namespace

template <class Write>
void Announcer::record(Write write) noexcept {
  if (has_overflowed_) return;
  try {
    const std::size_t before = queue_.size();
    write();
    for (const CacheEvent& event : std::span(queue_).subspan(before)) {
      size_ += std::max<std::size_t>(event.hashes.size(), 1);
    }
    if (size_ <= capacity_) return;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): that is an overflow too
  }
  has_overflowed_ = true;
  ++overflows_;
  queue_.clear();
}

// The sums go backwards from the run's end, so that the cost is that of the blocks described.
CacheEvent Announcer::describe(CacheEvent::Kind kind, RunId id, std::uint32_t tier,
                               std::uint32_t from) const {
  const Run& run = runs_[id];
  const Tokens tokens = run.tokens.view().subspan(std::size_t{from - run.begin} * block_size_);
  CacheEvent event{
      .kind = kind, .tier = tier, .hashes = std::vector<std::uint64_t>(run.end - from)};
  // First, since a copy reads cold memory faster than the hashing does.
  if (kind == CacheEvent::Kind::kStored) event.tokens.assign(tokens.begin(), tokens.end());
  const std::size_t start = std::size_t{from} * block_size_;
  const Sum sum = list_ids(tokens, start, run.notes->sum, event.hashes) -
                  sum_of({}, start, from == run.begin ? run.mark_text() : std::string_view());
  if (kind != CacheEvent::Kind::kStored) return event;
  event.parent = from == 0 ? 0 : id_of(sum);
  event.start = from;
  if (run.notes->owner) decode(*run.notes->owner, event.scope);
  if (from == run.begin) decode(run.mark_text(), event.scope);
  return event;
}

void Announcer::store(Queue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const {
  std::vector<RunId> holes;
  for (RunId at = runs_[id].parent;
       from == runs_[id].begin && at != kRoot && runs_[at].notes->announced == 0;
       at = runs_[at].parent) {
    holes.push_back(at);
  }
  const std::uint32_t tier = first_of(tiers);
  std::for_each(holes.rbegin(), holes.rend(), [&](RunId hole) {
    queue.push_back(describe(CacheEvent::Kind::kStored, hole, tier, runs_[hole].begin));
  });
  for (; tiers != 0; tiers &= tiers - 1) {
    queue.push_back(describe(CacheEvent::Kind::kStored, id, first_of(tiers), from));
  }
  for (const RunId hole : holes) remove(queue, hole, std::uint64_t{1} << tier, runs_[hole].begin);
}

void Announcer::remove(Queue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const {
  const Run& run = runs_[id];
  for (; tiers != 0; tiers &= tiers - 1) {
    // In a move, the event before has the same blocks.
    const bool is_repeat = !queue.empty() && queue.back().hashes.size() == run.end - from &&
                           queue.back().hashes.back() == id_of(run.notes->sum);
    queue.push_back(is_repeat ? CacheEvent{.kind = CacheEvent::Kind::kRemoved,
                                           .tier = first_of(tiers),
                                           .hashes = queue.back().hashes}
                              : describe(CacheEvent::Kind::kRemoved, id, first_of(tiers), from));
  }
}

void Announcer::update(RunId id, std::uint64_t tiers) noexcept {
  const Run& run = runs_[id];
  const std::uint64_t before = std::exchange(run.notes->announced, tiers);
  if (before == tiers) return;
  record([&] {
    if ((tiers & ~before) != 0) store(queue_, id, tiers & ~before, run.begin);
    remove(queue_, id, before & ~tiers, run.begin);
  });
}

void Announcer::lengthen(RunId id, std::uint32_t from) noexcept {
  const std::uint64_t tiers = runs_[id].notes->announced;
  if (tiers != 0) record([&] { store(queue_, id, tiers, from); });
}

void Announcer::shorten(RunId id, std::uint32_t from) noexcept {
  record([&] { remove(queue_, id, runs_[id].notes->announced, from); });
}

void Announcer::clear() noexcept {
  runs_.for_each([](RunId, const Run& run) {
    if (run.notes) run.notes->announced = 0;
  });
  queue_.clear();
  size_ = 0;
  record([this] { queue_.push_back({.kind = CacheEvent::Kind::kCleared}); });
}

std::vector<CacheEvent> Announcer::drain() {
  if (has_overflowed_) return {{.kind = CacheEvent::Kind::kOverflow}};
  size_ = 0;
  return std::exchange(queue_, {});
}

std::vector<CacheEvent> Announcer::snapshot() {
  std::vector<RunId> present;
  runs_.for_each([&](RunId id, const Run& run) {
    if (id != kRoot && run.notes->announced != 0) present.push_back(id);
  });
  std::ranges::stable_sort(present, {}, [this](RunId id) { return runs_[id].begin; });
  Queue all{{.kind = CacheEvent::Kind::kCleared}};
  for (const RunId id : present) store(all, id, runs_[id].notes->announced, runs_[id].begin);
  queue_.clear();
  size_ = 0;
  has_overflowed_ = false;
  return all;
}

}  // namespace kvcore
