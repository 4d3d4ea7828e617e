#include "index/quotas.hpp"

#include <utility>

#include "containers/fail.hpp"
#include "index/key.hpp"

namespace kvcore {
namespace {

double checked(double share) {
  if (!(share >= 0 && share <= 1)) {
    fail(ErrorKind::kArgument, "a quota is ", share, " but must be a share of the cache, 0 to 1");
  }
  return share;
}

}  // namespace

Quotas::Quotas(Pool<Extent>& extents, std::vector<std::uint64_t> capacities, double share,
               std::span<const Quota> quotas)
    : extents_(extents),
      capacities_(std::move(capacities)),
      share_(checked(share)),
      over_(capacities_.size()) {
  for (const Quota& quota : quotas) {
    shares_[std::string(Marks({.salt = quota.salt}, 0, 1).at(0))] = checked(quota.share);
  }
}

Tenant* Quotas::join(std::string_view mark) {
  const std::string_view salt = owner_of(mark).salt;
  auto found = tenants_.find(salt);
  if (found == tenants_.end()) {
    const auto own = shares_.find(salt);
    Tenant tenant{.share = own == shares_.end() ? share_ : own->second};
    if (tenant.share == 1) return nullptr;
    while (tenant.tiers.size() < over_.size()) {
      Overdrawn one{{{}, nullptr}};
      tenant.tiers.push_back({.queues = EvictionQueues(extents_, &Extent::of_tenant),
                              .spare = one.extract(one.begin())});
    }
    found = tenants_.emplace(salt, std::move(tenant)).first;
    found->second.salt = found->first;
  }
  ++found->second.runs;
  return &found->second;
}

void Quotas::leave(Tenant& tenant) noexcept {
  if (--tenant.runs == 0) tenants_.erase(tenants_.find(tenant.salt));
}

void Quotas::count(Tenant& tenant, std::uint32_t tier, std::int64_t blocks) noexcept {
  Tenant::InTier& holding = tenant.tiers[tier];
  holding.blocks += static_cast<std::uint64_t>(blocks);
  if (holding.spare.empty()) holding.spare = over_[tier].extract(holding.listed);
  const double excess =
      static_cast<double>(holding.blocks) - (tenant.share * static_cast<double>(capacities_[tier]));
  if (excess <= 0) return;
  holding.spare.key() = {excess, tenant.salt};
  holding.spare.mapped() = &tenant;
  holding.listed = over_[tier].insert(std::exchange(holding.spare, {})).position;
}

void Quotas::resize(std::uint64_t device_blocks) noexcept {
  capacities_[kDevice] = device_blocks;
  for (auto& [salt, tenant] : tenants_) count(tenant, kDevice, 0);
}

}  // namespace kvcore
