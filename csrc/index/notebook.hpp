#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "index/adaptive.hpp"
#include "index/announcer.hpp"
#include "index/lanes.hpp"
#include "index/quotas.hpp"
#include "index/run.hpp"
#include "kvcore/eviction.hpp"

namespace kvcore {

struct TreeOptions {
  std::uint32_t block_size = 16;
  std::uint32_t hash_bits = 32;
  std::vector<std::uint32_t> domains = {1};     // for each tier
  std::vector<std::uint64_t> capacities = {1};  // blocks, for each tier
  Eviction eviction = Eviction::kLru;
  bool scored = false;  // a Scorer chooses, in place of `eviction`
  double quota = 1;
  std::vector<Quota> quotas;
  std::uint64_t events = 0;  // blocks that may queue up; 0 records none
  std::vector<GroupOptions> groups = {{}};
  // If set, it is told of blocks that become idle or stop being so. It must not throw.
  std::function<void(const Traits&, Blocks, bool is_idle)> on_idle;
};

// Keeps each run's Notes in step with the tree, for the policies, quotas and events that need them,
// and the journal that a Scorer reads. While it is closed, the tree does not call it.
class Notebook {
 public:
  Notebook(Pool<Run>& runs, Pool<Extent>& extents, const TreeOptions& options);

  [[nodiscard]] bool is_open() const noexcept { return is_open_; }
  [[nodiscard]] Quotas& quotas() noexcept { return quotas_; }
  [[nodiscard]] Announcer& announcer() noexcept { return announcer_; }
  [[nodiscard]] const Announcer& announcer() const noexcept { return announcer_; }
  [[nodiscard]] Adaptive* adaptive() const noexcept { return adaptive_.get(); }
  [[nodiscard]] std::size_t events() const noexcept { return journal_.size(); }
  [[nodiscard]] std::vector<RunEvent> drain() noexcept { return std::exchange(journal_, {}); }

  // A run that is about to join the tree. Nothing may throw after this.
  void add(Run& run, std::uint32_t clock);
  // `head` has a copy of the notes that `tail` had.
  void split(const Run& head, const Run& tail) noexcept;
  void lengthen(const Run& run, std::uint32_t from) noexcept;
  void remove(const Run& run) noexcept;
  // Units enter a tier, or leave it.
  void count(const Run& run, std::uint32_t tier, std::int64_t blocks) noexcept {
    if (Tenant* tenant = run.notes->tenant) quotas_.count(*tenant, tier, blocks);
  }

  void record(RunEvent::Type type, const Run& run, std::uint32_t tier) noexcept;
  // The run's blocks from `from` on are about to be evicted. If that is not all, they leave the
  // run.
  void evict(const Run& run, std::uint32_t from, std::uint32_t tier) noexcept;

  void check(RunId id) const;

 private:
  [[nodiscard]] Sum sum_before(const Run& run) const noexcept {
    return run.parent == kRoot ? Sum() : runs_[run.parent].notes->sum;
  }
  [[nodiscard]] Sum sum_in(const Run& run, std::uint32_t from, std::uint32_t to) const noexcept;
  void write(const RunEvent& event) noexcept;

  Pool<Run>& runs_;
  std::uint32_t block_size_;
  Quotas quotas_;
  Announcer announcer_;
  std::unique_ptr<Adaptive> adaptive_;
  bool has_journal_;
  bool has_ids_;
  bool is_open_;
  std::vector<RunEvent> journal_;
};

}  // namespace kvcore
