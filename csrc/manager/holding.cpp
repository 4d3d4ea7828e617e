// How tables take hold of blocks and let them go, and what then passes to open rows.
#include <algorithm>

#include "manager/core.hpp"

namespace kvcore {

// With room for `blocks` in the full lanes.
Tables Core::new_tables(std::uint32_t blocks) const {
  Tables tables(lanes_);
  for (std::uint32_t lane = 0; lane < lanes_.size() && lanes_[lane].is_full(); ++lane) {
    tables[lane].blocks.reserve(blocks);
  }
  return tables;
}

// Gives new tables the ids of a hit. Prepares hold_hit().
void Core::read_hit(const Tree::Found& hit, Tables& tables) {
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    const Tree::Found part = Tree::in_lane(hit, lanes_[lane]);
    Table& table = tables[lane];
    table.restart(part.begin);
    tree_.read(part, table.blocks.extend(part.end - part.begin));
    tree_.split(part.run, part.begin, part.end);
  }
}

// Runs from position `new_from` on count a hit.
void Core::hold_hit(const Tree::Found& hit, Tables& tables, std::uint32_t new_from) noexcept {
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    tables[lane].hold = tree_.acquire(Tree::in_lane(hit, lanes_[lane]), new_from);
  }
  value(tables);
}

// Holds positions [begin, end) of `table` once more, for another table with the same ids.
Hold Core::share(const Table& table, std::uint32_t begin, std::uint32_t end) noexcept {
  const std::uint32_t indexed = std::clamp(table.hold.end, begin, end);
  arena_.retain(table.range(indexed, end), table.group);
  const Hold part = tree_.part(table.hold, begin, indexed);
  tree_.retain(part, table.path());
  return part;
}

// Lets go of all that it holds from position `from` on.
void Core::drop(Table& table, std::uint32_t from) noexcept {
  const Hold hold = table.hold;
  from = std::max(from, hold.begin);
  if (from >= table.end()) return;
  arena_.free(table.range(std::max(from, hold.end), table.end()), table.group);
  if (from < hold.end) {
    table.hold = tree_.part(hold, hold.begin, from);
    tree_.release({.run = hold.run, .begin = from, .end = hold.end}, table.path());
  }
  table.blocks.truncate(from - table.base);
}

void Core::split(const Table& table, std::uint32_t position) {
  if (table.hold.begin < position && position < table.hold.end)
    tree_.split(table.hold.run, position);
}

// Prepares hand_over() and cut(). `ending` is a row that will be gone by then.
void Core::prepare_cut(Sequence& seq, std::uint32_t keep, const Row* ending) {
  for (std::uint32_t lane = 0; lane < lanes_.with_tokens(); ++lane) {
    const Table& table = seq.tables[lane];
    split(table, keep);
    for (Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
      if (row == ending || row->borrowed(lane) <= keep) continue;
      split(table, row->borrowed(lane));
      std::vector<Row::Part>& parts = row->make_own().parts;
      parts.reserve(lanes_.with_tokens());
      while (parts.size() < lanes_.with_tokens()) parts.push_back({.borrowed = row->blocks});
      if (parts[lane].borrowed < row->blocks) continue;
      const std::uint32_t end = lanes_[lane].last(row->blocks);
      parts[lane].table = {.blocks = Buffer<BlockId>(table.range(table.base, end)),
                           .base = table.base,
                           .hold = {.run = kRoot, .begin = end, .end = end},
                           .group = table.group};
    }
  }
}

// The sequence's open rows take their own hold of what they borrow, from position `from` on.
// Returns the end of those positions.
std::uint32_t Core::hand_over(Sequence& seq, std::uint32_t lane, std::uint32_t from) noexcept {
  const Table& table = seq.tables[lane];
  std::uint32_t touched = from;
  for (Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    if (row->borrowed(lane) <= from) continue;
    Row::Part& part = row->own->parts[lane];
    const std::uint32_t begin = std::max(from, table.base);
    const std::uint32_t end = std::min(part.borrowed, table.end());
    touched = std::max(touched, std::exchange(part.borrowed, from));
    if (begin >= end) continue;
    const Hold taken = share(table, begin, end);
    Hold& hold = part.table.hold;
    if (hold.begin == hold.end) {
      hold = taken;
    } else {
      hold.begin = begin;  // the same path, further up
    }
  }
  return touched;
}

// Shortens its tables to `keep` blocks, and to those that it has reserved and no open row can
// touch. The leading lane lets go last, so its blocks are the last to be evicted.
void Core::cut(Sequence& seq, std::uint32_t keep) noexcept {
  std::uint32_t touched = keep;
  for (std::uint32_t lane = 0; seq.in_step() && lane < lanes_.with_tokens(); ++lane) {
    touched = std::max(touched, hand_over(seq, lane, keep));
  }
  seq.loss.cut(keep);
  const bool has_reserved = seq.reserved > keep;
  for (std::uint32_t lane = lanes_.size(); lane-- > 0;) {
    Table& table = seq.tables[lane];
    const std::uint32_t size = table.end();
    if (has_reserved && lanes_[lane].is_full()) {
      arena_.free(table.range(keep, touched), table.group);
      table.blocks.erase(keep, touched);
      seq.reserved = std::min(seq.reserved, table.end());
      drop(table, seq.reserved);
    } else {
      drop(table, keep);
    }
    if (keep < table.base) table.restart(std::max(keep, lanes_[lane].begin));
    if (table.end() != size) seq.stamp = ++stamp_;
  }
  seq.owns_frontier = false;
}

Core::Rollback Core::prepare_rollback(Sequence& seq, std::uint32_t limit, std::uint32_t computed,
                                      const Row* ending) {
  const std::uint32_t wanted = computed;
  std::uint32_t frontier = 0;
  for (Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    if (row == ending || row->voided) continue;
    if (row->end <= limit) {
      frontier = std::max(frontier, row->end);
      continue;
    }
    row->make_own().inputs = Buffer<Token>(row->inputs());
    limit = std::min(limit, row->intact(options_.block_size));
  }
  computed = std::min(computed, limit);
  if (computed < wanted && !can_fall_to(seq, tree_, computed)) {
    return prepare_rollback(seq, 0, 0, ending);
  }
  frontier = std::max(frontier, computed);
  prepare_cut(seq, blocks_for(frontier), ending);
  return {.seq = &seq, .limit = limit, .computed = computed, .frontier = frontier};
}

void Core::roll_back(const Rollback& rollback) noexcept {
  Sequence& seq = *rollback.seq;
  for (Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    row->voided |= row->end > rollback.limit;
  }
  if (rollback.computed == 0 && seq.computed > 0 && !lanes_.are_plain()) {
    seq.reserved = 0;  // its blocks go to the cache, for resume()
    value(seq.tables);
  }
  seq.fall_to(rollback.computed);
  seq.scheduled = rollback.frontier - rollback.computed;
  cut(seq, blocks_for(rollback.frontier));
}

}  // namespace kvcore
