// What a caller's policies see of the runs, and how a Scorer's choice takes effect.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "manager/sequence.hpp"

namespace kvcore {

// As the calls of BlockManager.
std::vector<RunInfo> runs_in(BlockPool& pool, std::uint32_t tier, std::uint64_t blocks,
                             bool with_held);
std::vector<RunInfo> runs_of(const BlockPool& pool, const Sequence& seq);

// A Scorer must not run under the manager's lock, so it works in rounds: before a call that may
// evict, it is shown a tier's unheld runs, and they are then evicted in the order of its scores.
// This class decides when a round is due, so that one serves a whole batch of evictions.
class Scoring {
 public:
  struct Round {
    std::vector<RunEvent> events;
    std::vector<std::vector<RunInfo>> tiers;  // the runs to be scored
  };

  explicit Scoring(BlockPool& pool) : pool_(pool), scored_until_(pool.tiers().size()) {}

  // Before a call that may take `blocks` blocks of `first_tier`, and so of the tiers below it.
  Round begin_round(std::uint64_t blocks, std::uint32_t first_tier);
  void end_round(std::span<const RunInfo> runs, std::span<const double> scores);

 private:
  BlockPool& pool_;
  std::vector<std::uint64_t> scored_until_;  // for each tier, its evicted blocks at the next round
};

}  // namespace kvcore
