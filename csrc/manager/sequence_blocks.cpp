// How a sequence lets go of blocks, and what then passes to its open rows.
#include <new>

#include "manager/sequence.hpp"

namespace kvcore {

bool Sequence::can_fall_to(std::uint32_t tokens) const noexcept {
  if (tokens == 0) return true;
  for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane) {
    const std::uint32_t first = lanes()[lane].first(tokens / block_size());
    const std::uint32_t last = lanes()[lane].last(pool_->blocks_for(tokens));
    if (first < std::min(last, tables_[lane].base())) return false;
  }
  return !lanes().have_states();
}

std::uint64_t Sequence::shortfall(std::uint64_t length) const noexcept {
  const std::uint32_t blocks =
      pool_->blocks_for(static_cast<std::uint32_t>(std::min<std::uint64_t>(length, kMaxCount)));
  std::uint64_t units = 0;
  for (std::uint32_t number = 0; const Lane& lane : lanes()) {
    const std::uint32_t end = lane.last(blocks);
    const std::uint32_t lacking = end - std::min(end, tables_[number++].end());
    units += lanes().units(lane.group, lane.is_state() ? std::min(lacking, 1U) : lacking);
  }
  return units;
}

void Sequence::prepare_cut(std::uint32_t keep, const Row* ending) {
  const std::uint32_t with_tokens = lanes().with_tokens();
  if (with_tokens < lanes().size()) hand_over_states(ending);
  for (std::uint32_t lane = 0; lane < with_tokens; ++lane) {
    const BlockTable& table = tables_[lane];
    table.split(pool_->tree(), keep);
    for (RowRef at = newest_; at.step != nullptr; at = at.get()->older) {
      Row* const row = at.get();
      if (row == ending || row->borrowed(lane) <= keep) continue;
      table.split(pool_->tree(), row->borrowed(lane));
      std::vector<Row::Part>& parts = at.step->owns.of(*row).parts;
      parts.reserve(with_tokens);
      while (parts.size() < with_tokens) parts.push_back({.borrowed = row->blocks});
      if (parts[lane].borrowed < row->blocks) continue;
      parts[lane].table = table.copy_ids(table.base(), lanes()[lane].last(row->blocks));
    }
  }
}

// Its open rows take their own hold of what they borrow, from position `from` on. Returns the end
// of those positions.
std::uint32_t Sequence::hand_over(std::uint32_t lane, std::uint32_t from) noexcept {
  const BlockTable& table = tables_[lane];
  std::uint32_t touched = from;
  for (Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->borrowed(lane) <= from) continue;
    Row::Part& part = row->own->parts[lane];
    part.unheld = table.hold().begin;
    const std::uint32_t begin = std::max(from, part.unheld);
    const std::uint32_t end = std::min(part.borrowed, table.end());
    touched = std::max(touched, std::exchange(part.borrowed, from));
    if (begin < end) part.table.share(*pool_, table, begin, end);
  }
  return touched;
}

// Shortens its tables to `keep` blocks, and to those that it has reserved and no open row can
// touch. The leading lane lets go last, so its blocks are the last to be evicted.
void Sequence::cut(std::uint32_t keep) noexcept {
  std::uint32_t touched = keep;
  for (std::uint32_t lane = 0; in_step() && lane < lanes().with_tokens(); ++lane)
    touched = std::max(touched, hand_over(lane, keep));
  loss_.cut(keep);
  if (keep < followed_) followed_ = reserved_ = 0;
  const bool has_reserved = reserved_ > keep;
  for (std::uint32_t lane = lanes().size(); lane-- > 0;) {
    BlockTable& table = tables_[lane];
    const std::uint32_t size = table.end();
    if (has_reserved && lanes()[lane].is_full()) {
      // After a copy, an earlier row has its own hold of its lookahead.
      std::uint32_t end = in_step() ? table.end() : touched;
      while (end > touched && !table.is_shared(*pool_, end - 1)) --end;
      table.erase(*pool_, keep, end);
      reserved_ = std::min(reserved_, table.end());
      table.cut(*pool_, reserved_);
    } else {
      table.cut(*pool_, keep);
    }
    if (keep < table.base()) table.restart(std::max(keep, lanes()[lane].begin));
    if (table.end() != size) stamp_ = pool_->new_stamp();
  }
  owns_frontier_ = false;
}

// Only reserved blocks go, and those are in no run, so this needs no preparation.
void Sequence::end_reservation() noexcept {
  reserved_ = 0;
  cut(pool_->blocks_for(frontier()));
}

Sequence::Rollback Sequence::prepare_rollback(std::uint32_t limit, std::uint32_t computed,
                                              const Row* ending) {
  const std::uint32_t wanted = computed;
  std::uint32_t frontier = 0;
  for (RowRef at = newest_; at.step != nullptr; at = at.get()->older) {
    Row* const row = at.get();
    if (row == ending || row->voided) continue;
    if (row->end <= limit) {
      frontier = std::max(frontier, row->end);
      continue;
    }
    at.step->owns.of(*row).inputs = Buffer<Token>(row->inputs());
    row->own->earliest = row->earliest();
    limit = std::min(limit, row->intact(block_size()));
  }
  computed = std::min(computed, limit);
  if (computed < wanted && !can_fall_to(computed)) return prepare_rollback(0, 0, ending);
  frontier = std::max(frontier, computed);
  prepare_cut(pool_->blocks_for(frontier), ending);
  return {.seq = this, .limit = limit, .computed = computed, .frontier = frontier};
}

void Sequence::roll_back(const Rollback& rollback) noexcept {
  for (Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    row->voided |= row->end > rollback.limit;
    row->is_routine &= !row->voided;
  }
  if (overlaps() && rollback.frontier <= computed_) [[unlikely]] {
    overlap_ = Overlap::kNo;
    loading_ = reserved_ = 0;
  }
  if (rollback.computed == 0 && computed_ > 0 && !lanes().are_plain()) {
    reserved_ = 0;  // its blocks go to the cache, for resume()
    // A sequence that ends has no tokens left, and one that goes on wants its own end back.
    tables_.mark_reusable(pool_->tree(), tokens_.size() == 0 && landmarks_.is_rewritten());
  }
  fall_to(rollback.computed);
  scheduled_ = rollback.frontier - rollback.computed;
  cut(pool_->blocks_for(rollback.frontier));
}

void Sequence::trim(std::uint32_t keep, BlockTables* fallback) noexcept {
  tables_.mark_reusable(pool_->tree());
  if (pool_->has_tiers()) save_tail(keep);
  const std::uint32_t computed = std::min(computed_, keep * block_size());
  totals_->counts.trimmed_tokens += fall_to(computed) - computed;
  hits_.follow(*totals_, computed_);
  reserved_ = std::min(reserved_, keep);
  cut(keep);
  for (std::uint32_t lane = 0; fallback != nullptr && lane < lanes().size(); ++lane) {
    if (lanes()[lane].is_full()) continue;
    tables_[lane].release(*pool_);
    tables_[lane] = std::move((*fallback)[lane]);
    stamp_ = pool_->new_stamp();
  }
}

// A window keeps what the sequence needs from the start of its last block, because a rollback may
// go back that far. Open rows begin no earlier, unless they are voided; then it waits for those.
void Sequence::slide() noexcept {
  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->voided) return;
  }
  if (loading_ > 0) return;
  try {
    const auto base = [&](std::uint32_t lane) {
      return lanes()[lane].first(pool_->whole_blocks(computed_));
    };
    tables_.slide_within_run(pool_->tree(), base);
    for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane) {
      if (!lanes()[lane].is_window()) continue;
      tables_[lane].split(pool_->tree(), base(lane));
      tables_[lane].slide(*pool_, base(lane));
    }
    if (computed_ > pool_->options().history) forget_tokens();
  } catch (const std::bad_alloc&) {
    return;  // until the next commit
  }
}

// Takes out the tokens between its history and its windows, once they are half of all it has. What
// follows them is private by then, so it can take other positions in the tables.
void Sequence::forget_tokens() {
  std::uint32_t from = pool_->options().history / block_size();
  std::uint32_t to = computed_ / block_size();
  for (std::uint32_t lane = 0; lane < lanes().size(); ++lane) {
    if (lanes()[lane].kind == Lane::Kind::kSinks) continue;
    from = std::max(from, lanes()[lane].begin);
    to = std::min(to, tables_[lane].base());
  }
  const std::uint32_t blocks = to - std::min(from, to);
  const std::uint32_t head = std::min(from, to) * block_size();
  const std::uint32_t count = blocks * block_size();
  // Something must stay, for the table to go on from.
  if (count < tokens_.size() - count || head + count == computed_) return;
  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->own != nullptr && !row->own->parts.empty()) return;
  }
  Buffer<Token> ids;
  ids.reserve(tokens_.size());
  ids.append(tokens_.ids.view().first(head));
  ids.append(tokens_.ids.view().subspan(head + count));
  const auto gaps = std::make_shared<Gaps>(Gaps{.positions = std::vector<std::int64_t>(head),
                                                .next = tokens_.position_of(head + count),
                                                .dropped = tokens_.dropped() + count});
  for (std::uint32_t i = 0; i < head; ++i) gaps->positions[i] = tokens_.position_of(i);

  tokens_.ids = std::move(ids);
  tokens_.gaps = gaps;
  sampled_end_ = 0;
  stamp_ = pool_->new_stamp();
  computed_ -= count;
  hit_limit_ = std::min(hit_limit_, head);  // a tier may have been restored with longer prefixes
  for (std::uint32_t lane = 0; lane < lanes().size(); ++lane) {
    BlockTable& table = tables_[lane];
    pool_->tree().let_go_of_old_tokens(table.hold());
    if (lanes()[lane].kind != Lane::Kind::kSinks) table.restart(table.base() - blocks);
  }
  for (Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    row->start -= count;
    row->end -= count;
    row->blocks -= blocks;
  }
  static_cast<void>(tokens_.marks.truncate(std::max(head, 1U)));  // its salt stays
  totals_->has_gaps = true;
}

}  // namespace kvcore
