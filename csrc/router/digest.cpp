#include "router/digest.hpp"

#include <array>
#include <cstring>

#include "index/fingerprint.hpp"

namespace kvcore::router {
namespace {

// The sign bits of two tokens. The constants have them set, so that no tokens make a factor 0.
constexpr std::uint64_t kSigns = 0x8000000080000000U;
constexpr std::uint64_t kSeed = mixed(1) | kSigns;
constexpr std::uint64_t kFactor = mixed(2) | kSigns;
constexpr std::size_t kStride = 4;       // tokens in one multiplication
constexpr std::uintptr_t kAhead = 2048;  // bytes that are prefetched

template <std::uint32_t kSize>  // 0 for any
bool digest_sized(const Token* tokens, std::uint32_t block_size, std::span<Digest> out) noexcept {
  const std::size_t size = kSize == 0 ? block_size : kSize;
  std::uint64_t bits = 0;
  for (Digest& digest : out) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie beyond the array
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(tokens) + kAhead));
    Digest state = kSeed;
    const auto absorb = [&](std::size_t at, std::size_t count) {
      std::array<std::uint64_t, 2> words{};
      std::memcpy(words.data(), tokens + at, count * sizeof(Token));
      bits |= words[0] | words[1];
      const auto product = static_cast<__uint128_t>(words[0] ^ kFactor) * (words[1] ^ state);
      state = static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
    };
    std::size_t at = 0;
    for (; at + kStride <= size; at += kStride) absorb(at, kStride);
    if (at < size) absorb(at, size - at);
    digest = state;
    tokens += size;
  }
  return (bits & kSigns) == 0;
}

}  // namespace

bool digest_blocks(const Token* tokens, std::uint32_t block_size, std::span<Digest> out) noexcept {
  return block_size == 16 ? digest_sized<16>(tokens, block_size, out)
                          : digest_sized<0>(tokens, block_size, out);
}

void add_marks(const Marks& marks, std::uint32_t begin, std::span<Digest> digests) noexcept {
  const auto end = static_cast<std::uint32_t>(begin + digests.size());
  for (std::uint32_t at = begin; at < end; at = marks.next_after(at, end)) {
    Digest& digest = digests[at - begin];
    for (const char byte : marks.at(at)) digest = mixed(digest + static_cast<unsigned char>(byte));
  }
}

}  // namespace kvcore::router
