#pragma once

#include <cstdint>
#include <vector>

#include "index/event_queue.hpp"
#include "index/run.hpp"
#include "index/tree_options.hpp"
#include "kvcore/events.hpp"

namespace kvcore {

// Writes the events of kvcore/events.hpp to a bounded queue. A run's notes say in which tiers it
// has been announced. Without the memory for an event, the queue overflows.
//
// A change in another group than the first full one joins the last event if it can. So a block
// that all groups publish together makes one event, as it does without groups.
class Announcer {
 public:
  Announcer(const Pool<Run>& runs, const TreeOptions& options);

  [[nodiscard]] bool is_on() const noexcept { return capacity_ > 0; }
  [[nodiscard]] std::uint64_t overflows() const noexcept { return overflows_; }

  // For a run that is about to join the tree.
  void prepare(Notes& notes) const { notes.announced_in.resize(layout_.size()); }
  // The tiers, a bit for each, in which a group's blocks of the run have been announced.
  [[nodiscard]] std::uint64_t announced(RunId id, std::uint32_t group) const noexcept {
    const Notes& notes = *runs_[id].notes;
    return group == lead_ ? notes.announced : notes.announced_in[group];
  }
  // They are now in these.
  void update(RunId id, std::uint32_t group, std::uint64_t tiers) noexcept;
  // Its blocks from `from` on have just joined it, or are about to leave it.
  void lengthen(RunId id, std::uint32_t from) noexcept;
  void shorten(RunId id, std::uint32_t from) noexcept;
  void clear() noexcept;

  [[nodiscard]] std::vector<CacheEvent> drain();
  // Takes the place of all that is queued or lost.
  [[nodiscard]] std::vector<CacheEvent> snapshot();

 private:
  using Hashes = std::span<const std::uint64_t>;

  template <class Write>
  void record(Write write) noexcept;
  // Lists the hashes of a run's blocks from `from` on. Returns the sum before them.
  Sum list(const Run& run, std::uint32_t from, std::span<std::uint64_t> hashes,
           Token* tokens) const noexcept;
  [[nodiscard]] Hashes hashes_of(EventQueue& queue, const Run& run, std::uint32_t from,
                                 Hashes recent) const;
  void add_stored(EventQueue& queue, RunId id, std::uint32_t tier, std::uint32_t from) const;
  void unshift(std::span<Token> keys, RunId id, std::size_t start) const;
  void store(EventQueue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const;
  void remove(EventQueue& queue, RunId id, std::uint64_t tiers, std::uint32_t from) const;
  // These two are for the other groups, and return how many blocks they have listed.
  std::size_t tell(EventQueue& queue, CacheEvent::Kind kind, RunId id, std::uint32_t group,
                   std::uint64_t tiers, std::uint32_t from) const;
  std::size_t tell_all(EventQueue& queue, CacheEvent::Kind kind, RunId id,
                       std::uint32_t from) const;
  void empty_queue() noexcept;

  const Pool<Run>& runs_;
  std::uint32_t block_size_;
  std::uint32_t ahead_;               // tokens that keys look ahead
  std::uint64_t capacity_;            // blocks
  std::vector<GroupOptions> layout_;  // empty if there is one group
  std::uint32_t lead_;                // the first full group
  std::uint64_t size_ = 0;
  std::uint64_t group_size_ = 0;  // of the other groups, which have as much room for each group
  std::uint64_t overflows_ = 0;
  bool has_overflowed_ = false;
  EventQueue queue_;
};

}  // namespace kvcore
