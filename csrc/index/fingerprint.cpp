#include "index/fingerprint.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "containers/vectorised.hpp"

namespace kvcore {
namespace {

// Each token is weighted by its place in a chunk, and each chunk by its number. That takes two
// vector multiplications for a vector of tokens.
constexpr std::size_t kChunk = 512;

constexpr Sum weight_of(std::uint64_t number) noexcept {
  const std::uint64_t bits = mixed(number + 1);
  return {static_cast<std::uint32_t>(bits) | 1U, static_cast<std::uint32_t>(bits >> 32U) | 1U};
}

struct Weights {
  alignas(64) std::array<std::uint32_t, kChunk> low;
  alignas(64) std::array<std::uint32_t, kChunk> high;
};
constexpr Weights kWeights = [] {
  Weights weights{};
  for (std::size_t i = 0; i < kChunk; ++i) {
    weights.low[i] = weight_of(~i - 1).low;
    weights.high[i] = weight_of(~i - 1).high;
  }
  return weights;
}();

KVCORE_VECTORISED Sum sum_tokens(const Token* tokens, std::size_t count, std::size_t start) {
  Sum total;
  while (count > 0) {
    const std::size_t offset = start % kChunk;
    const std::size_t size = std::min(count, kChunk - offset);
    std::uint32_t low = 0;
    std::uint32_t high = 0;
#pragma GCC unroll 4
    for (std::size_t i = 0; i < size; ++i) {
      const std::uint32_t token = static_cast<std::uint32_t>(tokens[i]) + 1;
      low += token * kWeights.low[offset + i];
      high += token * kWeights.high[offset + i];
    }
    const Sum weight = weight_of(start / kChunk);
    total += {low * weight.low, high * weight.high};
    tokens += size;
    start += size;
    count -= size;
  }
  return total;
}

// For the usual block size, at which a block is as long as a cache line.
constexpr std::size_t kUsual = 16;
constexpr std::size_t kBlocksAhead = 24;
KVCORE_VECTORISED Sum list_usual(const Token* tokens, std::size_t start, Sum sum,
                                 std::span<std::uint64_t> ids, Token* copy) {
  for (std::size_t i = 1; i <= std::min(kBlocksAhead, ids.size()); ++i)
    __builtin_prefetch(tokens + ((ids.size() - i) * kUsual));
  for (std::size_t block = ids.size(); block > 0;) {
    const std::size_t last = start + ((block - 1) * kUsual);
    const Sum weight = weight_of(last / kChunk);
    for (std::size_t offset = (last % kChunk) + kUsual; offset > 0 && block > 0;) {
      offset -= kUsual;
      const Token* const own = tokens + (--block * kUsual);
      if (block >= kBlocksAhead) __builtin_prefetch(own - (kBlocksAhead * kUsual));
      std::uint32_t low = 0;
      std::uint32_t high = 0;
#pragma GCC unroll 1
      for (std::size_t i = 0; i < kUsual; ++i) {
        const std::uint32_t token = static_cast<std::uint32_t>(own[i]) + 1;
        low += token * kWeights.low[offset + i];
        high += token * kWeights.high[offset + i];
      }
      if (copy != nullptr) std::memcpy(copy + (block * kUsual), own, kUsual * sizeof(Token));
      ids[block] = id_of(sum);
      sum = sum - Sum{low * weight.low, high * weight.high};
    }
  }
  return sum;
}

}  // namespace

Sum list_ids(Tokens tokens, std::size_t start, Sum sum, std::span<std::uint64_t> ids,
             Token* copy) noexcept {
  const std::size_t size = tokens.size() / ids.size();
  if (size == kUsual) return list_usual(tokens.data(), start, sum, ids, copy);
  if (copy != nullptr) std::ranges::copy(tokens, copy);
  for (std::size_t block = ids.size(); block-- > 0;) {
    ids[block] = id_of(sum);
    sum = sum - sum_tokens(tokens.data() + (block * size), size, start + (block * size));
  }
  return sum;
}

Sum sum_of(Tokens tokens, std::size_t start, std::string_view mark) noexcept {
  std::uint64_t marked = mark.empty() ? 0 : mixed(start + 1);
  for (const char byte : mark) marked = mixed(marked + static_cast<unsigned char>(byte));
  return sum_tokens(tokens.data(), tokens.size(), start) +
         Sum{static_cast<std::uint32_t>(marked), static_cast<std::uint32_t>(marked >> 32U)};
}

}  // namespace kvcore
