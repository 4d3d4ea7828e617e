#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "containers/buffer.hpp"
#include "manager/block_pool.hpp"

namespace kvcore {

// One lane's block ids for the positions [base(), end()) of a sequence, and the claim on them.
//
// The blocks of hold() are in the tree, where the table counts as a holder. Those after it are
// private, and the table has a reference to each in the arena. Only a table made by copy_ids() has
// ids before hold().begin, and it has no claim on those until share() or claim().
//
// A call that is not noexcept prepares, and changes nothing that a caller of the manager can see.
// A table does not let go of its blocks when it is destroyed; its owner must call release().
class BlockTable {
 public:
  BlockTable() = default;
  BlockTable(std::uint8_t group, std::uint32_t position) noexcept : group_(group) {
    restart(position);
  }

  [[nodiscard]] std::uint8_t group() const noexcept { return group_; }
  [[nodiscard]] std::uint32_t base() const noexcept { return base_; }
  [[nodiscard]] std::uint32_t end() const noexcept { return base_ + ids_.size(); }
  [[nodiscard]] const Hold& hold() const noexcept { return hold_; }
  [[nodiscard]] Hold held_from(std::uint32_t position) const noexcept {
    return {hold_.run, std::max(position, hold_.begin), hold_.end};
  }
  [[nodiscard]] Blocks ids() const noexcept { return ids_.view(); }
  [[nodiscard]] BlockId at(std::uint32_t position) const noexcept { return ids_[position - base_]; }
  // The last of its ids, without a visit to their memory.
  [[nodiscard]] BlockId last() const noexcept { return last_; }
  [[nodiscard]] Blocks range(std::uint32_t from, std::uint32_t to) const noexcept {
    return {ids_.data() + (from - base_), to - from};
  }
  [[nodiscard]] Path path() const noexcept { return {ids_.data(), base_, group_}; }
  // The extent that it holds of a run.
  [[nodiscard]] const Extent& extent(const Tree& tree, RunId run) const noexcept {
    return tree.extent(tree.extent_on(run, path()));
  }
  // Could anybody else read the block at this position?
  [[nodiscard]] bool is_shared(const BlockPool& pool, std::uint32_t position) const noexcept {
    return position < hold_.end ||
           pool.arena().references(position + 1 == end() ? last_ : at(position), group_) > 1;
  }

  // --- Growing ---

  void reserve(std::size_t blocks) { ids_.reserve(blocks); }
  // For a table that holds nothing of the tree: its ids now begin at `position`.
  void restart(std::uint32_t position) noexcept {
    base_ = position;
    hold_ = {.run = kRoot, .begin = position, .end = position};
  }
  // Takes over a reference to each of these private blocks. Needs room.
  void extend(Blocks blocks) noexcept {
    ids_.append(blocks);
    note_last();
  }
  // Becomes a holder of these blocks of the tree, which count a hit. Needs room.
  void extend(Tree& tree, const Hold& range, Blocks blocks) noexcept;

  // For an empty table: first it reads the ids of its lane's part of a hit, and then it holds them.
  // Runs from position `new_from` on count a hit.
  void read(Tree& tree, const Tree::Found& part);
  void acquire(Tree& tree, const Tree::Found& part, std::uint32_t new_from) noexcept {
    hold_ = tree.acquire(part, new_from);
  }

  // --- Sharing ---

  // A table with the ids of positions [from, to), and no claim on them until share().
  [[nodiscard]] BlockTable copy_ids(std::uint32_t from, std::uint32_t to) const;
  // Claims positions [from, to) as `owner` does. They come just before any that it has already.
  void share(BlockPool& pool, const BlockTable& owner, std::uint32_t from,
             std::uint32_t to) noexcept;
  // Claims all that it has no claim on as `owner` does, but forgets what `owner` no longer has.
  void claim(BlockPool& pool, const BlockTable& owner) noexcept;
  // Gives the tree its private blocks up to position `to`, so that later prompts can hit them. If
  // it throws, the tree may have taken some.
  void publish(Tree& tree, Key key, std::uint32_t to, const Traits& traits, RunId before) {
    tree.publish(hold_, key, path(), to, traits, before);
  }
  // The tree has lengthened its last run, with its blocks up to position `end`.
  void follow_run(std::uint32_t end) noexcept { hold_.end = end; }
  // As publish(), for its next block, of which only the first `filled` slots are written.
  void publish_head(Tree& tree, Key key, std::uint32_t filled, const Traits& traits, RunId before) {
    tree.publish_head(hold_, key, path(), filled, traits, before);
  }
  // For its last block in the tree, or a private one. `source`, which has the id of that block
  // alone, takes over the claim on it, and this table gets `target` in its place.
  void replace(const Tree& tree, BlockTable& source, BlockId target) noexcept;
  // Takes its extents from position `from` on, which nobody else holds, out of the tree. Their
  // blocks become private.
  void withdraw(Tree& tree, std::uint32_t from) noexcept;
  // The same for its last extent, which is one block, and which a lower tier may keep.
  void unpublish(BlockPool& pool) noexcept;

  // --- Shrinking ---

  // Prepares any call that begins or ends a hold at `position`.
  void split(Tree& tree, std::uint32_t position) const {
    if (hold_.begin < position && position < hold_.end) tree.split(hold_.run, position);
  }
  // Lets go of the positions from `from` on. Ids that it has no claim on stay, or all go.
  void cut(BlockPool& pool, std::uint32_t from) noexcept;
  void release(BlockPool& pool) noexcept { cut(pool, 0); }
  // Lets go of the positions before `base`, which may lie beyond its end.
  void slide(BlockPool& pool, std::uint32_t base) noexcept;
  // The tree has taken its hold of the positions before `base`.
  void forget_before(std::uint32_t base) noexcept {
    ids_.drop_front(base - base_);
    base_ = hold_.begin = base;
  }
  // Lets go of the private blocks [from, to). Those after them take their positions.
  void erase(BlockPool& pool, std::uint32_t from, std::uint32_t to) noexcept;
  // Leaves the references to its private blocks from position `from` on to the caller.
  void disown(std::uint32_t from) noexcept {
    ids_.truncate(from - base_);
    note_last();
  }

  // `new_id` gives a block's new id from its group and its old id.
  template <class NewId>
  void renumber(const NewId& new_id) noexcept {
    for (BlockId& block : std::span(ids_.data(), ids_.size())) block = new_id(group_, block);
    note_last();
  }

 private:
  void note_last() noexcept {
    if (ids_.size() > 0) last_ = ids_.view().back();
  }

  Buffer<BlockId> ids_;
  BlockId last_ = 0;
  std::uint32_t base_ = 0;
  Hold hold_;
  std::uint8_t group_ = 0;
};

// A table for each lane.
class BlockTables {
 public:
  BlockTables() = default;
  // With room for `blocks` in each full lane.
  BlockTables(const Lanes& lanes, std::uint32_t blocks);

  [[nodiscard]] std::uint32_t size() const noexcept {
    return static_cast<std::uint32_t>(others_.size()) + 1;
  }
  BlockTable& operator[](std::uint32_t lane) noexcept {
    return lane == 0 ? first_ : others_[lane - 1];
  }
  const BlockTable& operator[](std::uint32_t lane) const noexcept {
    return lane == 0 ? first_ : others_[lane - 1];
  }
  template <class Visit>
  void for_each(Visit visit) {
    visit(first_);
    std::ranges::for_each(others_, visit);
  }
  template <class Visit>
  void for_each(const Visit& visit) const {
    visit(first_);
    std::ranges::for_each(others_, visit);
  }

  // As those of BlockTable, for a whole hit.
  void read(Tree& tree, const Tree::Found& hit);
  void acquire(Tree& tree, const Tree::Found& hit, std::uint32_t new_from) noexcept;
  // Says that a later hit may well need the windows and the states that they hold.
  void mark_reusable(Tree& tree, bool is_minor = false) const noexcept;
  // Slides each window to `base_of(lane)` and returns true, if the tree can do that for all of them
  // without making a run.
  template <class BaseOf>
  bool slide_within_run(Tree& tree, const BaseOf& base_of) noexcept {
    std::uint32_t windows = 0;  // a bit for each lane that slides
    std::uint32_t base = 0;
    for (std::uint32_t lane = 0; lane < tree.lanes().with_tokens(); ++lane) {
      if (!tree.lanes()[lane].is_window()) continue;
      const std::uint32_t own = base_of(lane);
      if (own <= (*this)[lane].base()) continue;
      if (windows != 0 && own != base) return false;
      windows |= 1U << lane;
      base = own;
    }
    return windows != 0 && slide_within_run(tree, windows, base);
  }
  // Do they hold a run that a drop or a reset has covered?
  [[nodiscard]] bool are_stale(const Tree& tree) const noexcept;

 private:
  bool slide_within_run(Tree& tree, std::uint32_t windows, std::uint32_t base) noexcept;

  BlockTable first_;
  std::vector<BlockTable> others_;
};

}  // namespace kvcore
