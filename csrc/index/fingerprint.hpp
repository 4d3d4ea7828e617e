// Hashes of prefixes, by which policies recognise a run that comes back. No hit depends on them.
//
// A prefix's sum is the sum of its parts', so it follows splits and merges at the cost of hashing
// only the smaller part.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "kvcore/types.hpp"

namespace kvcore {

// Two independent sums, each of which wraps.
struct Sum {
  std::uint32_t low = 0;
  std::uint32_t high = 0;

  friend Sum operator+(Sum a, Sum b) noexcept { return {a.low + b.low, a.high + b.high}; }
  friend Sum operator-(Sum a, Sum b) noexcept { return {a.low - b.low, a.high - b.high}; }
  Sum& operator+=(Sum other) noexcept { return *this = *this + other; }
  friend bool operator==(Sum, Sum) = default;
};

// Of tokens that begin at token `start` of their sequence, with the mark that takes effect there.
[[nodiscard]] Sum sum_of(Tokens tokens, std::size_t start, std::string_view mark) noexcept;

[[nodiscard]] constexpr std::uint64_t mixed(std::uint64_t bits) noexcept {
  bits = (bits ^ (bits >> 31U)) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 29U)) * 0xD6E8FEB86659FD93U;
  return bits ^ (bits >> 32U);
}

// Well mixed, and never 0.
[[nodiscard]] constexpr std::uint64_t id_of(Sum sum) noexcept {
  const std::uint64_t id = mixed((std::uint64_t{sum.high} << 32U) | sum.low);
  return id == 0 ? 1 : id;
}

// The id of the prefix through each block of `tokens`, given the sum through the last. Returns the
// sum before the first, with any mark on that block still in it. The tokens also go to `copy`,
// unless that is null: they are mostly cold, and one pass hashes some while others are on the way.
Sum list_ids(Tokens tokens, std::size_t start, Sum sum, std::span<std::uint64_t> ids,
             Token* copy) noexcept;

}  // namespace kvcore
