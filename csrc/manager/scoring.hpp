// What a caller's policies see of the runs, and how a Scorer's choice takes effect.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "index/score_rounds.hpp"
#include "manager/sequence.hpp"

namespace kvcore {

// As the calls of BlockManager.
std::vector<RunInfo> runs_in(BlockPool& pool, std::uint32_t tier, std::uint64_t blocks,
                             bool with_held);
std::vector<RunInfo> runs_of(const BlockPool& pool, const Sequence& seq);

// Estimates what a call will evict from each tier, for the rounds of a Scorer.
class Scoring {
 public:
  using Round = ScoreRounds::Round;

  explicit Scoring(BlockPool& pool)
      : pool_(pool), rounds_(pool.tree(), pool.options().scorer.get(), pool.tiers().size()) {}

  // Before a call that may take `blocks` blocks of `first_tier`, and so of the tiers below it.
  Round begin_round(std::uint64_t blocks, std::uint32_t first_tier);
  void end_round(std::span<const RunInfo> runs, std::span<const double> scores) {
    rounds_.end_round(runs, scores);
  }

 private:
  BlockPool& pool_;
  ScoreRounds rounds_;
};

}  // namespace kvcore
