#pragma once

#include <cstdint>
#include <vector>

#include "index/run.hpp"
#include "kvcore/events.hpp"

namespace kvcore {

// Writes the events of kvcore/events.hpp to a bounded queue. A run's notes say in which tiers it
// has been announced. Without the memory for an event, the queue overflows.
class Announcer {
 public:
  Announcer(const Pool<Run>& runs, std::uint32_t block_size, std::uint64_t capacity)
      : runs_(runs), block_size_(block_size), capacity_(capacity) {}

  [[nodiscard]] bool is_on() const noexcept { return capacity_ > 0; }
  [[nodiscard]] std::uint64_t overflows() const noexcept { return overflows_; }

  // The run is now in these tiers, a bit for each.
  void update(RunId id, std::uint64_t tiers) noexcept;
  // Its blocks from `from` on have just joined it, or are about to leave it.
  void lengthen(RunId id, std::uint32_t from) noexcept;
  void shorten(RunId id, std::uint32_t from) noexcept;
  void clear() noexcept;

  [[nodiscard]] std::vector<CacheEvent> drain();
  // Takes the place of all that is queued or lost.
  [[nodiscard]] std::vector<CacheEvent> snapshot();

 private:
  using Queue = std::vector<CacheEvent>;

  template <class Write>
  void record(Write write) noexcept;
  [[nodiscard]] CacheEvent describe(CacheEvent::Kind kind, RunId id, std::uint32_t tier,
                                    std::uint32_t from) const;
  void store(Queue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const;
  void remove(Queue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const;

  const Pool<Run>& runs_;
  std::uint32_t block_size_;
  std::uint64_t capacity_;  // blocks
  std::uint64_t size_ = 0;
  std::uint64_t overflows_ = 0;
  bool has_overflowed_ = false;
  Queue queue_;
};

}  // namespace kvcore
