#include "index/claims.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore {

void Claims::advance(double now) noexcept {
  now_ = now;
  while (!timers_.empty() && timers_.begin()->first <= now) reprioritise(timers_.begin()->second);
}

void Claims::add_special(RunId id, const Claim& wanted) noexcept {
  Run& run = runs_[id];
  const ActiveClaim claim{wanted.priority, now_ + wanted.duration};
  const auto outlasts = [](const ActiveClaim& a, const ActiveClaim& b) {
    return a.priority >= b.priority && a.until >= b.until;
  };
  try {
    if (!run.notes) run.notes = std::make_unique<Notes>();
    std::vector<ActiveClaim>& claims = run.notes->claims;
    if (std::ranges::any_of(claims, [&](const auto& old) { return outlasts(old, claim); })) return;
    reserve_more(claims, 1);
    if (!run.notes->timer && claim.until != kForever)
      run.notes->timer = timers_.emplace(claim.until, id);
    std::erase_if(claims, [&](const auto& old) { return outlasts(claim, old); });
    claims.insert(std::ranges::upper_bound(claims, claim.until, {}, &ActiveClaim::until), claim);
  } catch (const std::bad_alloc&) {
    return;
  }
  reprioritise(id);
}

// Drops the claims that have expired, and follows the highest that is left.
void Claims::reprioritise(RunId id) noexcept {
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
  for (ExtentId each = run.extent; each != kNone; each = extents_[each].next) order_.refile(each);
}

void Claims::check(RunId id) const {
  const Run& run = runs_[id];
  std::uint32_t priority = kDefaultPriority;
  if (const Notes* notes = run.notes.get(); notes != nullptr && !notes->claims.empty()) {
    const ActiveClaim first = notes->claims.front();
    priority = std::max(first.priority, run.has_plain_use ? kDefaultPriority : 0);
    audit(first.until > now_, "run ", id, " has a claim that has expired");
    audit(first.until == kForever || (notes->timer && (*notes->timer)->first == first.until &&
                                      (*notes->timer)->second == id),
          "the claim on run ", id, " would never expire");
  }
  audit(run.priority == priority, "run ", id, " has a priority that nobody claimed");
}

}  // namespace kvcore
