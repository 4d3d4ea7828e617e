#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "index/eviction_queues.hpp"
#include "kvcore/eviction.hpp"

namespace kvcore {

struct Tenant;
// The tenants that are over their share of a tier: by how much, greatest first, and then by salt.
using Overdrawn = std::map<std::pair<double, std::string_view>, Tenant*, std::greater<>>;

// One salt's use of the device, against its quota.
struct Tenant {
  struct InTier {
    EvictionQueues queues;     // its unheld extents
    std::uint64_t blocks = 0;  // of all its extents
    // Its entry is in one place or the other, so that moving it needs no memory.
    Overdrawn::node_type spare;
    Overdrawn::iterator listed;
  };
  std::string_view salt;
  double share = 1;
  std::uint32_t runs = 0;
  std::vector<InTier> tiers;
};

// How much of each tier each tenant has. A tenant is known only while it has a run.
class Quotas {
 public:
  Quotas(Pool<Extent>& extents, std::vector<std::uint64_t> capacities, double share,
         std::span<const Quota> quotas);

  [[nodiscard]] bool are_set() const noexcept { return share_ < 1 || !shares_.empty(); }
  // The tenant that is furthest over its share of the tier, or null; `usable` may rule some out.
  template <class Usable>
  [[nodiscard]] Tenant* greediest(std::uint32_t tier, Usable usable) const noexcept {
    for (const auto& [excess, tenant] : over_[tier]) {
      if (usable(*tenant)) return tenant;
    }
    return nullptr;
  }

  // For a new run under the root with this mark, and for the end of any run. Null if it has no
  // limit.
  Tenant* join(std::string_view mark);
  void leave(Tenant& tenant) noexcept;

  void count(Tenant& tenant, std::uint32_t tier, std::int64_t blocks) noexcept;
  void resize(std::uint64_t device_blocks) noexcept;

 private:
  Pool<Extent>& extents_;
  std::vector<std::uint64_t> capacities_;
  double share_;
  std::map<std::string, double, std::less<>> shares_;  // by encoded salt
  std::map<std::string, Tenant, std::less<>> tenants_;
  std::vector<Overdrawn> over_;  // for each tier
};

}  // namespace kvcore
