// What happens to a sequence when it gets a row, and when that is committed.
#include <new>

#include "manager/sequence.hpp"

namespace kvcore {

bool Sequence::has_row_on(std::uint32_t lane, std::uint32_t position,
                          bool voided_only) const noexcept {
  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->borrowed(lane) > position && (row->voided || !voided_only)) return true;
  }
  return false;
}

bool Sequence::is_checkpoint(const Lane& lane, std::uint32_t tokens) const noexcept {
  return pool_->blocks_for(tokens) <= publish_limit_ && tokens <= tokens_.keyed() &&
         landmarks_.has(*pool_, lane, tokens, tokens_);
}

void Sequence::begin_row(const Row& row) noexcept {
  begin_computing(row.start);
  owns_frontier_ = tokens_.is_ordinary_from(row.end);
}

void Sequence::hand_over_states(const Row* ending) {
  for (RowRef at = newest_; at.step != nullptr; at = at.get()->older) {
    Row* const row = at.get();
    if (!row->borrows_states || row == ending) continue;
    std::vector<Row::States> all;
    for (std::uint32_t lane = lanes().with_tokens(); lane < lanes().size(); ++lane) {
      const BlockTable& table = tables_[lane];
      all.push_back({.input = table.copy_ids(table.base(), table.end()),
                     .outputs = {{.after = 1, .block = table.ids()[0]}},
                     .in_place = true});
    }
    at.step->owns.of(*row).states = std::move(all);
    row->own->has_states = true;
    row->borrows_states = false;
    for (std::uint32_t lane = lanes().with_tokens(); Row::States& states : row->own->states) {
      const BlockTable& table = tables_[lane++];
      states.input.share(*pool_, table, table.base(), table.end());
      pool_->arena().retain(table.ids(), table.group());
    }
  }
}

void Sequence::move_to_copy(std::uint32_t lane, BlockTable& source, BlockId target) noexcept {
  hand_over(lane, source.base());
  Tree& tree = pool_->tree();
  tables_[lane].replace(tree, source, target);
  // The copy of an unfinished block that was hit in full will serve every hit that the block did.
  const Run& run = tree.run(source.hold().run);
  if (run.is_unfinished && run.filled() == frontier() % block_size())
    tree.mark_expendable(source.hold().run, source.group());
  stamp_ = pool_->new_stamp();
  totals_->counts.copied_blocks += lanes().units(source.group(), 1);
}

bool Sequence::write_in_place(std::uint32_t lane, std::uint32_t position) noexcept {
  owns_frontier_ = false;  // the block may still be the source of this step's copies
  if (position >= tables_[lane].hold().end) return false;
  tables_[lane].unpublish(*pool_);
  return true;
}

Sequence::Rollback Sequence::prepare_rejection(const Row& row, std::uint32_t computed) {
  // A voided row may spoil the slots that they move to, and a copy must stay its row's first block.
  bool shifts = row.gain > 0 && newest_.get() != &row;
  for (RowRef at = newest_; at.get() != &row; at = at.get()->older)
    shifts &= at.step->options.shift && !at.get()->voided && !at.get()->copied;
  if (!shifts) return prepare_rollback(computed, computed, &row);
  const std::uint32_t shift = row.end - computed;
  return {.seq = this,
          .limit = 0,
          .computed = computed,
          .frontier = frontier() - shift,
          .shift = shift};
}

void Sequence::reject(const Rollback& rollback) noexcept {
  if (rollback.shift == 0) return roll_back(rollback);
  for (Row* row = newest_.get(); row != nullptr && !row->voided; row = row->older.get()) {
    row->start -= rollback.shift;
    row->end -= rollback.shift;
  }
  computed_ = rollback.computed;
  scheduled_ = rollback.frontier - rollback.computed;
}

void Sequence::publish_blocks(std::uint32_t blocks) noexcept {
  if (!is_current()) return;
  blocks = std::min({blocks, publish_limit_, pool_->whole_blocks(tokens_.keyed())});
  if (lengthen_run(blocks)) return;
  for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane) {
    const std::uint32_t end = lanes()[lane].last(blocks);
    if (tables_[lane].hold().end < end) publish_lane(lane, end);
  }
}

// Publishes all its lanes at once, if it can. One by one, each would find the others' extents on
// its last run, and so every decoded block would become a run.
bool Sequence::lengthen_run(std::uint32_t blocks) noexcept {
  const Hold first = tables_[0].hold();
  if (first.begin == first.end || first.end >= blocks || pool_->options().domains > 1 ||
      loss_.change_after(first.end) < blocks) {
    return false;
  }
  std::array<Tree::Gain, kMaxGroups> gains;  // NOLINT(*-member-init): only `count` are read
  std::uint32_t count = 0;
  for (std::uint32_t lane = 0; lane < lanes().with_tokens(); ++lane) {
    const BlockTable& table = tables_[lane];
    if (lanes()[lane].end <= table.hold().end) continue;  // sinks, which are complete
    if (table.hold().run != first.run || lanes()[lane].end < blocks) return false;
    gains[count++] = {table.range(first.end, blocks).data(), table.group()};
  }
  try {
    if (!pool_->tree().lengthen(first.run, tokens_.key(), {gains.data(), count}, blocks,
                                {.fidelity = loss_.at(first.end)})) {
      return false;
    }
    // The lanes of sinks come last.
    for (std::uint32_t lane = 0; lane < count; ++lane) tables_[lane].follow_run(blocks);
    for (std::uint32_t lane = 0; lane < count; ++lane) {
      if (lanes()[lane].is_full()) continue;
      landmarks_.note_published(*pool_, lanes()[lane], tables_[lane], tokens_, first.end,
                                blocks * block_size());
    }
  } catch (const std::bad_alloc&) {
    publish_limit_ = std::min(publish_limit_, tables_[0].hold().end);  // a cache may miss
  }
  return true;
}

void Sequence::publish(Row& row) noexcept {
  const bool has_filled =
      computed_ >= pool_->blocks_for(row.start + 1) * std::uint64_t{block_size()};
  if (has_filled || tokens_.marks.ahead() > 0) publish_blocks(pool_->whole_blocks(computed_));
  if (lanes().are_plain()) return;
  if (row.borrows_states || !row.states().empty()) keep_states(row);
  if (has_filled) slide();
}

Traits Sequence::traits_at(std::uint32_t lane, std::uint32_t position) const noexcept {
  const BlockTable& table = tables_[lane];
  const std::uint32_t domain = pool_->options().domains == 1
                                   ? 0
                                   : pool_->arena().domain_of(table.at(position), table.group());
  return {.domain = static_cast<std::uint16_t>(domain),
          .group = table.group(),
          .fidelity = loss_.at(position)};
}

// Where the way to an empty hold can start.
RunId Sequence::run_before(const Hold& hold) {
  Tree& tree = pool_->tree();
  const RunId known = hold.end > 0 && hold.run == kRoot ? tree.find(trail_) : kNone;
  if (known == kNone) return kRoot;
  return tree.split(known, std::min({trail_end_, hold.end, tree.run(known).end}));
}

// Gives the tree a lane's blocks up to position `end`. Returns whether it could.
bool Sequence::publish_lane(std::uint32_t lane, std::uint32_t end) noexcept {
  Tree& tree = pool_->tree();
  BlockTable& table = tables_[lane];
  const Hold& hold = table.hold();
  const std::uint32_t from = hold.end;
  if (end > pool_->whole_blocks(tokens_.keyed())) return false;
  try {
    // An extent has one domain and one fidelity.
    while (hold.end < end) {
      const std::uint32_t at = hold.end;
      const Blocks alike = table.range(at, std::min(end, loss_.change_after(at)));
      const Traits traits = tree.is_plain() ? Traits() : traits_at(lane, at);
      const RunId before = run_before(hold);
      table.publish(tree, tokens_.key(), at + pool_->tiers()[kDevice].same_domain(traits, alike),
                    traits, before);
    }
    if (lanes()[lane].is_state())
      std::tie(trail_, trail_end_) = std::pair(tree.handle(hold.run), end);
    if (!lanes()[lane].is_full() && from < end)
      landmarks_.note_published(*pool_, lanes()[lane], table, tokens_, from, end * block_size());
  } catch (const std::bad_alloc&) {
    publish_limit_ = std::min(publish_limit_, hold.end);  // a cache may miss
  }
  return hold.end >= end;
}

// The same for the next block alone, in which the sequence's first `length` tokens end.
bool Sequence::publish_head(std::uint32_t lane, std::uint32_t length, State state) noexcept {
  BlockTable& table = tables_[lane];
  const std::uint32_t position = length / block_size();
  Traits traits = traits_at(lane, position);
  traits.state = state;
  try {
    table.publish_head(pool_->tree(), tokens_.key(), length % block_size(), traits,
                       run_before(table.hold()));
    if (!lanes()[lane].is_full())
      landmarks_.note_published(*pool_, lanes()[lane], table, tokens_, position, length);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a cache may miss
  }
  return table.hold().end > position;
}

// The lane has the state after `length` tokens, and no other sequence does.
void Sequence::publish_own_state(std::uint32_t lane, std::uint32_t length) noexcept {
  BlockTable& table = tables_[lane];
  const bool is_whole = length % block_size() == 0;
  if (!(is_whole ? publish_lane(lane, table.end()) : publish_head(lane, length, State::kReady)))
    return;
  // The rows that start from it must now hold it as the tree does.
  for (Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->states().empty()) continue;
    BlockTable& input = row->own->states[lane - lanes().with_tokens()].input;
    if (!std::ranges::equal(input.ids(), table.ids())) continue;
    pool_->arena().free(table.ids(), table.group());
    input.share(*pool_, table, table.base(), table.end());
  }
}

bool Sequence::publish_tail() noexcept {
  const std::uint32_t length = keyed();
  const std::uint32_t position = length / block_size();
  if (length % block_size() == 0 || !is_current() || position >= publish_limit_ ||
      tokens_.marks.is_segment()) {
    return false;
  }
  std::uint32_t readers = 0;  // of its states
  for (const Row* row = newest_.get(); row != nullptr; row = row->older.get()) {
    if (row->voided || row->intact(block_size()) < length) return false;
    readers += row->start == computed_ && row->count() > 0 ? 1 : 0;
  }
  for (std::uint32_t lane = 0; lane < lanes().size(); ++lane) {
    const BlockTable& table = tables_[lane];
    if (!lanes()[lane].covers(position) || table.hold().end != position) continue;
    const std::uint32_t references = pool_->arena().references(table.at(position), table.group());
    if (!lanes()[lane].is_state()) {
      if (references == 1) publish_head(lane, length, State::kFilling);
    } else if (length == computed_ && references == 1 + readers) {
      publish_own_state(lane, length);
    }
  }
  return true;
}

// Of the states that a row has written, it goes on from the one at `computed`, and caches the
// checkpoints before that. The row has let go of its inputs.
void Sequence::keep_states(Row& row) noexcept {
  if (computed_ <= row.start) return;
  for (std::uint32_t lane = lanes().with_tokens(); lane < lanes().size(); ++lane) {
    const std::uint32_t index = lane - lanes().with_tokens();
    BlockTable& table = tables_[lane];
    if (row.borrows_states) {
      if (is_current() && is_checkpoint(lanes()[lane], computed_))
        publish_own_state(lane, computed_);
      continue;
    }
    for (Row::Output& output : row.own->states[index].outputs) {
      const std::uint32_t end = row.start + output.after;
      const bool is_kept = is_current() && is_checkpoint(lanes()[lane], end);
      if (end > computed_ || (end < computed_ && !is_kept)) continue;
      table.release(*pool_);
      table.restart(pool_->blocks_for(end) - 1);
      table.extend({&output.block, 1});
      output.block = Row::Output::kTaken;
      if (is_kept) publish_own_state(lane, end);
    }
  }
}

}  // namespace kvcore
