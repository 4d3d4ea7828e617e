#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "manager/sequences.hpp"
#include "manager/trim_plan.hpp"

namespace kvcore {

// The way in which every call gets device blocks. The call says what it needs; prepare() works out
// whether free blocks, cached blocks and the victims' tails can serve all of it, and changes
// nothing; apply() then trims, evicts and allocates, and cannot fail; and the call takes its blocks
// with next().
class AllocationPlan {
 public:
  // A stale victim throws even when none is needed, so that it shows before memory is short.
  AllocationPlan(BlockPool& pool, Sequences& sequences, SequenceIds victims)
      : pool_(pool), sequences_(sequences), victims_(victims), call_(sequences.new_call()) {
    for (const SequenceId id : victims) static_cast<void>(sequences.at(id));
  }

  // The call is about this sequence, so it is no victim. Returns false the second time.
  bool involve(Sequence& seq) const noexcept { return seq.list_in(call_); }
  // For a loop to do that itself.
  [[nodiscard]] std::uint64_t call() const noexcept { return call_; }
  void need(std::uint32_t group, std::uint64_t blocks) noexcept { demand_[group] += blocks; }
  // What assign() will give that lane, whose table it prepares.
  void need(Sequence& seq, std::uint32_t lane, std::uint32_t blocks) {
    const BlockTable& table = seq.tables()[lane];
    const std::uint32_t end = pool_.lanes()[lane].last(blocks);
    if (end <= table.end()) return;
    need(table.group(), end - table.end());
    seq.prepare_table(lane, end - table.base());
  }
  // For what is more than a number of blocks: writes to shared blocks, and blocks that the call
  // itself gives up. Most calls have neither and find room, and so never make it.
  TrimPlan& trimming();

  // Are free and cached blocks sure to serve these besides all that the call needs?
  [[nodiscard]] bool has_room_for(const Demand& more) const noexcept;

  // Returns the units that are missing even after every victim's loss. Only 0 allows apply().
  [[nodiscard]] std::uint64_t prepare();
  // In place of need() and prepare(), for a pool that shrinks: apply() is to trim the victims until
  // the held blocks, once packed, fit in so many slabs.
  [[nodiscard]] std::uint64_t prepare_to_fit(std::uint32_t slabs);
  // `give_up` lets go of the call's own blocks, between the trimming and the eviction.
  template <class GiveUp>
  void apply(GiveUp give_up) noexcept {
    trim();
    give_up();
    allocate();
  }
  void apply() noexcept {
    apply([] {});
  }

  // A group's next blocks. With domains they are only now chosen, when it is known for whom.
  Blocks next(std::uint32_t group, std::uint32_t count, std::uint32_t home) noexcept {
    const std::span<BlockId> blocks(blocks_.data() + next_[group], count);
    next_[group] += count;
    if (pool_.options().domains > 1) pool_.allocate(blocks, home);
    return blocks;
  }
  // Lengthens a lane's table, which has the room, to what a sequence of `blocks` blocks needs.
  void assign(Sequence& seq, std::uint32_t lane, std::uint32_t blocks) noexcept {
    const BlockTable& table = seq.tables()[lane];
    const std::uint32_t end = pool_.lanes()[lane].last(blocks);
    if (end > table.end())
      seq.extend(lane, next(table.group(), end - table.end(), seq.want().home));
  }
  // Frees the blocks that next() has not given out.
  void free_rest() noexcept;

  // In place of all the above: trims the victims until `units` more are available, or none can be.
  // Returns how many it got.
  std::uint32_t reclaim(std::uint32_t units);

 private:
  std::uint64_t plan_trimming();
  template <class Visit>
  void for_each_local_lane(Visit visit) const {
    for (std::uint32_t lane = 0; lane < pool_.lanes().size(); ++lane) {
      if (!pool_.lanes()[lane].is_full()) visit(lane, pool_.lanes()[lane]);
    }
  }
  void trim() noexcept;
  void allocate() noexcept;

  BlockPool& pool_;
  Sequences& sequences_;
  SequenceIds victims_;
  std::uint64_t call_;
  Demand demand_{};
  std::unique_ptr<TrimPlan> trimming_;
  std::unique_ptr<BlockTables> fallback_;  // the windows and states that the last victim takes
  Buffer<BlockId> blocks_;                 // of one group after another
  std::array<std::uint32_t, kMaxGroups> next_{};  // where each group's next one is
};

// Gives the full lanes of `seq` blocks for `length` tokens. Returns 0, or the units that are
// missing.
std::uint64_t reserve(BlockPool& pool, AllocationPlan& plan, Sequence& seq, std::uint32_t length);
// As that of BlockManager.
std::uint64_t begin_import(BlockPool& pool, AllocationPlan& plan, Sequence& seq,
                           std::uint32_t tokens);

}  // namespace kvcore
