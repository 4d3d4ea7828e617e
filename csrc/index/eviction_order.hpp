#pragma once

#include <cstdint>
#include <span>
#include <tuple>
#include <vector>

#include "index/eviction_queues.hpp"
#include "index/lanes.hpp"
#include "index/run.hpp"
#include "index/run_observer.hpp"

namespace kvcore {

// The extents that no table holds, in each domain of each tier. Those that are not anchored either
// count as cached.
//
// An extent waits in the queue for its priority and for the class that the policy gives it, so the
// next victim is at an end of some queue and eviction never searches the tree. One whose turn comes
// while it has descendants, or is anchored, is parked until that changes. Under LRU and one
// priority that is rare: holds end from the tail upwards, so a child comes before its parent.
class EvictionOrder {
 public:
  EvictionOrder(Pool<Extent>& extents, const Pool<Run>& runs, RunObserver& observer,
                const std::uint32_t& clock, const Lanes& lanes, const TreeOptions& options);

  [[nodiscard]] std::uint32_t cached(std::uint32_t tier) const noexcept {
    return tiers_[tier].cached;
  }
  [[nodiscard]] std::uint32_t cached(std::uint32_t tier, std::uint32_t domain) const noexcept {
    return tiers_[tier].domains[domain].cached;
  }

  // Whose turn it is in a domain, or in kAny; kNone if all are parked.
  [[nodiscard]] ExtentId next(std::uint32_t tier, std::uint32_t domain) noexcept {
    const std::span<const EvictionQueues::Queue> queues = tiers_[tier].domains[0].queues.all();
    const bool is_obvious = is_simple_ && queues.size() == 1 && level_of(queues[0].key) != kParked;
    return is_obvious ? queues[0].oldest : choose(tier, domain);
  }
  // The first that is not anchored, whatever lies below it, or kNone.
  [[nodiscard]] ExtentId last_resort(std::uint32_t tier, std::uint32_t domain) const noexcept;

  // A tier's extents other than replicas and expendable ones, about in the order of their eviction,
  // until they have `blocks` blocks.
  [[nodiscard]] std::vector<ExtentId> coldest(std::uint32_t tier, std::uint64_t blocks) const;

  void enter(ExtentId id) noexcept {
    Extent& extent = extents_[id];
    enqueue(extent, id);
    if (extent.anchors == 0) count(extent, extent.blocks.view(), true);
  }
  void leave(ExtentId id) noexcept {
    const Extent& extent = extents_[id];
    dequeue(extent, id);
    if (extent.anchors == 0) count(extent, extent.blocks.view(), false);
  }
  // As leave() and then enter().
  void renew(ExtentId id) noexcept {
    dequeue(extents_[id], id);
    enqueue(extents_[id], id);
  }
  // Right behind `older`, of which it was a part.
  void enter_after(ExtentId older, ExtentId id) noexcept;
  // It has gained or lost blocks.
  void resized(ExtentId id, Blocks blocks, bool is_gain) noexcept;
  // It becomes idle, or stops being so, and keeps its place.
  void count(const Extent& extent, Blocks blocks, bool is_idle) noexcept {
    const auto size = static_cast<std::uint32_t>(blocks.size());
    tiers_[extent.traits.tier].cached += is_idle ? size : -size;
    domain_of(extent).cached += is_idle ? size : -size;
    if (on_idle_) on_idle_(extent.traits, blocks, is_idle);
  }
  // Windows and states that no later hit is likely to need. They go first, and never to a tier.
  [[nodiscard]] bool is_expendable(const Extent& extent) const noexcept {
    const Run& run = runs_[extent.run];
    const std::uint32_t groups = run.is_unfinished ? ~0U : local_groups_;
    return ((groups & ~std::uint32_t{run.reusable}) >> extent.traits.group & 1U) != 0;
  }

  // Those that serve only the less likely of the prompts that may follow.
  [[nodiscard]] bool is_minor(const Extent& extent) const noexcept {
    const Run& run = runs_[extent.run];
    return run.is_minor && (run.reusable >> extent.traits.group & 1U) != 0;
  }

  [[nodiscard]] bool park(ExtentId id) noexcept;  // false without the memory
  void unpark(ExtentId id) noexcept;              // if it is parked
  // Its run's priority has changed since it entered.
  void refile(ExtentId id) noexcept;
  // The policy has classed its run anew. A window or a state follows, and keeps its age.
  void reclassify(ExtentId id) noexcept;
  // It goes behind those that were scored before it, and ahead of all that were not.
  void file_scored(ExtentId id) noexcept;

  void check() const;

 private:
  // A queue's key is a level, a class, and a bit each for minor extents and for those that came
  // late. Those have queues of their own so that each stays about in order of age.
  static constexpr std::uint32_t kParked = 255;  // that of replicas and expendable extents is 0
  static constexpr std::uint32_t kLate = 1;
  static constexpr std::uint32_t kMinor = 2;
  // The class of a window or a state that a running sequence has left for the next turn. A policy
  // that learns gives it another when that sequence is released, and until then it goes last.
  static constexpr std::uint32_t kUnclassed = 32767;
  static constexpr std::uint32_t kReviewsPerEntry = 4;
  static constexpr std::uint32_t kClassShift = 2;
  static constexpr std::uint32_t kLevelShift = 17;
  static constexpr std::uint32_t level_of(std::uint32_t key) noexcept { return key >> kLevelShift; }
  static constexpr std::uint32_t class_of(std::uint32_t key) noexcept {
    return (key & ((1U << kLevelShift) - 1)) >> kClassShift;
  }
  static constexpr std::uint32_t make_key(std::uint32_t level, std::uint32_t number) noexcept {
    return (level << kLevelShift) | (number << kClassShift);
  }
  static std::uint32_t tenant_key(std::uint32_t key, const Extent& extent) noexcept {
    return make_key(level_of(key), extent.traits.domain);
  }

  enum class Place : std::uint8_t { kFirst, kLast, kByAge };
  // Of an extent: the idle copy that it was written from, or one that a sequence has used since.
  enum class Above : std::uint8_t { kNothing, kSource, kUsedSince };
  // The least goes first: level, class, and how recent and how near the root it is.
  using Rank = std::tuple<std::uint32_t, std::uint32_t, std::int64_t, std::int64_t>;
  struct Domain {
    EvictionQueues queues;
    std::uint32_t cached = 0;
  };
  struct Tier {
    std::vector<Domain> domains;
    std::uint32_t cached = 0;
  };

  void enqueue(Extent& extent, ExtentId id) noexcept {
    extent.entered = clock_;
    const std::uint32_t key = key_of(extent);
    reviews_due_ += kReviewsPerEntry;
    domain_of(extent).queues.push(key, id);
    if (EvictionQueues* own = tenant_queues(extent)) own->push(tenant_key(key, extent), id);
  }
  void dequeue(const Extent& extent, ExtentId id) noexcept {
    domain_of(extent).queues.erase(id);
    if (EvictionQueues* own = tenant_queues(extent)) own->erase(id);
  }
  Domain& domain_of(const Extent& extent) noexcept {
    return tiers_[extent.traits.tier].domains[extent.traits.domain];
  }
  [[nodiscard]] std::span<const Domain> domains_in(std::uint32_t tier,
                                                   std::uint32_t domain) const noexcept {
    const std::span<const Domain> all = tiers_[tier].domains;
    return domain == kAny ? all : all.subspan(domain, 1);
  }
  [[nodiscard]] EvictionQueues* tenant_queues(const Extent& extent) const noexcept {
    Tenant* tenant = has_quotas_ ? runs_[extent.run].notes->tenant : nullptr;
    return tenant == nullptr ? nullptr : &tenant->tiers[extent.traits.tier].queues;
  }
  [[nodiscard]] bool is_spare(const Extent& extent) const noexcept {
    return extent.traits.replica || is_expendable(extent);
  }
  [[nodiscard]] std::uint32_t key_of(const Extent& extent) const noexcept {
    const Run& run = runs_[extent.run];
    return make_key(is_spare(extent) ? 0 : run.priority + 1U,
                    policy_ == nullptr ? 0 : classify(extent)) |
           (is_minor(extent) ? kMinor : 0);
  }
  [[nodiscard]] bool is_local(const Extent& extent) const noexcept {
    return (local_groups_ >> extent.traits.group & 1U) != 0;
  }
  [[nodiscard]] Above above(const Extent& extent) const noexcept;
  [[nodiscard]] std::uint32_t classify(const Extent& extent) const noexcept;
  // Its age, negated.
  [[nodiscard]] std::int64_t recency(const Extent& extent) const noexcept;
  [[nodiscard]] Rank rank(ExtentId id) const noexcept;
  [[nodiscard]] ExtentId choose(std::uint32_t tier, std::uint32_t domain) noexcept;
  [[nodiscard]] ExtentId of_greediest(std::uint32_t tier, std::uint32_t domain) const noexcept;
  bool review(ExtentId id) noexcept;
  void prefetch_reviews() const noexcept;
  void review_some() noexcept;
  void limit_protected(Domain& domain) noexcept;
  void move(ExtentId id, std::uint32_t key, Place place) noexcept;
  void put(EvictionQueues& queues, std::uint32_t key, ExtentId id, Place place) const noexcept;

  Pool<Extent>& extents_;
  const Pool<Run>& runs_;
  const std::uint32_t& clock_;
  const Quotas& quotas_;
  const EvictionPolicy* policy_;  // null for LRU
  decltype(TreeOptions::on_idle) on_idle_;
  std::uint32_t local_groups_;
  std::uint32_t protected_percent_;
  bool learns_;
  bool is_scored_;
  bool has_quotas_;
  bool is_simple_;  // LRU, with no quota and no second domain
  std::vector<Tier> tiers_;
  std::uint64_t reviews_due_ = 0;
  ExtentId reviewed_ = 0;  // the last
};

}  // namespace kvcore
