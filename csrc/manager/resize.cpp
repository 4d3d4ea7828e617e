// Changing the size of a live pool.
#include <algorithm>

#include "containers/fail.hpp"
#include "manager/renumbering.hpp"

namespace kvcore {
namespace {

// Gives new ids to the blocks of the slabs that go, which are those beyond `keepers`. Each group is
// also packed into as few slabs as it needs, so that another can move into a slab that it has left.
void move_down(const Arena& arena, std::span<std::uint32_t> keepers,
               std::span<std::vector<BlockId>> ids) noexcept {
  for (std::uint32_t group = 0; group < ids.size(); ++group) {
    std::uint32_t needed = arena.packed_slabs(group);
    for (std::uint32_t id = 0; needed > 0 && id < keepers.size() * arena.per_slab(group); ++id) {
      std::uint32_t& keeper = keepers[id / arena.per_slab(group)];
      if (keeper != kNone || !arena.is_allocated(static_cast<BlockId>(id), group)) continue;
      keeper = group;
      --needed;
    }
  }
  for (std::uint32_t group = 0; group < ids.size(); ++group) {
    const std::uint32_t per_slab = arena.per_slab(group);
    const std::size_t bound = keepers.size() * per_slab;
    std::size_t place = 0;  // it goes through the group's own slabs, and then through the others
    for (std::uint32_t id = 0; BlockId& block : ids[group]) {
      const bool stays = id < bound && keepers[id / per_slab] == group;
      ++id;
      if (stays || !arena.is_allocated(block, group)) continue;
      for (;; ++place) {
        // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): Capacity refuses a pool with no slab
        block = static_cast<BlockId>(place % bound);
        std::uint32_t& keeper = keepers[static_cast<std::size_t>(block) / per_slab];
        if (place >= bound && keeper == kNone) keeper = kMaxGroups + group;
        if (place < bound ? keeper == group && !arena.is_allocated(block, group)
                          : keeper == kMaxGroups + group)
          break;
      }
      ++place;
    }
  }
}

}  // namespace

std::vector<BlockCopy> Renumbering::resize(std::uint32_t num_blocks, SequenceIds victims) {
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
  if (const std::uint64_t missing = lost > 0 ? plan.prepare_to_fit(slabs) : 0) {
    fail(ErrorKind::kCapacity, "sequences and pins hold ", missing, " blocks more than a pool of ",
         num_blocks, " has; name more victims or keep more blocks");
  }
  Arena arena(slabs, device.per_slab, 1);
  std::vector<BlockCopy> copies;
  copies.reserve(lost > 0 ? num_blocks : 0);
  std::vector<std::uint32_t> keepers(slabs, kNone);  // the group that keeps each slab

  if (lost > 0) {
    plan.apply();
    pool_.migration().evict_to_fit(slabs);
    move_down(old, keepers, ids);
  }
  for (std::uint32_t group = 0; group < lanes.groups(); ++group) {
    for (BlockId block = 0; std::cmp_less(block, old.id_bound(group)); ++block) {
      if (!old.is_allocated(block, group)) continue;
      const BlockId target = lost > 0 ? ids[group][static_cast<std::size_t>(block)] : block;
      arena.place(target, old.references(block, group), group);
      const auto size = static_cast<BlockId>(lanes.units(group, 1));
      for (BlockId unit = 0; target != block && unit < size; ++unit)
        copies.push_back({(block * size) + unit, (target * size) + unit});
    }
  }
  // A slab is left before another group moves in.
  const std::uint32_t end = slabs * capacity.slab_size();
  std::ranges::partition(copies, [end](BlockCopy copy) { return std::cmp_less(copy.source, end); });
  if (lost > 0) apply(ids);
  pool_.tree().for_each_device_extent([&](ExtentId, const Extent& extent) {
    if (extent.is_idle() && !lanes.are_plain())
      arena.mark_idle(extent.blocks.view(), extent.traits.group, true);
  });
  pool_.replace_arena(std::move(arena), capacity);
  return copies;
}

}  // namespace kvcore
