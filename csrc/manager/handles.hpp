#pragma once

#include <atomic>
#include <cstddef>
#include <exception>
#include <mutex>
#include <variant>
#include <vector>

#include "kvcore/manager.hpp"

namespace kvcore {

// Counts the sequences, steps and transfers that callers have, and queues those that they discard.
// Destructors run when memory has run out, so the room for a handle is set aside before it exists.
// Only discard() may be called without the manager's lock.
class Handles {
 public:
  using Any = std::variant<SequenceId, StepId, TransferId>;

  void prepare(std::size_t more) {
    if (live_ + more <= room_) [[likely]]
      return;
    const std::scoped_lock lock(mutex_);
    discarded_.reserve(2 * (live_ + more));
    room_ = 2 * (live_ + more);
  }
  void add(std::size_t count) noexcept { live_ += count; }
  void remove() noexcept { --live_; }
  // Returns the handle that `make` returns.
  template <class Make>
  auto issue(Make make) {
    prepare(1);
    const auto id = make();
    add(1);
    return id;
  }

  void discard(Any id) noexcept {
    try {
      const std::scoped_lock lock(mutex_);
      discarded_.push_back(id);
      has_discarded_.store(true, std::memory_order_release);
    } catch (const std::exception&) {
      return;  // there is room for every live handle, so only stale ones can bring this about
    }
  }
  [[nodiscard]] bool has_discarded() const noexcept {
    return has_discarded_.load(std::memory_order_acquire);
  }
  // Calls `release` with each in order. If that throws, those before are stale by the next try.
  template <class Release>
  [[gnu::noinline]] void release_discarded(Release release) {
    const std::scoped_lock lock(mutex_);
    for (const Any& entry : discarded_) std::visit(release, entry);
    discarded_.clear();
    has_discarded_.store(false, std::memory_order_relaxed);
  }

 private:
  std::size_t live_ = 0;
  std::size_t room_ = 0;
  std::atomic<bool> has_discarded_ = false;
  std::mutex mutex_;
  std::vector<Any> discarded_;
};

}  // namespace kvcore
