#include "index/adaptive.hpp"

#include <algorithm>
#include <new>
#include <numeric>

namespace kvcore {
namespace {

// The class of all runs while the model is not trusted. It is above every Worth, so the runs that
// were classed before go first, as they are the older.
constexpr std::uint32_t kByRecency = 256;
constexpr std::uint32_t kYouth = 16;
constexpr float kOverFade = 1 - (1.0F / 64);

std::uint32_t full_units(std::span<const GroupOptions> groups) noexcept {
  std::uint64_t units = 0;
  for (const GroupOptions& group : groups) units += group.kind == GroupKind::kFull ? group.size : 0;
  return static_cast<std::uint32_t>(std::clamp<std::uint64_t>(units, 1, kMaxCount));
}

Role role_of(const Run& run, const Usage& usage) noexcept {
  if (serves_others(run, usage)) return Role::kShared;
  if (usage.history.turn == 0) return Role::kFirstTurn;
  return usage.history.branches && run.end <= usage.known ? Role::kStem : Role::kLaterTurn;
}

}  // namespace

Adaptive::Adaptive(const Pool<Run>& runs, const TreeOptions& options)
    : runs_(runs),
      block_size_(options.block_size),
      block_units_(full_units(options.groups)),
      lower_blocks_(std::reduce(options.capacities.begin() + 1, options.capacities.end())),
      capacity_(static_cast<double>(options.capacities[kDevice] + lower_blocks_) / block_units_),
      waits_(options.capacities[kDevice] + lower_blocks_),
      ghosts_(options.capacities[kDevice] + lower_blocks_, block_size_),
      guard_(waits_, std::ranges::any_of(options.groups, [](const GroupOptions& group) {
               return group.kind != GroupKind::kFull;
             })) {}

std::uint32_t Adaptive::classify(const Run& run) const noexcept {
  if (!guard_.trusts_model()) return kByRecency;
  const Notes& notes = *run.notes;
  if (!notes.is_waiting)
    return worth_at(typical_, static_cast<std::uint32_t>(waits_.now()) - run.used);
  if (!waits_.has(notes.wait)) return 0;
  const Wait& wait = waits_[notes.wait];
  return worth_at(wait.worths, waits_.now() - wait.since);
}

void Adaptive::prefetch(const Notes& notes) const noexcept {
  if (!waits_.has(notes.wait)) return;
  const Wait& wait = waits_[notes.wait];
  __builtin_prefetch(&wait.since);
  __builtin_prefetch(&wait.worths.back());
}

void Adaptive::end_bin(WaitId id, std::uint32_t bin) noexcept {
  Wait& wait = waits_[id];
  if (wait.blocks == 0 && wait.reused == 0) return;
  const float exposure =
      wait.reused > 0 ? static_cast<float>(part_of_bin(bin, wait.lasted)) / 256 : 1;
  model_.observe(wait.features, bin, exposure, std::exchange(wait.reused, 0));
  if (wait.left_behind != Matched::kUnknown)
    wait.features = wait.features.left_behind(std::exchange(wait.left_behind, Matched::kUnknown));
  if (wait.cached == 0 && wait.by_model == 0) return;
  // Its worths stand, unless the model has learned much of what it knows since they were set.
  if (std::uint64_t{end_of_bin(bin)} * kYouth >= wait.since)
    wait.worths = model_.worths(wait.features, wait.bulk);
  guard_.refile(id);
}

void Adaptive::uncache(Wait& wait, std::uint32_t blocks) noexcept {
  blocks = std::min(blocks, wait.cached);
  wait.cached -= blocks;
  cached_ -= wait.room_of(blocks);
}

void Adaptive::withdraw(WaitId id, std::uint32_t blocks) noexcept {
  if (!waits_.has(id)) return;
  Wait& wait = waits_[id];
  guard_.remove(id, blocks);
  uncache(wait, blocks);
  wait.blocks -= std::min(blocks, wait.blocks);
}

void Adaptive::note(const Reuse& reuse) noexcept {
  if (!waits_.has(reuse.wait)) return;
  if (!reuses_.empty() && reuses_.back().wait == reuse.wait) {
    Reuse& same = reuses_.back();
    same = {same.wait, same.blocks + reuse.blocks, same.cached + reuse.cached,
            same.hits + reuse.hits};
    return;
  }
  try {
    reuses_.push_back(reuse);
  } catch (const std::bad_alloc&) {
    withdraw(reuse.wait, reuse.blocks);
  }
}

void Adaptive::leave_behind(WaitId id, Matched matched) noexcept {
  Wait& wait = waits_[id];
  if (wait.blocks == 0 || wait.features.role == Role::kShared || matched == Matched::kUnknown)
    return;
  wait.left_behind = matched;
  wait.worths = model_.worths(wait.features.left_behind(matched), wait.bulk);
  guard_.refile(id);
}

void Adaptive::end_wait(const Reuse& reuse, Matched matched) noexcept {
  Wait& wait = waits_[reuse.wait];
  const std::uint32_t blocks = std::min(reuse.blocks, wait.blocks);
  guard_.score(reuse.wait, blocks, std::min(blocks, reuse.hits));
  uncache(wait, reuse.cached);
  if (blocks == 0) return;
  wait.reused += (1 - wait.reused) * static_cast<float>(blocks) / static_cast<float>(wait.blocks);
  wait.lasted = static_cast<std::uint32_t>(waits_.now() - wait.since);
  wait.blocks -= blocks;
  leave_behind(reuse.wait, matched);
}

// Of a prompt that follows the request of `previous` as far as `position`.
History Adaptive::continue_session(WaitId previous, std::uint32_t position) noexcept {
  const Wait& wait = waits_[previous];
  const Matched matched = matched_at(position, wait.known, wait.end);
  if (wait.features.is_over() && wait.lasted == 0 && matched <= Matched::kMostOfNewPart) ++back_;
  // The wait for a stem comes right after that for its new part.
  if (wait.features.role == Role::kStem && waits_.has(previous - 1)) {
    const Wait& tail = waits_[previous - 1];
    if (tail.since == wait.since && tail.end == wait.end) leave_behind(previous - 1, matched);
  }
  return wait.history.next(waits_.now() - wait.since, matched);
}

Usage Adaptive::admit(RunId last, std::uint32_t hit, Key key, std::uint32_t blocks,
                      std::uint32_t kind) noexcept {
  waits_.tick([this](WaitId id, std::uint32_t bin) { end_bin(id, bin); });
  guard_.fit(std::min(cached_, capacity_));

  const Run& deepest = runs_[last];
  Usage usage{.kind = kind, .cached = hit, .known = deepest.end};
  // A prefix that others have continued already starts a new session.
  WaitId previous = 0;
  std::uint32_t turn = 0;
  if (last != kRoot) {
    const Notes& notes = *deepest.notes;
    if (notes.is_waiting && waits_.has(notes.wait) &&
        waits_[notes.wait].features.role != Role::kShared)
      previous = notes.wait;
    if (previous != 0 || deepest.hits == 0) turn = uses_of(deepest) + 1;
  }
  reuses_.clear();
  ghosts_.take_along(key, deepest.end, blocks, last == kRoot ? Sum() : deepest.notes->sum,
                     [&](const Ghost& ghost, std::uint32_t count) {
                       usage.known += count;
                       previous = ghost.wait;
                       turn = static_cast<std::uint32_t>(ghost.uses) + 1;
                       note({.wait = ghost.wait, .blocks = count});
                     });
  std::ranges::reverse(reuses_);
  for (RunId id = last; id != kRoot; id = runs_[id].parent) {
    const Run& run = runs_[id];
    if (std::exchange(run.notes->is_waiting, false))
      note({run.notes->wait, run.length(), run.length(), run.end <= hit ? run.length() : 0});
  }

  if (waits_.has(previous)) usage.history = continue_session(previous, usage.known);
  usage.history.turn = turn;
  for (const Reuse& reuse : reuses_) end_wait(reuse, usage.history.matched);
  guard_.judge(capacity_);
  return usage;
}

void Adaptive::begin_wait(const Run& run, Role role, const Usage& usage,
                          std::uint32_t end) noexcept {
  History history = usage.history;
  if (role == Role::kShared) {  // its gaps are its own, not those of a session
    const WaitId before = run.notes->wait;
    history =
        waits_.has(before) ? waits_[before].history.next(waits_[before].lasted, {}) : History();
    history.turn = uses_of(run);
  }
  if (waits_.is_full()) withdraw(waits_.oldest(), UINT32_MAX);
  guard_.fit(std::min(cached_, capacity_));
  Wait& wait = waits_.add();
  wait.end = end;
  wait.known = std::min(end, usage.known);
  wait.history = history;
  if (role == Role::kShared) {
    wait.features = Features::of_shared(history, usage.kind);
  } else {
    wait.features =
        Features::of_session(role, usage, std::uint64_t{end - wait.known} * block_size_);
    wait.bulk += usage.overhead / static_cast<float>(block_units_);
  }
  wait.worths = model_.worths(wait.features, wait.bulk);
  if (role == Role::kShared) return;
  if (wait.features.is_over()) {
    over_ = (over_ * kOverFade) + 1;
    back_ *= kOverFade;
  }
  // A running median.
  for (std::uint32_t bin = 0; bin < kAgeBins; ++bin) {
    if (wait.worths[bin] > typical_[bin]) ++typical_[bin];
    if (wait.worths[bin] < typical_[bin]) --typical_[bin];
  }
}

void Adaptive::release(const Run& run, const Usage& usage, std::uint32_t end) noexcept {
  Notes& notes = *run.notes;
  if (notes.is_waiting) withdraw(notes.wait, run.length());
  if (run.end > usage.cached && run.hits == 0) notes.turn = usage.history.turn;
  const Role role = role_of(run, usage);
  // A release goes from the tail upwards, so the newest wait may be that of the run below.
  WaitId id = waits_.newest();
  const auto continues = [&](const Wait& wait) {
    return wait.since == waits_.now() && wait.begin == run.end && wait.end == end &&
           wait.features.role == role &&
           (role != Role::kShared || wait.history.turn == uses_of(run));
  };
  if (!waits_.has(id) || !continues(waits_[id])) {
    begin_wait(run, role, usage, end);
    ++id;
  }
  Wait& wait = waits_[id];
  wait.begin = run.begin;
  wait.blocks += run.length();
  wait.cached += run.length();
  cached_ += wait.room_of(run.length());
  guard_.add(id, run.length());
  notes.wait = id;
  notes.is_waiting = true;
}

void Adaptive::evict(const Run& run, std::uint32_t from, Sum sum_before,
                     std::uint64_t id) noexcept {
  const Notes& notes = *run.notes;
  if (!notes.is_waiting || !waits_.has(notes.wait)) return;
  uncache(waits_[notes.wait], run.end - from);
  ghosts_.add(run, from, sum_before, id);
}

}  // namespace kvcore
