// How a prompt becomes a sequence that holds its longest cached prefix.
#pragma once

#include <cstdint>
#include <span>

#include "manager/priorities.hpp"
#include "manager/sequences.hpp"

namespace kvcore {

// The tokens of a new sequence, of which only the first `exact` may be hit or cached.
struct Admitted {
  TokenList tokens;
  std::uint32_t exact = kMaxCount;
};

// These two check what a caller has given to admit() or to compose(), and copy it.
Admitted read_prompt(BlockPool& pool, Tokens tokens, const AdmitOptions& options);
Admitted read_parts(BlockPool& pool, std::span<const Part> parts, const AdmitOptions& options,
                    std::uint32_t recompute);

SequenceId admit(BlockPool& pool, Sequences& sequences, Priorities& priorities, Admitted&& prompt,
                 const AdmitOptions& options);

}  // namespace kvcore
