// The arrays that a step gives to the kernels. These are the calls of BlockManager.
#pragma once

#include "manager/sequence.hpp"

namespace kvcore {

StepShape shape_of(const BlockPool& pool, const Step& step, View view);
std::uint32_t common_prefix(const BlockPool& pool, const Step& step, std::uint32_t group);
// Without `has_gaps`, no sequence's positions differ from its slots.
void write_tables(const BlockPool& pool, Step& step, const TableBuffers& buffers, bool has_gaps);

}  // namespace kvcore
