// The router's own name for a block: a hash of its tokens and its mark, but not of what precedes
// it.
#pragma once

#include <cstdint>
#include <span>

#include "index/key.hpp"
#include "kvcore/types.hpp"

namespace kvcore::router {

using Digest = std::uint64_t;

// Of the `out.size()` blocks at `tokens`. Returns false if a token is negative.
bool digest_blocks(const Token* tokens, std::uint32_t block_size, std::span<Digest> out) noexcept;

// Adds their marks to the digests of the blocks from depth `begin` on.
void add_marks(const Marks& marks, std::uint32_t begin, std::span<Digest> digests) noexcept;

}  // namespace kvcore::router
