#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "index/history.hpp"
#include "index/key.hpp"
#include "index/run.hpp"
#include "index/tree_options.hpp"

namespace kvcore {

// What a request's admission showed, to class its runs by when it is released.
struct Usage {
  std::uint32_t kind = 0;
  History history;
  std::uint32_t cached = 0;  // blocks that some tier had
  std::uint32_t known = 0;   // those, and the ones that had been evicted
  // Of its release, in units: the windows and states that it leaves, for each block of the path
  // that is its conversation's own.
  float overhead = 0;
  // Of its release too: the tokens after its prompt, and its hints.
  std::uint32_t answer = 0;
  std::uint32_t stop = 0;     // below kMaxStops; 0 for none
  std::uint64_t session = 0;  // a hash of the salt and the tag; 0 for none
  double returns_in = std::numeric_limits<double>::quiet_NaN();  // seconds; infinite if it is over
};

[[nodiscard]] inline std::uint32_t uses_of(const Run& run) noexcept {
  return run.notes->turn + run.hits;
}
// A run that has had clearly more uses than a request has earlier turns serves other sessions too,
// unless the sessions' tags show otherwise.
[[nodiscard]] inline bool serves_others(const Run& run, const Usage& usage) noexcept {
  return (usage.session == 0 || run.is_common) &&
         uses_of(run) > usage.history.turn + (usage.history.turn / 8);
}

// A built-in eviction policy. It gives a run a class when the run's last holder lets go, and says
// what each class is worth. EvictionOrder keeps a queue for each class, and evicts the oldest
// extent of the class that is worth least. LRU is the absence of a policy: all runs are in class 0.
//
// Only classify() is required, and no method may throw. docs/architecture.md lists the steps to add
// a policy.
class EvictionPolicy {
 public:
  virtual ~EvictionPolicy() = default;

  // Below 32,767.
  [[nodiscard]] virtual std::uint32_t classify(const Run& run) const noexcept = 0;
  // The most that the classes above 0 may have of the cache. Their oldest extents fall to class 0.
  [[nodiscard]] virtual std::uint32_t protected_percent() const noexcept { return 100; }

  // --- For a policy that learns ---

  // If true, every run has Notes, and the methods below are called. Its classes are Worths, which
  // change as a run ages, so EvictionOrder keeps asking for them.
  [[nodiscard]] virtual bool learns() const noexcept { return false; }
  // Does it act on what it has learned? If not, all runs are in one class, as under LRU.
  [[nodiscard]] virtual bool is_active() const noexcept { return false; }
  // classify() will soon be asked about a run with these notes.
  virtual void prefetch(const Notes& /*notes*/) const noexcept {}
  // A prompt of `blocks` blocks was found as far as the end of the run `last`. With layer groups
  // fewer may `hit`.
  virtual Usage admit(RunId /*last*/, std::uint32_t /*hit*/, Key /*key*/, std::uint32_t /*blocks*/,
                      std::uint32_t kind) noexcept {
    return {.kind = kind};
  }
  // A run of a sequence that ends at position `end` loses its last holder.
  virtual void release(const Run& /*run*/, const Usage& /*usage*/, std::uint32_t /*end*/) noexcept {
  }
  // A run's blocks from position `from` on leave the last tier that had them.
  virtual void evict(const Run& /*run*/, std::uint32_t /*from*/, Sum /*sum_before*/,
                     std::uint64_t /*id*/) noexcept {}
  // While it does, the runs of a session that says it is over fall to the lowest priority.
  [[nodiscard]] virtual bool believes_over() const noexcept { return true; }
  virtual void resize(std::uint64_t /*device_blocks*/) noexcept {}
};

// Null for LRU.
std::unique_ptr<EvictionPolicy> make_policy(const Pool<Run>& runs, const TreeOptions& options);

}  // namespace kvcore
