// The policies that go by how often a run was hit.
#pragma once

#include <algorithm>
#include <cstdint>

#include "index/eviction_policy.hpp"

namespace kvcore {

// Least frequently used.
class Lfu final : public EvictionPolicy {
 public:
  [[nodiscard]] std::uint32_t classify(const Run& run) const noexcept override {
    return std::min(run.hits, 1023U);
  }
};

// Segmented LRU: runs that were hit are protected, until they fill four fifths of the cache.
class Slru final : public EvictionPolicy {
 public:
  [[nodiscard]] std::uint32_t classify(const Run& run) const noexcept override {
    return std::min(run.hits, 1U);
  }
  [[nodiscard]] std::uint32_t protected_percent() const noexcept override { return 80; }
};

}  // namespace kvcore
