#include "index/eviction_order.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <queue>
#include <unordered_set>

#include "containers/fail.hpp"

namespace kvcore {
namespace {

constexpr std::uint32_t kMostSteps = 16;  // to find a place by age
constexpr std::uint32_t kReviewsAhead = 4;

constexpr std::int64_t kMinorAgeing = 8;                          // times as fast as other extents
constexpr std::uint32_t kMinorDiscount = 3 * kWorthsPerDoubling;  // the same, for a Worth
constexpr std::uint32_t kCopyDiscount = 3 * kWorthsPerDoubling;

// The clock wraps.
std::int32_t later_by(std::uint32_t time, std::uint32_t other) noexcept {
  return static_cast<std::int32_t>(time - other);
}

}  // namespace

EvictionOrder::EvictionOrder(Pool<Extent>& extents, const Pool<Run>& runs, RunObserver& observer,
                             const std::uint32_t& clock, const Lanes& lanes,
                             const TreeOptions& options)
    : extents_(extents),
      runs_(runs),
      clock_(clock),
      quotas_(observer.quotas()),
      policy_(observer.policy()),
      on_idle_(options.on_idle),
      local_groups_(lanes.local_groups()),
      protected_percent_(policy_ != nullptr ? policy_->protected_percent() : 100),
      learns_(observer.learner() != nullptr),
      is_scored_(options.scored),
      has_quotas_(quotas_.are_set()),
      is_simple_(policy_ == nullptr && !has_quotas_ && std::ranges::max(options.domains) == 1) {
  for (const std::uint32_t domains : options.domains) {
    Tier& tier = tiers_.emplace_back();
    while (tier.domains.size() < domains)
      tier.domains.push_back({EvictionQueues(extents, &Extent::links)});
  }
}

std::int64_t EvictionOrder::recency(const Extent& extent) const noexcept {
  return later_by(extent.entered, clock_) * ((extent.links.key & kMinor) != 0 ? kMinorAgeing : 1);
}

// What the tiers above have of its run.
EvictionOrder::Above EvictionOrder::above(const Extent& extent) const noexcept {
  const Run& run = runs_[extent.run];
  Above found = Above::kNothing;
  for (ExtentId id = run.extent; id != kNone; id = extents_[id].next) {
    const Extent& other = extents_[id];
    if (other.traits.tier >= extent.traits.tier || other.traits.group != extent.traits.group)
      continue;
    if (other.holds == 0 && later_by(extent.entered, other.entered) >= 0) return Above::kSource;
    if (other.holds == 0 || !run.notes->is_waiting) found = Above::kUsedSince;
  }
  return found;
}

std::uint32_t EvictionOrder::classify(const Extent& extent) const noexcept {
  const Run& run = runs_[extent.run];
  const std::uint32_t number = policy_->classify(run);
  if (!learns_ || (extent.traits.tier == kDevice && !is_local(extent))) return number;
  if (!policy_->is_active()) return number;
  const Above copy = above(extent);
  // Being the coldest above, it is often the coldest here too, and if it went at once it would only
  // be written again.
  if (copy == Above::kSource) return kUnclassed;
  // It brings no hit, and only saves a write. At its run's worth, the likeliest sessions would take
  // their room twice.
  if (copy == Above::kUsedSince) return number - std::min(number, kCopyDiscount);
  if (!is_local(extent)) return number;
  if (is_minor(extent)) return number - std::min(number, kMinorDiscount);
  if (run.notes->is_waiting || is_spare(extent)) return number;
  for (ExtentId id = run.extent; id != kNone; id = extents_[id].next) {
    if (extents_[id].holds > 0) return kUnclassed;
  }
  return number;
}

// Moves it to the class that a policy that learns gives it now. Returns whether that is higher.
bool EvictionOrder::review(ExtentId id) noexcept {
  const Extent& extent = extents_[id];
  const std::uint32_t key = extent.links.key;
  const std::uint32_t number = classify(extent);
  if (number == class_of(key)) return false;
  move(id, make_key(level_of(key), number) | (key & kMinor), Place::kLast);
  return extent.links.key > key;
}

// A review reads an extent, its run, that one's notes and the policy's record, each of which is
// cold and leads to the next. So each is fetched a few reviews before the next.
void EvictionOrder::prefetch_reviews() const noexcept {
  if (reviewed_ + (4 * kReviewsAhead) >= extents_.slots()) return;
  const auto ahead = [this](std::uint32_t steps) -> const Extent& {
    return extents_[reviewed_ + (steps * kReviewsAhead)];
  };
  __builtin_prefetch(&ahead(4).run);
  if (const RunId run = ahead(3).run; run != kNone) {
    __builtin_prefetch(&runs_[run].notes);
    __builtin_prefetch(&runs_[run].used);
  }
  if (const RunId run = ahead(2).run; run != kNone) __builtin_prefetch(&runs_[run].notes->wait);
  if (const RunId run = ahead(1).run; run != kNone) policy_->prefetch(*runs_[run].notes);
}

// It goes round all the extents, at a pace that keeps the cost in proportion to that of releases.
void EvictionOrder::review_some() noexcept {
  const std::uint64_t due = std::exchange(reviews_due_, 0);
  for (auto left = std::min<std::uint64_t>(due, extents_.slots()); left > 0; --left) {
    if (++reviewed_ >= extents_.slots()) reviewed_ = 0;
    prefetch_reviews();
    const Extent& extent = extents_[reviewed_];
    if (extent.run != kNone && extent.holds == 0 && level_of(extent.links.key) != kParked)
      review(reviewed_);
  }
}

EvictionOrder::Rank EvictionOrder::rank(ExtentId id) const noexcept {
  const Extent& extent = extents_[id];
  const Run& run = runs_[extent.run];
  return {level_of(extent.links.key), class_of(extent.links.key), recency(extent),
          -std::int64_t{run.begin}};
}

// The oldest of the lowest priority, of the tenant that is furthest over its quota.
ExtentId EvictionOrder::of_greediest(std::uint32_t tier, std::uint32_t domain) const noexcept {
  const auto first_of = [&](const Tenant& tenant) {
    for (const EvictionQueues::Queue& queue : tenant.tiers[tier].queues.all()) {
      if (level_of(queue.key) != kParked && (domain == kAny || class_of(queue.key) == domain)) {
        return queue.oldest;
      }
    }
    return kNone;
  };
  const Tenant* tenant =
      quotas_.greediest(tier, [&](const Tenant& each) { return first_of(each) != kNone; });
  return tenant == nullptr ? kNone : first_of(*tenant);
}

// The oldest extents of the classes above 0 fall to class 0, until those are within their share.
void EvictionOrder::limit_protected(Domain& domain) noexcept {
  for (;;) {
    std::uint64_t blocks = 0;
    const EvictionQueues::Queue* lowest = nullptr;
    for (const EvictionQueues::Queue& queue : domain.queues.all()) {
      if (class_of(queue.key) == 0 || level_of(queue.key) == kParked) continue;
      blocks += queue.blocks;
      if (lowest == nullptr) lowest = &queue;
    }
    if (lowest == nullptr || blocks * 100 <= std::uint64_t{domain.cached} * protected_percent_)
      return;
    const ExtentId id = lowest->oldest;
    const std::uint32_t key = make_key(level_of(lowest->key), 0);
    domain.queues.erase(id);
    domain.queues.push(key, id);
    if (extents_[id].links.key != key) return;
  }
}

ExtentId EvictionOrder::choose(std::uint32_t tier, std::uint32_t domain) noexcept {
  if (protected_percent_ < 100) {
    for (Domain& each : tiers_[tier].domains) limit_protected(each);
  }
  const bool reviews = learns_ && policy_->is_active();
  if (reviews) review_some();
  ExtentId best = kNone;
  Rank best_rank;
  const auto consider = [&](ExtentId id) {
    const Extent& extent = extents_[id];
    const Rank own{level_of(extent.links.key), class_of(extent.links.key), recency(extent), 0};
    // Only a tie needs a look at the runs.
    if (best == kNone || own < best_rank || (own == best_rank && rank(id) < rank(best))) {
      std::tie(best, best_rank) = std::tie(id, own);
    }
  };
  for (const Domain& each : domains_in(tier, domain)) {
    const std::span<const EvictionQueues::Queue> queues = each.queues.all();
    for (const EvictionQueues::Queue& queue : queues) {
      if (level_of(queue.key) == kParked) break;
      if (queue.key >> kClassShift != queues[0].key >> kClassShift) break;
      consider(queue.oldest);
    }
  }
  if (reviews && best != kNone && review(best)) return choose(tier, domain);
  if (!has_quotas_ || best == kNone || std::get<0>(best_rank) == 0) return best;
  const ExtentId greedy = of_greediest(tier, domain);
  return greedy != kNone ? greedy : best;
}

ExtentId EvictionOrder::last_resort(std::uint32_t tier, std::uint32_t domain) const noexcept {
  for (const Domain& each : domains_in(tier, domain)) {
    if (each.cached == 0) continue;
    for (const EvictionQueues::Queue& queue : each.queues.all()) {
      for (ExtentId id = queue.oldest; id != kNone; id = extents_[id].links.newer) {
        if (extents_[id].anchors == 0) return id;
      }
    }
  }
  return kNone;
}

std::vector<ExtentId> EvictionOrder::coldest(std::uint32_t tier, std::uint64_t blocks) const {
  using Head = std::pair<Rank, ExtentId>;
  std::priority_queue<Head, std::vector<Head>, std::greater<>> heads;
  const auto offer = [&](ExtentId id) {
    if (id == kNone) return;
    const Run& run = runs_[extents_[id].run];
    Rank own = rank(id);
    std::get<0>(own) = run.priority;  // a parked one's turn has come
    heads.emplace(own, id);
  };
  for (const Domain& domain : tiers_[tier].domains) {
    for (const EvictionQueues::Queue& queue : domain.queues.all()) {
      if (level_of(queue.key) != 0) offer(queue.oldest);
    }
  }
  std::vector<ExtentId> found;
  for (std::uint64_t total = 0; total < blocks && !heads.empty();) {
    const Extent& extent = extents_[heads.top().second];
    if (!is_spare(extent)) {
      found.push_back(heads.top().second);
      total += extent.blocks.size();
    }
    heads.pop();
    offer(extent.links.newer);
  }
  return found;
}

void EvictionOrder::enter_after(ExtentId older, ExtentId id) noexcept {
  const Extent& extent = extents_[id];
  for (EvictionQueues* queues : {&domain_of(extent).queues, tenant_queues(extent)}) {
    if (queues != nullptr) queues->insert(queues->queue_of(older), older, id);
  }
  if (extent.anchors == 0) count(extent, extent.blocks.view(), true);
}

void EvictionOrder::resized(ExtentId id, Blocks blocks, bool is_gain) noexcept {
  const Extent& extent = extents_[id];
  const auto size = static_cast<std::uint32_t>(blocks.size());
  for (EvictionQueues* queues : {&domain_of(extent).queues, tenant_queues(extent)}) {
    if (queues != nullptr) queues->queue_of(id).blocks += is_gain ? size : -size;
  }
  if (extent.anchors == 0) count(extent, blocks, is_gain);
}

// By age, it looks only a few places in from each end, and otherwise takes the nearer one.
void EvictionOrder::put(EvictionQueues& queues, std::uint32_t key, ExtentId id,
                        Place place) const noexcept {
  EvictionQueues::Queue& queue = queues.open(key);
  if (place != Place::kByAge || queue.oldest == kNone) {
    return queues.insert(queue, place == Place::kFirst ? kNone : queue.newest, id);
  }
  const auto lead = [&](ExtentId other) {
    return later_by(extents_[id].entered, extents_[other].entered);
  };
  ExtentId front = queue.oldest;
  ExtentId back = queue.newest;
  for (std::uint32_t step = 0; step < kMostSteps; ++step) {
    if (lead(back) >= 0) return queues.insert(queue, back, id);
    if (lead(front) <= 0) return queues.insert(queue, queues.links(front).older, id);
    front = queues.links(front).newer;
    back = queues.links(back).older;
  }
  queues.insert(queue, queues.links(lead(front) < -lead(back) ? front : back).older, id);
}

void EvictionOrder::move(ExtentId id, std::uint32_t key, Place place) noexcept {
  const Extent& extent = extents_[id];
  EvictionQueues& queues = domain_of(extent).queues;
  queues.erase(id);
  put(queues, key, id, place);
  if (EvictionQueues* own = tenant_queues(extent)) {
    if (extent.of_tenant.key == tenant_key(key, extent)) return;
    own->erase(id);
    put(*own, tenant_key(key, extent), id, level_of(key) == kParked ? Place::kLast : Place::kByAge);
  }
}

bool EvictionOrder::park(ExtentId id) noexcept {
  const Extent& extent = extents_[id];
  move(id, make_key(kParked, class_of(extent.links.key)), Place::kLast);
  return level_of(extent.links.key) == kParked &&
         (tenant_queues(extent) == nullptr || level_of(extent.of_tenant.key) == kParked);
}

void EvictionOrder::unpark(ExtentId id) noexcept {
  const Extent& extent = extents_[id];
  if (extent.holds > 0 || level_of(extent.links.key) != kParked) return;
  // Only these can have been taken from anywhere but the front.
  const bool by_age = has_quotas_ && !is_scored_;
  const bool reviews = learns_ && policy_->is_active();
  move(id,
       make_key(level_of(key_of(extent)), reviews ? classify(extent) : class_of(extent.links.key)),
       by_age ? Place::kByAge : Place::kFirst);
}

void EvictionOrder::refile(ExtentId id) noexcept {
  if (extents_[id].holds == 0) move(id, key_of(extents_[id]) | kLate, Place::kByAge);
}

void EvictionOrder::reclassify(ExtentId id) noexcept {
  const Extent& extent = extents_[id];
  const bool is_kept = is_local(extent) && !is_spare(extent) && extent.holds == 0;
  if (is_kept && (policy_->is_active() || class_of(extent.links.key) == kUnclassed)) review(id);
}

void EvictionOrder::file_scored(ExtentId id) noexcept {
  move(id, make_key(level_of(key_of(extents_[id])), 0), Place::kLast);
}

void EvictionOrder::check() const {
  std::unordered_set<ExtentId> listed;
  for (std::uint32_t number = 0; const Tier& tier : tiers_) {
    std::uint64_t total = 0;
    for (const Domain& domain : tier.domains) {
      std::uint64_t cached = 0;
      for (const EvictionQueues::Queue& queue : domain.queues.all()) {
        std::uint64_t blocks = 0;
        ExtentId previous = kNone;
        for (ExtentId id = queue.oldest; id != kNone; id = extents_[previous = id].links.newer) {
          const Extent& extent = extents_[id];
          audit(extent.links.older == previous && extent.links.key == queue.key &&
                    listed.insert(id).second,
                "the eviction order is tangled at extent ", id);
          audit(extent.holds == 0, "extent ", id, " is held but could be evicted");
          audit(extent.traits.tier == number && &tier.domains[extent.traits.domain] == &domain,
                "extent ", id, " is in another pool's eviction order");
          blocks += extent.blocks.size();
          cached += extent.anchors == 0 ? extent.blocks.size() : 0;
        }
        audit(previous == queue.newest && previous != kNone && blocks == queue.blocks,
              "a queue of the eviction order miscounts its extents");
      }
      audit(cached == domain.cached, cached, " blocks can be evicted but ", domain.cached,
            " count as cached");
      total += cached;
    }
    audit(total == tier.cached, "a tier miscounts its cached blocks");
    ++number;
  }
  extents_.for_each([&](ExtentId id, const Extent& extent) {
    audit(extent.holds > 0 || listed.contains(id), "extent ", id, " could never be evicted");
  });
}

}  // namespace kvcore
