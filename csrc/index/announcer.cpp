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

// Are these the hashes of the run's blocks from `from` on?
bool is_tail_of(const Run& run, std::uint32_t from,
                std::span<const std::uint64_t> hashes) noexcept {
  return hashes.size() == run.end - from && hashes.back() == id_of(run.notes->sum);
}

}  // namespace

Announcer::Announcer(const Pool<Run>& runs, const TreeOptions& options)
    : runs_(runs),
      block_size_(options.block_size),
      ahead_(options.key_lookahead),
      capacity_(options.events),
      lead_(static_cast<std::uint32_t>(
          std::ranges::find(options.groups, GroupKind::kFull, &GroupOptions::kind) -
          options.groups.begin())) {
  if (is_on() && options.groups.size() > 1) layout_ = options.groups;
}

template <class Write>
void Announcer::record(Write write) noexcept {
  if (has_overflowed_) return;
  try {
    const std::size_t before = queue_.all().size();
    write();
    for (const CacheEvent& event : queue_.all().subspan(before)) {
      size_ += std::max<std::size_t>(event.hashes.size(), event.groups == 0 ? 1 : 0);
    }
    if (size_ <= capacity_ && group_size_ <= capacity_ * layout_.size()) return;
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): that is an overflow too
  }
  has_overflowed_ = true;
  ++overflows_;
  queue_.take();
}

// The sums go backwards from the run's end, so that the cost is that of the blocks listed.
Sum Announcer::list(const Run& run, std::uint32_t from, std::span<std::uint64_t> hashes,
                    Token* tokens) const noexcept {
  const Tokens own = run.tokens.view().subspan(std::size_t{from - run.begin} * block_size_);
  const std::size_t start = std::size_t{from} * block_size_;
  const Sum sum = list_ids(own, start, run.notes->sum, hashes, tokens);
  return from == run.begin && run.mark ? sum - sum_of({}, start, *run.mark) : sum;
}

// In a move, the `recent` ones are of the same blocks.
Announcer::Hashes Announcer::hashes_of(EventQueue& queue, const Run& run, std::uint32_t from,
                                       Hashes recent) const {
  if (is_tail_of(run, from, recent)) return queue.copy(recent);
  const auto hashes = queue.array<std::uint64_t>(run.end - from);
  list(run, from, hashes, nullptr);
  return hashes;
}

void Announcer::add_stored(EventQueue& queue, RunId id, std::uint32_t tier,
                           std::uint32_t from) const {
  const Run& run = runs_[id];
  CacheEvent& event = queue.add(CacheEvent::Kind::kStored, tier);
  const auto hashes = queue.array<std::uint64_t>(run.end - from);
  const auto tokens = queue.array<Token>(hashes.size() * block_size_);
  const Sum before = list(run, from, hashes, tokens.data());
  if (ahead_ > 0) unshift(tokens, id, std::size_t{from} * block_size_);
  event.hashes = hashes;
  event.tokens = tokens;
  event.parent = from == 0 ? 0 : id_of(before);
  event.start = from;
  if (from == 0) event.layout = queue.copy<GroupOptions>(layout_);
  if (run.notes->owner) decode(*run.notes->owner, event.scope);
  if (from == run.begin && run.mark) decode(*run.mark, event.scope);
}

// Turns a run's keys from slot `start` on into the tokens of those slots.
void Announcer::unshift(std::span<Token> keys, RunId id, std::size_t start) const {
  std::shift_right(keys.begin(), keys.end(), ahead_);
  if (start == 0) {
    // A record of a persistent tier may have any mark.
    std::vector<Token> first = first_tokens_of(runs_[id].mark_text());
    first.resize(ahead_);
    std::ranges::copy(first, keys.begin());
    return;
  }
  if (start == std::size_t{runs_[id].begin} * block_size_) id = runs_[id].parent;
  const Tokens before =
      runs_[id].tokens.view().first(start - (std::size_t{runs_[id].begin} * block_size_));
  std::ranges::copy(before.last(ahead_), keys.begin());
}

void Announcer::store(EventQueue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const {
  std::vector<RunId> holes;
  for (RunId at = runs_[id].parent;
       from == runs_[id].begin && at != kRoot && runs_[at].notes->announced == 0;
       at = runs_[at].parent) {
    holes.push_back(at);
  }
  const std::uint32_t tier = first_of(tiers);
  std::for_each(holes.rbegin(), holes.rend(),
                [&](RunId hole) { add_stored(queue, hole, tier, runs_[hole].begin); });
  for (; tiers != 0; tiers &= tiers - 1) add_stored(queue, id, first_of(tiers), from);
  for (const RunId hole : holes) remove(queue, hole, std::uint64_t{1} << tier, runs_[hole].begin);
}

void Announcer::remove(EventQueue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const {
  const Run& run = runs_[id];
  for (; tiers != 0; tiers &= tiers - 1) {
    const Hashes recent = queue.last() != nullptr ? queue.last()->hashes : Hashes();
    CacheEvent& event = queue.add(CacheEvent::Kind::kRemoved, first_of(tiers));
    event.hashes = hashes_of(queue, run, from, recent);
  }
}

std::size_t Announcer::tell(EventQueue& queue, CacheEvent::Kind kind, RunId id, std::uint32_t group,
                            std::uint64_t tiers, std::uint32_t from) const {
  const Run& run = runs_[id];
  std::size_t listed = 0;
  for (; tiers != 0; tiers &= tiers - 1) {
    const std::uint32_t tier = first_of(tiers);
    CacheEvent* const last = queue.last();
    const bool joins = last != nullptr && last->kind == kind && last->tier == tier &&
                       (last->groups == 0 || is_tail_of(run, from, last->group_hashes));
    CacheEvent& event = joins ? *last : queue.add(kind, tier);
    if (event.groups == 0) {
      event.group_hashes = hashes_of(queue, run, from, event.hashes);
      listed += event.group_hashes.size();
    }
    event.groups |= static_cast<std::uint16_t>(1U << group);
  }
  return listed;
}

std::size_t Announcer::tell_all(EventQueue& queue, CacheEvent::Kind kind, RunId id,
                                std::uint32_t from) const {
  std::size_t listed = 0;
  for (std::uint32_t group = 0; const std::uint64_t tiers : runs_[id].notes->announced_in) {
    listed += tell(queue, kind, id, group++, tiers, from);
  }
  return listed;
}

void Announcer::update(RunId id, std::uint32_t group, std::uint64_t tiers) noexcept {
  const Run& run = runs_[id];
  const std::uint64_t before =
      std::exchange(group == lead_ ? run.notes->announced : run.notes->announced_in[group], tiers);
  if (before == tiers) return;
  record([&] {
    if (group != lead_) {
      group_size_ += tell(queue_, CacheEvent::Kind::kStored, id, group, tiers & ~before, run.begin);
      group_size_ +=
          tell(queue_, CacheEvent::Kind::kRemoved, id, group, before & ~tiers, run.begin);
      return;
    }
    if ((tiers & ~before) != 0) store(queue_, id, tiers & ~before, run.begin);
    remove(queue_, id, before & ~tiers, run.begin);
  });
}

void Announcer::lengthen(RunId id, std::uint32_t from) noexcept {
  const std::uint64_t tiers = runs_[id].notes->announced;
  if (!is_on()) return;
  record([&] {
    if (tiers != 0) store(queue_, id, tiers, from);
    group_size_ += tell_all(queue_, CacheEvent::Kind::kStored, id, from);
  });
}

void Announcer::shorten(RunId id, std::uint32_t from) noexcept {
  record([&] {
    remove(queue_, id, runs_[id].notes->announced, from);
    group_size_ += tell_all(queue_, CacheEvent::Kind::kRemoved, id, from);
  });
}

void Announcer::empty_queue() noexcept {
  queue_.take();
  size_ = group_size_ = 0;
}

void Announcer::clear() noexcept {
  runs_.for_each([](RunId, const Run& run) {
    if (!run.notes) return;
    run.notes->announced = 0;
    std::ranges::fill(run.notes->announced_in, 0);
  });
  empty_queue();
  record([this] { queue_.add(CacheEvent::Kind::kCleared); });
}

std::vector<CacheEvent> Announcer::drain() {
  if (has_overflowed_) return {{.kind = CacheEvent::Kind::kOverflow}};
  size_ = group_size_ = 0;
  return queue_.take();
}

std::vector<CacheEvent> Announcer::snapshot() {
  std::vector<RunId> present;
  runs_.for_each([&](RunId id, const Run&) {
    if (id != kRoot) present.push_back(id);
  });
  std::ranges::stable_sort(present, {}, [this](RunId id) { return runs_[id].begin; });
  EventQueue all;
  all.add(CacheEvent::Kind::kCleared);
  for (const RunId id : present) {
    const Run& run = runs_[id];
    if (run.notes->announced != 0) store(all, id, run.notes->announced, run.begin);
    tell_all(all, CacheEvent::Kind::kStored, id, run.begin);
  }
  empty_queue();
  has_overflowed_ = false;
  return all.take();
}

}  // namespace kvcore
