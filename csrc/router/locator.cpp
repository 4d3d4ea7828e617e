#include "router/locator.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace kvcore::router {

template <class Visit>
void Locator::each_tag(Hashes hashes, Visit visit) noexcept {
  constexpr std::size_t kAhead = 24;
  const std::size_t mask = buckets_.size() - 1;
  const auto prefetch = [&](std::size_t i) {
    if (i < hashes.size()) __builtin_prefetch(&buckets_[tag_of(hashes[i]) & mask], 1);
  };
  for (std::size_t i = 0; i < std::min(kAhead, hashes.size()); ++i) prefetch(i);
  for (std::size_t i = 0; i < hashes.size(); ++i) {
    prefetch(i + kAhead);
    visit(tag_of(hashes[i]));
  }
}

inline void Locator::put(Entry entry) noexcept {
  for (std::size_t at = entry.tag;; ++at) {
    Bucket& bucket = buckets_[at & (buckets_.size() - 1)];
    if (bucket.count < kSlots) [[likely]] {
      bucket.entries[bucket.count++] = entry;
      return;
    }
    ++bucket.passed;
  }
}

inline void Locator::take(Entry entry) noexcept {
  for (std::size_t at = entry.tag;; ++at) {
    Bucket& bucket = buckets_[at & (buckets_.size() - 1)];
    // Every slot is compared, because a branch on each would be mispredicted.
    std::uint32_t equal = 0;
    for (std::uint32_t i = 0; i < kSlots; ++i) {
      const bool same =
          std::bit_cast<std::uint64_t>(bucket.entries[i]) == std::bit_cast<std::uint64_t>(entry);
      equal |= static_cast<std::uint32_t>(same) << i;
    }
    const auto slot = static_cast<std::uint32_t>(std::countr_zero(equal));
    if (slot < bucket.count) [[likely]] {
      bucket.entries[slot] = bucket.entries[--bucket.count];
      return;
    }
    --bucket.passed;
  }
}

void Locator::rebuild(std::size_t entries) {
  Buckets old(std::bit_ceil((entries + kMeanLoad - 1) / kMeanLoad));
  std::swap(old, buckets_);
  for (const Bucket& bucket : old) {
    for (std::uint32_t i = 0; i < bucket.count; ++i) put(bucket.entries[i]);
  }
}

void Locator::reserve(std::size_t count) {
  if (size_ + count > buckets_.size() * kMeanLoad) rebuild(size_ + count);
}

void Locator::shrink() {
  if (buckets_.size() > 1 && size_ * 8 < buckets_.size() * kMeanLoad) rebuild(2 * size_);
}

void Locator::insert(Hashes hashes, HoldingId holding) noexcept {
  each_tag(hashes, [&](std::uint32_t tag) { put({.tag = tag, .holding = holding}); });
  size_ += hashes.size();
}

void Locator::erase(Hashes hashes, HoldingId holding) noexcept {
  each_tag(hashes, [&](std::uint32_t tag) { take({.tag = tag, .holding = holding}); });
  size_ -= hashes.size();
}

}  // namespace kvcore::router
