#pragma once

#include <algorithm>
#include <cstdint>
#include <new>
#include <span>
#include <utility>
#include <vector>

#include "index/run.hpp"

namespace kvcore {

// Extents in first-in, first-out queues, one for each key that is in use, in order of key. An
// extent can be in two of these at once, through its two sets of links.
class EvictionQueues {
 public:
  struct Queue {
    std::uint32_t key = 0;
    std::uint32_t blocks = 0;
    ExtentId oldest = kNone;
    ExtentId newest = kNone;
  };

  EvictionQueues(Pool<Extent>& extents, Links Extent::* links) : extents_(&extents), links_(links) {
    queues_.reserve(4);
  }

  [[nodiscard]] std::span<const Queue> all() const noexcept { return queues_; }
  [[nodiscard]] Links& links(ExtentId id) const noexcept { return (*extents_)[id].*links_; }

  // The queue for `key`, which the caller must insert() into. Without the memory for a new one,
  // another serves.
  Queue& open(std::uint32_t key) noexcept {
    const auto at = find(key);
    if (at != queues_.end() && at->key == key) return *at;
    try {
      return *queues_.insert(at, {.key = key});
    } catch (const std::bad_alloc&) {
      return queues_.front();
    }
  }
  [[nodiscard]] Queue& queue_of(ExtentId id) noexcept { return *find(links(id).key); }

  // After `older`, or first if that is kNone.
  void insert(Queue& queue, ExtentId older, ExtentId id) noexcept {
    const ExtentId newer = std::exchange(older == kNone ? queue.oldest : links(older).newer, id);
    (newer == kNone ? queue.newest : links(newer).older) = id;
    links(id) = {.older = older, .newer = newer, .key = queue.key};
    queue.blocks += (*extents_)[id].blocks.size();
  }
  void push(std::uint32_t key, ExtentId id) noexcept {
    Queue& queue = open(key);
    insert(queue, queue.newest, id);
  }

  void erase(ExtentId id) noexcept {
    const auto [older, newer, key] = links(id);
    const auto queue = find(key);
    (older == kNone ? queue->oldest : links(older).newer) = newer;
    (newer == kNone ? queue->newest : links(newer).older) = older;
    queue->blocks -= (*extents_)[id].blocks.size();
    if (queue->oldest == kNone) queues_.erase(queue);
  }

 private:
  std::vector<Queue>::iterator find(std::uint32_t key) noexcept {
    if (!queues_.empty() && queues_.front().key == key) return queues_.begin();
    return std::ranges::lower_bound(queues_, key, {}, &Queue::key);
  }

  Pool<Extent>* extents_;
  Links Extent::* links_;
  std::vector<Queue> queues_;
};

}  // namespace kvcore
