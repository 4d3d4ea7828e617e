#include "manager/renumbering.hpp"

#include <numeric>

#include "containers/fail.hpp"

namespace kvcore {

Renumbering::NewIds Renumbering::prepare(const char* purpose) {
  const Transfers& transfers = pool_.transfers();
  bool is_busy = transfers.anchored_in(kDevice) > 0 || transfers.blocking() > 0 || !loads_.empty();
  steps_.for_each([&](const Step& step) { is_busy |= !step.rows.empty(); });
  if (is_busy) {
    fail(ErrorKind::kState, "the pool cannot ", purpose,
         " while a step is open or a transfer uses it; end those first");
  }
  sequences_.for_each([&](const Sequence& seq) {
    if (!seq.is_fixed()) return;
    fail(ErrorKind::kState, "the pool cannot ", purpose,
         " while the engine keeps the table of a sequence; release it first");
  });
  pins_.prepare_ids();
  NewIds ids(pool_.lanes().groups());
  for (std::uint32_t group = 0; std::vector<BlockId>& own : ids) {
    own.resize(pool_.arena().id_bound(group++));
    std::iota(own.begin(), own.end(), 0);
  }
  return ids;
}

void Renumbering::apply(const NewIds& ids) noexcept {
  const auto new_id = [&ids](std::uint32_t group, BlockId block) {
    return ids[group][static_cast<std::size_t>(block)];
  };
  pool_.tree().for_each_device_extent([&](ExtentId, Extent& extent) {
    for (BlockId& block : std::span(extent.blocks.data(), extent.blocks.size()))
      block = new_id(extent.traits.group, block);
  });
  pins_.renumber(new_id);
  sequences_.for_each([&](Sequence& seq) { seq.renumber(new_id); });
}

}  // namespace kvcore
