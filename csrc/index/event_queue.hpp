#pragma once

#include <algorithm>
#include <cstddef>
#include <forward_list>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kvcore/events.hpp"

namespace kvcore {

// Events in order, with their arrays side by side in a few allocations that they all share.
class EventQueue {
 public:
  [[nodiscard]] std::span<const CacheEvent> all() const noexcept { return events_; }
  // Null if it is empty.
  [[nodiscard]] CacheEvent* last() noexcept { return events_.empty() ? nullptr : &events_.back(); }

  CacheEvent& add(CacheEvent::Kind kind, std::uint32_t tier = 0) {
    if (!chunks_) {
      events_.reserve(kFirstEvents);
      chunks_ = std::make_shared<Chunks>();
    }
    CacheEvent& event = events_.emplace_back();
    event.kind = kind;
    event.tier = tier;
    event.storage = chunks_;
    return event;
  }

  // Uninitialised, for an event that has been added.
  template <class T>
  [[nodiscard]] std::span<T> array(std::size_t size) {
    const std::size_t bytes = ((size * sizeof(T)) + kAlignment - 1) / kAlignment * kAlignment;
    if (bytes > room_.size()) {
      const std::size_t chunk =
          std::max(bytes, std::min(std::max(used_, used_before_), kMostBytes));
      // NOLINTNEXTLINE(*-avoid-c-arrays)
      chunks_->push_front(std::make_unique_for_overwrite<std::byte[]>(chunk));
      room_ = {chunks_->front().get(), chunk};
    }
    used_ += bytes;
    return {reinterpret_cast<T*>(std::exchange(room_, room_.subspan(bytes)).data()), size};
  }

  template <class T>
  [[nodiscard]] std::span<const T> copy(std::span<const T> items) {
    const std::span<T> made = array<T>(items.size());
    std::ranges::uninitialized_copy(items, made);
    return made;
  }

  std::vector<CacheEvent> take() noexcept {
    if (used_ > 0) used_before_ = std::exchange(used_, 0);
    room_ = {};
    chunks_.reset();
    return std::exchange(events_, {});
  }

 private:
  using Chunks = std::forward_list<std::unique_ptr<std::byte[]>>;  // NOLINT(*-avoid-c-arrays)

  static constexpr std::size_t kFirstEvents = 32;
  static constexpr std::size_t kAlignment = alignof(std::uint64_t);
  // Unless one array needs more. For a larger chunk, malloc may fetch new pages each time.
  static constexpr std::size_t kMostBytes = 120 << 10U;

  std::vector<CacheEvent> events_;
  std::shared_ptr<Chunks> chunks_;
  std::span<std::byte> room_;    // the rest of the newest chunk
  std::size_t used_ = 0;         // bytes
  std::size_t used_before_ = 0;  // by the events that were taken last
};

}  // namespace kvcore
