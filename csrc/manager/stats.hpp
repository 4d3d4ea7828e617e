// The manager's counters, collected from its parts. These are the calls of BlockManager.
#pragma once

#include <vector>

#include "manager/pins.hpp"
#include "manager/sequences.hpp"

namespace kvcore {

Stats stats(const BlockPool& pool, const Sequences& sequences, const Pins& pins) noexcept;
std::vector<TierStats> tier_stats(const BlockPool& pool, const Totals& totals);
std::vector<GroupStats> group_stats(const BlockPool& pool);

}  // namespace kvcore
