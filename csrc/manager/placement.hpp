// The copies between tiers and domains that a placement policy can ask for. Unless they say
// otherwise, these are the calls of BlockManager.
#pragma once

#include <cstdint>
#include <span>

#include "manager/block_pool.hpp"

namespace kvcore {

// demote(), promote() and replicate().
std::uint64_t copy_runs(BlockPool& pool, std::span<const RunHandle> runs, Migration::Order order);
// At most the units that this copies.
std::uint64_t units_of(const BlockPool& pool, std::span<const RunHandle> runs,
                       bool with_ancestors) noexcept;
std::uint64_t prefetch(BlockPool& pool, Tokens tokens, const AdmitOptions& options,
                       std::uint32_t tier);
Location restore(BlockPool& pool, std::uint32_t tier_number, std::uint32_t codec, Fidelity fidelity,
                 const Prefix& prefix, std::uint32_t start, std::uint32_t group, bool evict);

}  // namespace kvcore
