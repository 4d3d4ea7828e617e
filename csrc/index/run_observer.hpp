#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "index/announcer.hpp"
#include "index/eviction_policy.hpp"
#include "index/quotas.hpp"
#include "index/run.hpp"
#include "index/run_ids.hpp"
#include "kvcore/eviction.hpp"

namespace kvcore {

// Keeps each run's Notes in step with the tree, for the policies, quotas and events that need them,
// and the journal that a Scorer reads. While none of those is on, the tree does not call it.
class RunObserver {
 public:
  RunObserver(Pool<Run>& runs, Pool<Extent>& extents, const TreeOptions& options);

  [[nodiscard]] bool is_on() const noexcept { return is_on_; }
  [[nodiscard]] Quotas& quotas() noexcept { return quotas_; }
  [[nodiscard]] Announcer& announcer() noexcept { return announcer_; }
  [[nodiscard]] const Announcer& announcer() const noexcept { return announcer_; }
  [[nodiscard]] const EvictionPolicy* policy() const noexcept { return policy_.get(); }
  // The policy, if it learns.
  [[nodiscard]] EvictionPolicy* learner() const noexcept { return learner_; }
  // As in RunInfo. It works while the observer is off, too.
  [[nodiscard]] std::uint64_t id(RunId run) const {
    return has_ids_ ? runs_[run].notes->id : asked_.id(run);
  }
  [[nodiscard]] std::size_t events() const noexcept { return journal_.size(); }
  [[nodiscard]] std::vector<RunEvent> drain() noexcept { return std::exchange(journal_, {}); }

  // A run that is about to join the tree. Nothing may throw after this.
  void add(Run& run, std::uint32_t clock);
  // `head` has a copy of the notes that `tail` had.
  void split(const Run& head, const Run& tail) noexcept;
  void lengthen(const Run& run, std::uint32_t from) noexcept;
  // `head` has taken the blocks from position `from` on from its child `tail`.
  void move_border(const Run& head, const Run& tail, std::uint32_t from) noexcept;
  void remove(const Run& run) noexcept;
  // Units enter a tier, or leave it.
  void count(const Run& run, std::uint32_t tier, std::int64_t blocks) noexcept {
    if (Tenant* tenant = run.notes->tenant) quotas_.count(*tenant, tier, blocks);
  }

  // A sequence that ends at position `end` is about to let go of the run.
  void release(const Run& run, const Usage& usage, std::uint32_t end, bool is_last) noexcept {
    run.notes->kind = static_cast<std::uint8_t>(usage.kind);
    if (learner_ != nullptr && is_last) learner_->release(run, usage, end);
  }
  void record(RunEvent::Type type, const Run& run, std::uint32_t tier) noexcept;
  // The run's blocks from `from` on are about to be evicted. If that is not all, they leave the
  // run. The journal has only the leading group's.
  void evict(const Run& run, std::uint32_t from, std::uint32_t tier,
             bool is_leading = true) noexcept;

  void check(RunId id) const;

 private:
  [[nodiscard]] Sum sum_before(const Run& run) const noexcept {
    return run.parent == kRoot ? Sum() : runs_[run.parent].notes->sum;
  }
  [[nodiscard]] Sum sum_in(const Run& run, std::uint32_t from, std::uint32_t to) const noexcept {
    return kvcore::sum_in(run, from, to, block_size_);
  }
  void write(const RunEvent& event) noexcept;

  Pool<Run>& runs_;
  std::uint32_t block_size_;
  mutable RunIds asked_{runs_, block_size_};
  Quotas quotas_;
  Announcer announcer_;
  std::unique_ptr<EvictionPolicy> policy_;
  EvictionPolicy* learner_;
  bool has_journal_;
  bool has_ids_;
  bool is_on_;
  std::vector<RunEvent> journal_;
};

}  // namespace kvcore
