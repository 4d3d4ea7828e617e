// How much of the pool a sequence takes, and so how long one can be.
#include <algorithm>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {

// In whole slabs, since no two groups share one.
std::uint64_t Core::units_for(const Demand& blocks) const noexcept {
  std::uint64_t slabs = 0;
  for (std::uint32_t group = 0; group < lanes_.groups(); ++group) {
    slabs += (blocks[group] + arena_.per_slab(group) - 1) / arena_.per_slab(group);
  }
  return slabs * tiers_[kDevice].slab_size;
}

std::uint64_t Core::footprint(std::uint64_t length, std::uint64_t count) const noexcept {
  const auto blocks_in = [size = options_.block_size](std::uint64_t tokens) {
    return (tokens + size - 1) / size;
  };
  count = std::min(count, length);
  const std::uint64_t all = blocks_in(length);
  Demand blocks{};
  for (const Lane& lane : lanes_) {
    if (lane.is_state()) {
      std::uint64_t checkpoints = std::tuple_size_v<Landmarks>;
      if (lane.checkpoint > 0)
        checkpoints += (blocks_in(count) + lane.checkpoint - 1) / lane.checkpoint;
      blocks[lane.group] = 1 + std::min(count, 1 + std::min(checkpoints, blocks_in(count)));
    } else {
      const std::uint64_t covered =
          std::clamp<std::uint64_t>(all, lane.begin, lane.end) - lane.begin;
      const std::uint64_t span = lane.reach + blocks_in(options_.block_size - 1 + count);
      blocks[lane.group] += lane.is_window() ? std::min(covered, span) : covered;
    }
  }
  return units_for(blocks);
}

// What is left for sequences. Pins may leave a slab of each group partly used.
std::uint64_t Core::usable(std::uint32_t capacity) const noexcept {
  const std::uint64_t slab = tiers_[kDevice].slab_size;
  const std::uint64_t pinned =
      options_.pin_budget == 0 ? 0 : options_.pin_budget + ((slab - 1) * lanes_.groups());
  return capacity - std::min<std::uint64_t>(capacity, pinned);
}

std::uint32_t Core::most_tokens(std::uint32_t capacity) const noexcept {
  std::uint32_t fits = 0;
  for (std::uint32_t too_many = kMaxLength + 1; fits + 1 < too_many;) {
    const std::uint32_t middle = fits + ((too_many - fits) / 2);
    (footprint(middle, 1) <= usable(capacity) ? fits : too_many) = middle;
  }
  return fits;
}

void Core::refuse_length(std::uint64_t tokens, const char* what) const {
  const std::uint64_t blocks = footprint(tokens, 1);
  if (blocks <= usable(capacity_) || tokens > kMaxLength) {
    fail(ErrorKind::kCapacity, what, " has ", tokens, " tokens but the most is ", max_length_);
  }
  fail(ErrorKind::kCapacity, what, " needs ", blocks, " blocks (", tokens,
       " tokens) but the pool has ", usable(capacity_), " (", max_length_, " tokens)",
       options_.pin_budget > 0 ? " beside its pin_budget" : "",
       "; raise num_blocks or shorten the ", what);
}

// With windows or states, a sequence that fits may still have a row that does not.
void Core::check_row_fits(const Row& row) const {
  Demand blocks{};
  for (std::uint32_t number = 0; number < lanes_.size(); ++number) {
    const Lane& lane = lanes_[number];
    blocks[lane.group] +=
        lane.is_state()
            ? row.states()[number - lanes_.with_tokens()].outputs.size() + (row.start > 0 ? 1 : 0)
            : lane.last(row.blocks) - lane.first(row.start / options_.block_size);
  }
  if (units_for(blocks) <= usable(capacity_)) return;
  fail(ErrorKind::kCapacity, "a row of ", row.end - row.start, " tokens after ", row.start,
       " needs ", units_for(blocks), " blocks at once but the pool has ", usable(capacity_),
       "; add fewer tokens in a step, or raise num_blocks");
}

// By how much computing the prompt would lower available().
std::uint64_t Core::blocks_needed(const Tree::Found& hit, std::uint32_t length) const noexcept {
  std::uint64_t units = 0;
  for (const Lane& lane : lanes_) {
    const std::uint32_t first =
        lane.first(lane.is_state() ? blocks_for(length) : length / options_.block_size);
    std::uint32_t blocks = lane.last(blocks_for(length)) - first;
    Tree::Found kept = Tree::in_lane(hit, lane);
    kept.begin = std::max(kept.begin, first);
    tree_.for_each_found(kept, [&](const Extent& extent, std::uint32_t begin, std::uint32_t end) {
      if (!extent.is_idle()) blocks -= end - begin;
    });
    units += lanes_.units(lane.group, blocks);
  }
  return units;
}

std::uint64_t Core::shortfall(const Sequence& seq, std::uint64_t length) const noexcept {
  const std::uint32_t blocks =
      blocks_for(static_cast<std::uint32_t>(std::min<std::uint64_t>(length, kMaxCount)));
  std::uint64_t units = 0;
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    const std::uint32_t end = lanes_[lane].last(blocks);
    const std::uint32_t lacking = end - std::min(end, seq.tables[lane].end());
    units +=
        lanes_.units(lanes_[lane].group, lanes_[lane].is_state() ? std::min(lacking, 1U) : lacking);
  }
  return units;
}

}  // namespace kvcore
