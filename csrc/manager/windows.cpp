// How windows slide, and what a sequence forgets behind them.
#include <algorithm>
#include <new>

#include "manager/core.hpp"

namespace kvcore {

void Core::value(const Tables& tables) noexcept {
  for (std::uint32_t lane = 0; lanes_.windows() != 0 && lane < lanes_.with_tokens(); ++lane) {
    tree_.mark_reusable(tables[lane].hold, tables[lane].group);
  }
}

// After the lane has published its blocks from position `from` on.
void Core::value_landmarks(const Sequence& seq, std::uint32_t lane, std::uint32_t from) {
  const Table& table = seq.tables[lane];
  if (!lanes_[lane].is_window()) return tree_.mark_reusable(table.hold, table.group);
  for (const std::uint32_t landmark : seq.landmarks) {
    if (landmark <= from || landmark > table.hold.end) continue;
    const std::uint32_t begin = std::max(table.base, lanes_[lane].first(landmark));
    tree_.mark_reusable(tree_.split(table.hold.run, begin, landmark), table.group);
  }
}

// A window keeps what its sequence needs from the start of its last block, because a rollback may
// go back that far. Open rows begin no earlier, unless they are voided; then it waits for those.
void Core::slide(Sequence& seq) noexcept {
  for (const Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    if (row->voided) return;
  }
  if (seq.loading > 0) return;
  try {
    for (std::uint32_t lane = 0; lane < lanes_.with_tokens(); ++lane) {
      Table& table = seq.tables[lane];
      const std::uint32_t base = lanes_[lane].first(seq.computed / options_.block_size);
      if (base <= table.base) continue;
      split(table, base);
      const Hold hold = table.hold;
      const std::uint32_t indexed = std::min(base, hold.end);
      arena_.free(table.range(indexed, base), table.group);
      tree_.release(tree_.part(hold, hold.begin, indexed), table.path());
      table.hold = base < hold.end ? Hold{hold.run, base, hold.end} : Hold{kRoot, base, base};
      table.blocks.erase(0, base - std::exchange(table.base, base));
    }
    if (seq.computed > options_.history) forget_tokens(seq);
  } catch (const std::bad_alloc&) {
    return;  // until the next commit
  }
}

// Takes out the tokens between its history and its windows, once they are half of all it has. What
// follows them is private by then, so it can take other positions in the tables.
void Core::forget_tokens(Sequence& seq) {
  std::uint32_t from = options_.history / options_.block_size;
  std::uint32_t to = seq.computed / options_.block_size;
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    if (lanes_[lane].kind == Lane::Kind::kSinks) continue;
    from = std::max(from, lanes_[lane].begin);
    to = std::min(to, seq.tables[lane].base);
  }
  const std::uint32_t blocks = to - std::min(from, to);
  const std::uint32_t head = std::min(from, to) * options_.block_size;
  const std::uint32_t count = blocks * options_.block_size;
  // Something must stay, for the table to go on from.
  if (count < seq.tokens.size() - count || head + count == seq.computed) return;
  for (const Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    if (row->own && !row->own->parts.empty()) return;
  }
  Buffer<Token> tokens;
  tokens.reserve(seq.tokens.size());
  tokens.append(seq.tokens.view().first(head));
  tokens.append(seq.tokens.view().subspan(head + count));
  const auto gaps =
      std::make_shared<Gaps>(Gaps{.positions = std::vector<std::int64_t>(head),
                                  .next = seq.position_of(head + count),
                                  .dropped = (seq.gaps ? seq.gaps->dropped : 0) + count});
  for (std::uint32_t i = 0; i < head; ++i) gaps->positions[i] = seq.position_of(i);

  seq.tokens = std::move(tokens);
  seq.gaps = gaps;
  seq.stamp = ++stamp_;
  seq.computed -= count;
  for (std::uint32_t lane = 0; lane < lanes_.size(); ++lane) {
    Table& table = seq.tables[lane];
    tree_.let_go_of_old_tokens(table.hold);
    if (lanes_[lane].kind != Lane::Kind::kSinks) table.restart(table.base - blocks);
  }
  for (Row* row = seq.newest.get(); row != nullptr; row = row->older.get()) {
    row->start -= count;
    row->end -= count;
    row->blocks -= blocks;
  }
  static_cast<void>(seq.marks.truncate(std::max(head, 1U)));  // its salt stays
  has_gaps_ = true;
}

}  // namespace kvcore
