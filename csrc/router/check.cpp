// The index's counts, and its audit.
#include <algorithm>

#include "containers/fail.hpp"
#include "router/fleet_index.hpp"

namespace kvcore::router {

RouterIndex::Stats FleetIndex::stats() const noexcept {
  RouterIndex::Stats now{
      .workers = workers_.size(), .distinct_blocks = distinct_blocks_, .runs = runs_.size() - 1};
  workers_.for_each([&](Slot, const Worker& worker) { now.blocks += worker.locator.size(); });
  return now;
}

void FleetIndex::check() const {
  std::size_t blocks = 0;
  std::size_t forks = 0;
  std::size_t listed = 0;
  runs_.for_each([&](RunId id, const Run& run) {
    std::uint32_t end = run.begin;
    for (const auto& [depth, count] : run.forks) {
      audit(count > 0, "run ", id, " has a fork without a child");
      forks += count;
      end = std::max(end, depth);
    }
    for (const HoldingId holding : run.holdings) {
      audit(holdings_[holding].run == id && holdings_[holding].begin >= run.begin, "holding ",
            holding, " lies outside run ", id);
      end = std::max(end, holdings_[holding].end());
    }
    audit(end == run.end(), "run ", id, " ends at ", run.end(), " but is needed up to ", end);
    blocks += run.digests.size();
    listed += run.holdings.size();
    if (id == kRoot) return;
    audit(!run.digests.empty() && follow(run.parent, run.begin, run.digests.front()) == id &&
              runs_[run.parent].forks.contains(run.begin),
          "run ", id, " cannot be reached from its parent");
  });
  audit(blocks == distinct_blocks_, "the runs have ", blocks, " blocks, not ", distinct_blocks_);
  audit(forks == children_.size() && forks + 1 == runs_.size(), "forks and runs do not add up");

  std::size_t linked = 0;
  workers_.for_each([&](Slot slot, const Worker& worker) {
    audit(slot_of(worker.id) == slot && worker.first != kNone, "worker ", worker.id,
          " is unlisted or holds nothing");
    std::size_t held = 0;
    for (HoldingId id = worker.first; id != kNone; id = holdings_[id].next, ++linked) {
      const Holding& holding = holdings_[id];
      audit(holding.worker == slot && !holding.pieces.empty() &&
                holding.pieces.back().end == holding.end() && holding.pieces.back().tiers != 0,
            "holding ", id, " is another worker's or does not end with a block");
      audit(std::ranges::adjacent_find(holding.pieces, {}, &Piece::tiers) == holding.pieces.end(),
            "holding ", id, " has two pieces that should be one");
      for (std::uint32_t depth = holding.begin; depth < holding.end(); ++depth) {
        if (holding.piece_at(depth)->tiers == 0) continue;
        ++held;
        audit(worker.locator.find(holding.hashes[depth - holding.begin],
                                  [&](HoldingId found) { return found == id; }),
              "block ", depth, " of holding ", id, " cannot be located");
      }
    }
    audit(held == worker.locator.size(), "worker ", worker.id, " holds ", held, " blocks, but ",
          worker.locator.size(), " can be located");
  });
  audit(listed == holdings_.size() && linked == listed && slots_.size() == workers_.size(),
        "holdings or workers have leaked");
}

}  // namespace kvcore::router
