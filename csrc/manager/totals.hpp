// The counters of what sequences have done.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "kvcore/manager.hpp"

namespace kvcore {

struct TierHits {
  std::uint64_t all = 0;    // tokens that the tier has given
  std::uint64_t first = 0;  // those of them that count as first hits; not kept for the device
};

// What all of a manager's sequences add up to. `Sequences` owns it, and each sequence adds its own.
struct Totals {
  Stats counts;  // only its totals
  std::vector<TierHits> by_tier;
  bool has_gaps = false;          // has any sequence had them?
  bool has_spare_blocks = false;  // has any step had options, whose rows reach beyond their slots?
};

// One sequence's share of the hit counters. Its hit is what it has computed when it gets its first
// row, and until then the totals follow it up and down.
class HitCount {
 public:
  [[nodiscard]] std::span<const TierHits> by_tier() const noexcept { return by_tier_; }

  void stop() noexcept { has_started_ = true; }
  void prepare_load(std::size_t tiers) { by_tier_.resize(tiers); }
  void add_load(Totals& totals, std::uint32_t tier, std::uint32_t tokens) noexcept {
    by_tier_[tier].all += tokens;
    totals.by_tier[tier].all += tokens;
    if (tier == kDevice) totals.counts.resumed_tokens += tokens;
  }
  // The slowest tier counts first, since the sequence may have been trimmed and loaded again.
  void follow(Totals& totals, std::uint32_t computed) noexcept {
    if (has_started_) return;
    totals.counts.hit_tokens += std::uint64_t{computed} - std::exchange(hit_, computed);
    std::uint64_t left = computed;
    for (std::size_t tier = by_tier_.size(); tier-- > 1;) {
      const std::uint64_t share = std::min(left, by_tier_[tier].all);
      totals.by_tier[tier].first += share - std::exchange(by_tier_[tier].first, share);
      left -= share;
    }
  }

 private:
  bool has_started_ = false;
  std::uint32_t hit_ = 0;
  std::vector<TierHits> by_tier_;  // empty until it loads
};

}  // namespace kvcore
