// From one worker's block hashes to the holdings that may have them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "router/huge_pages.hpp"

namespace kvcore::router {

using HoldingId = std::uint32_t;

// A multiset of (32 bits of the hash, holding), in buckets of one cache line. It is the only place
// where an event costs something for each block, so it takes whole runs and prefetches.
class Locator {
 public:
  using Hashes = std::span<const std::uint64_t>;

  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  // After this, inserting `count` hashes does not throw.
  void reserve(std::size_t count);
  void insert(Hashes hashes, HoldingId holding) noexcept;
  // They must be there.
  void erase(Hashes hashes, HoldingId holding) noexcept;
  // Gives memory back if it is mostly empty.
  void shrink();

  // Offers the candidates to `accept` until it returns true.
  template <class Accept>
  bool find(std::uint64_t hash, Accept accept) const {
    const std::uint32_t tag = tag_of(hash);
    for (std::size_t step = 0; step < buckets_.size(); ++step) {
      const Bucket& bucket = buckets_[(tag + step) & (buckets_.size() - 1)];
      for (std::uint32_t i = 0; i < bucket.count; ++i) {
        if (bucket.entries[i].tag == tag && accept(bucket.entries[i].holding)) return true;
      }
      if (bucket.passed == 0) break;
    }
    return false;
  }

 private:
  static constexpr std::uint32_t kSlots = 7;
  static constexpr std::size_t kMeanLoad = 5;  // the most

  struct Entry {
    std::uint32_t tag;
    HoldingId holding;
  };
  struct alignas(64) Bucket {
    std::array<Entry, kSlots> entries;
    std::uint32_t count;
    std::uint32_t passed;  // entries that found it full and lie in a later bucket
  };

  using Buckets = std::vector<Bucket, HugePages<Bucket>>;

  // Hashes are opaque, and may be no more than a counter.
  static std::uint32_t tag_of(std::uint64_t hash) noexcept {
    return static_cast<std::uint32_t>(((hash ^ (hash >> 32U)) * 0x9E3779B97F4A7C15U) >> 32U);
  }

  template <class Visit>
  void each_tag(Hashes hashes, Visit visit) noexcept;
  void put(Entry entry) noexcept;
  void take(Entry entry) noexcept;
  void rebuild(std::size_t entries);

  Buckets buckets_;  // none, or a power of two
  std::size_t size_ = 0;
};

}  // namespace kvcore::router
