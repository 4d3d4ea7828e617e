#include "index/fingerprint.hpp"

#include <algorithm>
#include <array>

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

// For the usual block size. The sums of a chunk's blocks come first so that they vectorise.
constexpr std::size_t kUsual = 16;
KVCORE_VECTORISED Sum list_usual(const Token* tokens, std::size_t start, Sum sum,
                                 std::span<std::uint64_t> ids) {
  for (std::size_t end = ids.size(); end > 0;) {
    const std::size_t last = start + ((end - 1) * kUsual);
    const std::size_t count = std::min(end, (last % kChunk / kUsual) + 1);
    end -= count;
    const Token* const first = tokens + (end * kUsual);
    const std::size_t offset = (start + (end * kUsual)) % kChunk;
    // NOLINTBEGIN(cppcoreguidelines-pro-type-member-init): only the first `count` are read
    std::array<std::uint32_t, kChunk / kUsual> lows;
    std::array<std::uint32_t, kChunk / kUsual> highs;
    // NOLINTEND(cppcoreguidelines-pro-type-member-init)
    for (std::size_t block = 0; block < count; ++block) {
      // The CPU does not foresee that the chunk before comes next.
      if (end + block >= count) __builtin_prefetch(tokens + ((end + block - count) * kUsual));
      std::uint32_t low = 0;
      std::uint32_t high = 0;
#pragma GCC unroll 1
      for (std::size_t i = 0; i < kUsual; ++i) {
        const std::size_t at = (block * kUsual) + i;
        const std::uint32_t token = static_cast<std::uint32_t>(first[at]) + 1;
        low += token * kWeights.low[offset + at];
        high += token * kWeights.high[offset + at];
      }
      lows[block] = low;
      highs[block] = high;
    }
    const Sum weight = weight_of(last / kChunk);
    for (std::size_t block = count; block-- > 0;) {
      ids[end + block] = id_of(sum);
      sum = sum - Sum{lows[block] * weight.low, highs[block] * weight.high};
    }
  }
  return sum;
}

}  // namespace

Sum list_ids(Tokens tokens, std::size_t start, Sum sum, std::span<std::uint64_t> ids) noexcept {
  const std::size_t size = tokens.size() / ids.size();
  if (size == kUsual) return list_usual(tokens.data(), start, sum, ids);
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
