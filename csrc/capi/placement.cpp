// Copies between tiers that are planned before anybody waits for them.
#include "capi/admit_options.hpp"
#include "capi/boundary.hpp"

namespace kvcore::capi {
namespace {

std::uint64_t write_behind(BlockManager& manager, std::uint32_t source, std::uint32_t target,
                           std::uint64_t blocks) {
  const std::vector<TierStats> tiers = manager.tier_stats();
  if (source >= target || target >= tiers.size()) {
    fail(ErrorKind::kArgument, "source is tier ", source, " and target is tier ", target,
         ", but the target must lie below the source, and the last tier is ", tiers.size() - 1);
  }
  if (blocks <= tiers[source].free) return 0;
  std::vector<RunHandle> cold;
  // A reserve that the target cannot hold would push itself out, and be written for ever.
  auto room = static_cast<std::int64_t>(tiers[target].capacity / 2);
  for (const RunInfo& run : manager.runs(source, blocks - tiers[source].free)) {
    room -= run.units;
    if (room < 0) break;
    cold.push_back(run.handle);
  }
  return manager.demote(cold, target);
}

}  // namespace
}  // namespace kvcore::capi

using namespace kvcore;
using namespace kvcore::capi;

kvcore_status kvcore_prefetch(kvcore_manager* manager, const int32_t* tokens, size_t num_tokens,
                              const kvcore_admit_options* options, uint32_t tier, uint64_t* planned,
                              kvcore_error* error) {
  return guarded(error, [&] {
    std::uint64_t& out = require(planned, "planned");
    out = manager_of(manager).prefetch(read_array(tokens, num_tokens, "tokens"),
                                       read_options(options), tier);
  });
}

kvcore_status kvcore_write_behind(kvcore_manager* manager, uint32_t source, uint32_t target,
                                  uint32_t blocks, uint64_t* planned, kvcore_error* error) {
  return guarded(error, [&] {
    std::uint64_t& out = require(planned, "planned");
    out = write_behind(manager_of(manager), source, target, blocks);
  });
}
