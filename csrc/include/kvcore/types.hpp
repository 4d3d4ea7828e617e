// The vocabulary and the limits that every layer shares.
#pragma once

#include <cstdint>
#include <limits>
#include <span>

namespace kvcore {

using Token = std::int32_t;    // 0 to kMaxCount
using BlockId = std::int32_t;  // indexes the engine's own KV tensors
using Tokens = std::span<const Token>;
using Blocks = std::span<const BlockId>;

// Kernels read ids and counts as int32. As an option, this means no limit.
inline constexpr std::uint32_t kMaxCount = std::numeric_limits<std::int32_t>::max();

// Beyond these a call is refused before it allocates anything.
inline constexpr std::uint32_t kMaxBlocks = 1U << 28U;     // in a pool or a tier
inline constexpr std::uint32_t kMaxBlockSize = 1U << 20U;  // tokens
inline constexpr std::uint32_t kMaxLength = 1U << 28U;     // tokens in a sequence, slots in a step
inline constexpr std::uint32_t kMaxSegment = 1U << 20U;    // tokens
inline constexpr std::uint32_t kMaxLabel = 1U << 20U;      // bytes

// Names something that an object of this library keeps for the caller. Using it after its release,
// or on another object, throws ErrorKind::kHandle. `Tag` only keeps the kinds apart.
template <class Tag>
struct Handle {
  const void* owner = nullptr;
  std::uint32_t index = 0;
  std::uint32_t generation = 0;

  friend bool operator==(const Handle&, const Handle&) = default;
};

}  // namespace kvcore
