#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <vector>

#include "index/run.hpp"

namespace kvcore {

// Every run but the root, by its hash. The table grows by one bucket at a time (linear hashing), so
// no call waits for a rehash. A hash only finds candidates; the tree compares their keys in full.
class Children {
 public:
  explicit Children(Pool<Run>& runs) : runs_(runs) { grow(); }

  // The chain, linked by next_in_bucket, that has every run with this hash.
  [[nodiscard]] RunId chain(std::uint32_t hash) const noexcept { return bucket(hash); }

  // Keeps the chains short for `runs` runs. It is the only call that can throw.
  void reserve(std::uint32_t runs) {
    while (size_ < runs) {
      const std::size_t parted = size_ - std::bit_floor(size_);
      grow();
      for (RunId id = std::exchange(at(parted), kNone); id != kNone;) {
        insert(std::exchange(id, runs_[id].next_in_bucket));
      }
    }
  }

  void insert(RunId id) noexcept {
    runs_[id].next_in_bucket = std::exchange(bucket(runs_[id].hash), id);
  }

  void erase(RunId id) noexcept {
    RunId* link = &bucket(runs_[id].hash);
    while (*link != id) link = &runs_[*link].next_in_bucket;
    *link = runs_[id].next_in_bucket;
  }

 private:
  static constexpr std::size_t kPage = 1024;  // buckets never move, so growing copies none

  void grow() {
    if (size_ % kPage == 0) pages_.push_back(std::make_unique<std::array<RunId, kPage>>());
    at(size_++) = kNone;
  }
  [[nodiscard]] RunId& at(std::size_t index) const noexcept {
    return (*pages_[index / kPage])[index % kPage];
  }
  [[nodiscard]] RunId& bucket(std::uint32_t hash) const noexcept {
    const std::size_t half = std::bit_floor(size_);
    const std::size_t index = hash & ((2 * half) - 1);
    return at(index < size_ ? index : index - half);
  }

  Pool<Run>& runs_;
  std::vector<std::unique_ptr<std::array<RunId, kPage>>> pages_;
  std::size_t size_ = 0;
};

}  // namespace kvcore
