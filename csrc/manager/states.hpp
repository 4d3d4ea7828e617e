// Recurrent states. A row starts from one and writes others. At its commit the sequence keeps the
// one that it goes on from, and caches the checkpoints.
#pragma once

#include "manager/allocation_plan.hpp"

namespace kvcore {

// Decides after which of its tokens a new row writes a state, and asks the plan for those.
void plan_states(BlockPool& pool, AllocationPlan& plan, Step& step, Row& row);
// After all the call's other needs: asks for the outputs of the rows that start from a cached
// state.
void plan_cached_states(const BlockPool& pool, AllocationPlan& plan, const Step& step,
                        std::span<Row* const> rows);
// Gives the row its input and its outputs, before it is linked.
void assign_states(BlockPool& pool, AllocationPlan& plan, Row& row) noexcept;
// As that of BlockManager.
std::uint64_t row_footprint(const BlockPool& pool, const Sequence& seq, std::uint32_t count);
// Frees the outputs that no sequence has taken.
void free_outputs(BlockPool& pool, const Step& step) noexcept;

}  // namespace kvcore
