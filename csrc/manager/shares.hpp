// Sequences that follow a row of an open step, so that equal prompts are computed and kept once.
//
// Nothing enters the tree before the commit, so nobody else can hit what is not written. A follower
// has only the ids, and the leader's row holds the blocks until the step ends. The follower then
// takes its own hold, or is lost: it falls to 0 tokens, which voids its rows.
#pragma once

#include <cstdint>
#include <vector>

#include "manager/sequence.hpp"

namespace kvcore {

// As the call of BlockManager.
std::uint32_t share(Step& step, Sequence& seq);

// These end a step's shares, in this order.

// Decides which followers are lost, and returns their rollbacks for the caller to apply.
[[nodiscard]] std::vector<Sequence::Rollback> prepare_losses(Step& step, bool is_aborted);
// Will one of those void this row?
[[nodiscard]] bool is_lost(const Step& step, const Row& row) noexcept;
// Before the step's rows end. The other followers now have their shared tokens computed.
void settle_shares(Step& step) noexcept;
// After the rows have ended.
void clear_shares(Step& step) noexcept;

}  // namespace kvcore
