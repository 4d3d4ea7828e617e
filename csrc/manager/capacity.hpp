#pragma once

#include <cstdint>

#include "index/lanes.hpp"
#include "kvcore/manager.hpp"

namespace kvcore {

// How much a pool of one size can hold, and how much of it a sequence takes. It is only arithmetic
// on the options, and counts units: blocks of size 1.
class Capacity {
 public:
  // Throws if a pool of `num_blocks` would have no room for a token.
  Capacity(const ManagerOptions& options, const Lanes& lanes, std::uint64_t slab_size,
           std::uint32_t num_blocks);

  [[nodiscard]] std::uint32_t num_blocks() const noexcept { return num_blocks_; }
  [[nodiscard]] std::uint32_t slab_size() const noexcept { return slab_size_; }
  // The whole slabs, without that of the null block.
  [[nodiscard]] std::uint32_t units() const noexcept { return units_; }
  // What sequences can count on, whatever is pinned.
  [[nodiscard]] std::uint64_t usable() const noexcept { return usable_; }
  [[nodiscard]] std::uint32_t max_length() const noexcept { return max_length_; }

  // In whole slabs, since no two groups share one.
  [[nodiscard]] std::uint64_t units_for(const Demand& blocks) const noexcept;
  // The most that a sequence of `length` tokens takes while it computes `count` of them in a step.
  [[nodiscard]] std::uint64_t footprint(std::uint64_t length, std::uint64_t count) const noexcept;

  // `what` names the thing that has so many tokens.
  void check_fits(std::uint64_t tokens, const char* what) const {
    if (tokens > max_length_) [[unlikely]]
      refuse_length(tokens, what);
  }
  [[noreturn]] void refuse_length(std::uint64_t tokens, const char* what) const;

 private:
  const ManagerOptions* options_;
  const Lanes* lanes_;
  std::uint32_t num_blocks_;
  std::uint32_t slab_size_;
  std::uint32_t units_ = 0;
  std::uint64_t usable_ = 0;
  std::uint32_t max_length_ = 0;
};

}  // namespace kvcore
