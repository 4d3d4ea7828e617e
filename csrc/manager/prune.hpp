// Eviction inside a live sequence.
#pragma once

#include <cstdint>
#include <span>

#include "manager/allocation_plan.hpp"

namespace kvcore {

// As the call of BlockManager.
Pruned prune(BlockPool& pool, AllocationPlan& plan, Sequence& seq,
             std::span<const std::int32_t> keep, bool renumber);

}  // namespace kvcore
