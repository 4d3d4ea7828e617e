#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "kvcore/types.hpp"

namespace kvcore {

// How many ids at the start of `ids`, which is not empty, are consecutive.
[[nodiscard]] std::uint32_t stretch_length(Blocks ids) noexcept;

// A set of the integers below a bound, as a two-level bitmap.
// Invariant: bit w of the summary is set exactly when word w is not zero.
class Bitmap {
 public:
  explicit Bitmap(std::uint32_t bound)
      : words_((bound / 64) + 1), summary_((words_.size() / 64) + 1) {}

  [[nodiscard]] bool contains(std::uint32_t i) const noexcept {
    return (words_[i / 64] & bit(i)) != 0;
  }
  void insert(std::uint32_t i) noexcept { set(i / 64, bit(i)); }
  void insert(std::uint32_t begin, std::uint32_t end) noexcept;
  void insert(Blocks members) noexcept;
  void erase(std::uint32_t begin, std::uint32_t end) noexcept;

  // The least member of [begin, end), or `end`.
  [[nodiscard]] std::uint32_t next(std::uint32_t begin, std::uint32_t end) const noexcept;

  // The least integer of [begin, end) that is no member, or `end`. The range is not empty.
  [[nodiscard]] std::uint32_t next_gap(std::uint32_t begin, std::uint32_t end) const noexcept;

  // Where `count` consecutive members start within [begin, end), or `end`. It looks only at the
  // first few stretches of members, so that its cost does not grow with fragmentation.
  [[nodiscard]] std::uint32_t find_stretch(std::uint32_t begin, std::uint32_t end,
                                           std::uint32_t count) const noexcept;

  // Moves the least members of [begin, end) to `out`, and returns how many there were.
  std::uint32_t take(std::uint32_t begin, std::uint32_t end, std::span<BlockId> out) noexcept;
  // Removes and returns the least member. There must be one.
  std::uint32_t take_least() noexcept {
    while (summary_[low_] == 0) ++low_;
    const std::uint32_t word = (low_ * 64) + lowest(summary_[low_]);
    const std::uint64_t bits = words_[word];
    clear(word, bits & -bits);
    return (word * 64) + lowest(bits);
  }

  void check() const;

 private:
  static std::uint64_t bit(std::uint32_t i) noexcept { return std::uint64_t{1} << (i % 64); }
  static std::uint32_t lowest(std::uint64_t bits) noexcept {
    return static_cast<std::uint32_t>(std::countr_zero(bits));
  }

  void set(std::uint32_t word, std::uint64_t bits) noexcept {
    words_[word] |= bits;
    summary_[word / 64] |= bit(word);
    low_ = std::min(low_, word / 64);
  }
  void clear(std::uint32_t word, std::uint64_t bits) noexcept {
    words_[word] &= ~bits;
    if (words_[word] == 0) summary_[word / 64] &= ~bit(word);
  }

  std::vector<std::uint64_t> words_;
  std::vector<std::uint64_t> summary_;
  mutable std::uint32_t low_ = 0;  // the summary is zero below this, so searches start here
};

}  // namespace kvcore
