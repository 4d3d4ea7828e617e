#include "manager/block_table.hpp"

#include <bit>
#include <utility>

namespace kvcore {

void BlockTable::extend(Tree& tree, const Hold& range, Blocks blocks) noexcept {
  tree.retain(range, {blocks.data(), range.begin, group_}, true);
  extend(blocks);
  hold_ = {.run = range.run, .begin = base_, .end = range.end};
}

void BlockTable::read(Tree& tree, const Tree::Found& part) {
  restart(part.begin);
  tree.read(part, ids_.extend(part.end - part.begin));
  note_last();
  tree.split(part.run, part.begin, part.end);
}

BlockTable BlockTable::copy_ids(std::uint32_t from, std::uint32_t to) const {
  BlockTable copy(group_, to);
  copy.base_ = from;
  copy.ids_.append(range(from, to));
  copy.note_last();
  return copy;
}

void BlockTable::share(BlockPool& pool, const BlockTable& owner, std::uint32_t from,
                       std::uint32_t to) noexcept {
  const std::uint32_t indexed = std::clamp(owner.hold_.end, from, to);
  pool.arena().retain(owner.range(indexed, to), group_);
  const Hold part = pool.tree().part(owner.hold_, from, indexed);
  pool.tree().retain(part, owner.path());
  if (hold_.begin == hold_.end) {
    hold_ = part;
  } else {
    hold_.begin = from;  // the same path, further up
  }
}

void BlockTable::claim(BlockPool& pool, const BlockTable& owner) noexcept {
  ids_.erase(0, owner.base_ - base_);
  base_ = owner.base_;
  share(pool, owner, base_, hold_.begin);
}

void BlockTable::replace(const Tree& tree, BlockTable& source, BlockId target) noexcept {
  const std::uint32_t position = source.base_;
  source.restart(position);
  if (position < hold_.end) {
    source.hold_ = tree.part(hold_, position, position + 1);
    hold_ = tree.part(hold_, base_, position);
  }
  ids_[position - base_] = target;
  note_last();
}

void BlockTable::withdraw(Tree& tree, std::uint32_t from) noexcept {
  const Hold gone = held_from(from);
  if (gone.begin >= gone.end) return;
  hold_ = tree.part(hold_, base_, gone.begin);
  tree.for_each_run(gone, [&](RunId run) { tree.detach(tree.extent_on(run, path())); });
}

void BlockTable::unpublish(BlockPool& pool) noexcept {
  if (pool.has_tiers()) pool.migration().save(pool.tree().extent_on(hold_.run, path()));
  withdraw(pool.tree(), hold_.end - 1);
}

void BlockTable::cut(BlockPool& pool, std::uint32_t from) noexcept {
  const Hold hold = hold_;
  if (from < hold.begin && base_ < hold.begin) [[unlikely]] {
    cut(pool, hold.begin);
    ids_.truncate(0);
    return restart(base_);
  }
  from = std::max(from, hold.begin);
  if (from >= end()) return;
  pool.arena().free(range(std::max(from, hold.end), end()), group_);
  if (from < hold.end) {
    hold_ = pool.tree().part(hold, hold.begin, from);
    pool.tree().release({.run = hold.run, .begin = from, .end = hold.end}, path());
  }
  disown(from);
}

void BlockTable::slide(BlockPool& pool, std::uint32_t base) noexcept {
  if (base <= base_) return;
  const Hold hold = hold_;
  const std::uint32_t indexed = std::min(base, hold.end);
  const std::uint32_t gone = std::min(base, end());
  pool.arena().free(range(indexed, gone), group_);
  pool.tree().release(pool.tree().part(hold, hold.begin, indexed), path());
  hold_ = base < hold.end ? Hold{hold.run, base, hold.end} : Hold{kRoot, base, base};
  ids_.erase(0, gone - std::exchange(base_, base));
}

void BlockTable::erase(BlockPool& pool, std::uint32_t from, std::uint32_t to) noexcept {
  pool.arena().free(range(from, to), group_);
  ids_.erase(from - base_, to - base_);
  note_last();
}

BlockTables::BlockTables(const Lanes& lanes, std::uint32_t blocks)
    : first_(lanes[0].group, lanes[0].begin), others_(lanes.size() - 1) {
  for (std::uint32_t lane = 0; lane < lanes.size(); ++lane) {
    if (lane > 0) others_[lane - 1] = BlockTable(lanes[lane].group, lanes[lane].begin);
    if (lanes[lane].is_full()) (*this)[lane].reserve(blocks);
  }
}

void BlockTables::read(Tree& tree, const Tree::Found& hit) {
  for (std::uint32_t lane = 0; lane < tree.lanes().size(); ++lane)
    (*this)[lane].read(tree, Tree::in_lane(hit, tree.lanes()[lane]));
}

void BlockTables::acquire(Tree& tree, const Tree::Found& hit, std::uint32_t new_from) noexcept {
  for (std::uint32_t lane = 0; lane < tree.lanes().size(); ++lane)
    (*this)[lane].acquire(tree, Tree::in_lane(hit, tree.lanes()[lane]), new_from);
  mark_reusable(tree);
}

void BlockTables::mark_reusable(Tree& tree, bool is_minor) const noexcept {
  if (tree.lanes().local_groups() == 0) return;
  for_each(
      [&](const BlockTable& table) { tree.mark_reusable(table.hold(), table.group(), is_minor); });
}

bool BlockTables::slide_within_run(Tree& tree, std::uint32_t windows, std::uint32_t base) noexcept {
  const Hold hold = (*this)[static_cast<std::uint32_t>(std::countr_zero(windows))].hold();
  if (base <= hold.begin || base >= hold.end) return false;
  std::uint32_t leaving = 0;
  std::uint32_t staying = 0;
  for (std::uint32_t lane = 0; lane < tree.lanes().with_tokens(); ++lane) {
    const BlockTable& table = (*this)[lane];
    const Hold& own = table.hold();
    if ((windows >> lane & 1U) != 0) {
      if (own.run != hold.run || own.begin != hold.begin || table.base() != hold.begin)
        return false;
      leaving |= 1U << table.group();
    } else if (own.run == hold.run && own.begin < hold.begin) {
      staying |= 1U << table.group();
    }
  }
  if (!tree.pass_to_parent(hold, base, leaving, staying)) return false;
  for (; windows != 0; windows &= windows - 1)
    (*this)[static_cast<std::uint32_t>(std::countr_zero(windows))].forget_before(base);
  return true;
}

bool BlockTables::are_stale(const Tree& tree) const noexcept {
  bool found = false;
  for_each([&](const BlockTable& table) {
    found |= table.hold().run != kRoot && tree.run(table.hold().run).epoch != tree.epoch();
  });
  return found;
}

}  // namespace kvcore
