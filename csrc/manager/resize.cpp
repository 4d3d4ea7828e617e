// Changing the size of a live pool.
#include <algorithm>

#include "containers/fail.hpp"
#include "manager/renumbering.hpp"

namespace kvcore {
namespace {

// Gives the blocks from `bound` on free ids below it.
void move_down(const Arena& arena, std::uint32_t bound, std::span<BlockId> ids) noexcept {
  BlockId target = 0;
  for (BlockId& id : ids.subspan(bound)) {
    if (!arena.is_allocated(id)) continue;
    while (arena.is_allocated(target)) ++target;
    id = target++;
  }
}

}  // namespace

std::vector<BlockCopy> Renumbering::resize(std::uint32_t num_blocks, SequenceIds victims) {
  pool_.check_plain("resize");
  const Lanes& lanes = pool_.lanes();
  const Tier& device = pool_.tiers()[kDevice];
  const Arena& old = device.arena;
  const Capacity capacity(pool_.options(), lanes, device.slab_size, num_blocks);
  AllocationPlan plan(pool_, sequences_, victims);
  if (pool_.options().domains > 1) {
    fail(ErrorKind::kState, "a pool with domains cannot be resized: they are ranges of its ids");
  }
  const std::uint32_t slabs = num_blocks / capacity.slab_size();
  const std::uint32_t lost = old.slabs() - std::min(old.slabs(), slabs);
  NewIds ids = lost > 0 ? prepare("shrink") : NewIds();
  sequences_.for_each([&](const Sequence& seq) {
    if (lost == 0 || seq.tokens().size() <= capacity.max_length()) return;
    fail(ErrorKind::kCapacity, "a live sequence has ", seq.tokens().size(),
         " tokens but a pool of ", num_blocks, " blocks takes ", capacity.max_length(),
         "; release it or keep more blocks");
  });
  plan.need(0, std::uint64_t{lost} * old.per_slab(0));
  if (const std::uint64_t missing = plan.prepare()) {
    fail(ErrorKind::kCapacity, "sequences and pins hold ", missing, " blocks more than a pool of ",
         num_blocks, " has; name more victims or keep more blocks");
  }
  Arena arena(slabs, device.per_slab, 1);
  std::vector<BlockCopy> copies;
  copies.reserve(std::min(lost, num_blocks));

  // As many blocks are freed as the pool loses, so there is a lower id for each that is in use.
  plan.apply();
  plan.free_rest();
  if (lost > 0) move_down(old, slabs, ids[0]);
  for (std::uint32_t group = 0; group < lanes.groups(); ++group) {
    for (BlockId block = 0; std::cmp_less(block, old.id_bound(group)); ++block) {
      if (!old.is_allocated(block, group)) continue;
      const BlockId target = lost > 0 ? ids[group][static_cast<std::size_t>(block)] : block;
      arena.place(target, old.references(block, group), group);
      if (target != block) copies.push_back({block, target});
    }
  }
  if (lost > 0) apply(ids);
  pool_.replace_arena(std::move(arena), capacity);
  return copies;
}

}  // namespace kvcore
