// How steps end.
#include <algorithm>
#include <new>

#include "containers/fail.hpp"
#include "manager/core.hpp"
#include "manager/spliced_rows.hpp"

namespace kvcore {
namespace {

// How many tokens a row that samples gains.
std::uint32_t count_sampled(const Row& row, std::size_t index, const Sampled& sampled) {
  const Token* tokens = sampled.tokens + (index * sampled.columns);
  std::size_t count = 0;
  while (count < sampled.columns && tokens[count] >= 0) ++count;
  for (std::size_t i = count; i < sampled.columns; ++i) {
    if (tokens[i] != -1) {
      fail(ErrorKind::kArgument, "sampled[", index, "] has ", tokens[i],
           "; a row is token ids followed by padding of -1");
    }
  }
  const std::uint32_t drafts = row.end - row.seq->tokens.size();
  if (count > drafts + std::size_t{1}) {
    fail(ErrorKind::kArgument, "sampled[", index, "] has ", count, " tokens but its row has ",
         drafts, " draft slots, so it can gain at most ", drafts + 1);
  }
  return static_cast<std::uint32_t>(count);
}

// The newest token has no KV yet, and neither has a slot without a token.
std::uint32_t computed_after(const Row& row) noexcept {
  return std::min(row.end, row.seq->tokens.size() + row.gain - (row.gain > 0 ? 1 : 0));
}

void unlink(const Step& step, const Row& row) noexcept {
  RowRef* link = &row.seq->newest;
  while (link->step != &step) link = &link->get()->older;
  *link = row.older;
}

}  // namespace

StepId Core::step() { return steps_.handle<StepId>(steps_.make()); }

void Core::clear(Step& step) noexcept {
  if (transfers_.blocking() > 0) settle_transfers(step.serial);
  if (lanes_.have_states()) free_outputs(step);
  step.rows.clear();
  step.copies.clear();
  step.moves.clear();
  step.shape = {};
  step.serial = 0;
}

// This comes first when a step ends: these blocks lie below the sequences' own, and a block that
// was written in place must lose its other references before it is published.
void Core::release_own_blocks(Step& step) noexcept {
  for (Copy& copy : step.copies) drop(copy.source, copy.source.base);
  for (Move& move : step.moves) drop(move.source, 0);
  for (Row& row : step.rows) {
    if (!row.own) [[likely]]
      continue;
    for (Row::Part& part : row.own->parts) {
      if (part.borrowed < row.blocks) drop(part.table, 0);
    }
    for (Row::States& states : row.own->states) drop(states.input, 0);
  }
}

// Gives the tree a lane's blocks up to position `end`. Returns whether it could.
bool Core::publish(Sequence& seq, std::uint32_t lane, std::uint32_t end) noexcept {
  Table& table = seq.tables[lane];
  const std::uint32_t from = table.hold.end;
  try {
    // An extent has one domain and one fidelity.
    while (table.hold.end < end) {
      const std::uint32_t at = table.hold.end;
      const Blocks alike = table.range(at, std::min(end, seq.loss.change_after(at)));
      const Traits traits = tree_.is_plain() ? Traits() : traits_at(seq, lane, at);
      const RunId known = at > 0 && table.hold.run == kRoot ? tree_.find(seq.trail.run) : kNone;
      const RunId before =
          known == kNone ? kRoot
                         : tree_.split(known, std::min({seq.trail.end, at, tree_.run(known).end}));
      tree_.publish(table.hold, seq.key(), table.path(),
                    at + tiers_[kDevice].same_domain(traits, alike), traits, before);
    }
    if (lanes_[lane].is_state()) seq.trail = {tree_.handle(table.hold.run), end};
    if (lanes_.windows() != 0 && from < end) value_landmarks(seq, lane, from);
  } catch (const std::bad_alloc&) {
    seq.publish_limit = std::min(seq.publish_limit, table.hold.end);  // a cache may miss
  }
  return table.hold.end >= end;
}

// All that follows from a committed row, besides its tokens.
[[gnu::noinline]] void Core::advance(Row& row) noexcept {
  Sequence& seq = *row.seq;
  if (seq.computed < blocks_for(row.start + 1) * std::uint64_t{options_.block_size}) {
    if (!row.states().empty()) commit_states(row);
    return;  // no block has filled
  }
  for (std::uint32_t lane = 0; seq.epoch == tree_.epoch() && lane < lanes_.with_tokens(); ++lane) {
    const std::uint32_t end =
        lanes_[lane].last(std::min(seq.computed / options_.block_size, seq.publish_limit));
    if (seq.tables[lane].hold.end < end) publish(seq, lane, end);
  }
  if (lanes_.are_plain()) return;
  if (!row.states().empty()) commit_states(row);
  slide(seq);
}

[[gnu::noinline]] void Core::prepare_commit(Row& row, std::size_t index, const Sampled& sampled,
                                            std::vector<Rollback>& rollbacks) {
  for (const Row* older = row.older.get(); older != nullptr; older = older->older.get()) {
    if (older->voided) continue;
    fail(ErrorKind::kState, "the sequence of row ", index,
         " is also in an earlier step; commit or abort that step first");
  }
  Sequence& seq = *row.seq;
  row.gain = row.samples && sampled.given ? count_sampled(row, index, sampled) : 0;
  reserve_tokens(seq, std::size_t{seq.tokens.size()} + row.gain);
  if (const std::uint32_t computed = computed_after(row); computed < row.end) {
    rollbacks.push_back(prepare_rollback(seq, computed, computed, &row));
  }
}

void Core::commit(Step& step, const Sampled& sampled) {
  const std::span<Row> rows = step.rows;
  if (sampled.given && sampled.rows != rows.size() &&
      (step.moves.empty() || sampled.rows != SplicedRows(step, options_.block_size).shape.rows)) {
    fail(ErrorKind::kArgument, "sampled has ", sampled.rows, " rows but the step has ", rows.size(),
         "; give one for each, also for those that do not sample");
  }
  const std::size_t columns = sampled.given ? sampled.columns : 0;
  std::vector<Rollback> rollbacks;
  const Token* tokens = sampled.tokens;
  for (Row& row : rows) {
    // Plain decoding, which needs no more than this, is a row that ends on its last known token.
    row.gain = 1;
    if (!row.voided && (columns != 1 || *tokens < 0 || !row.samples || row.older.step != nullptr ||
                        row.end != row.seq->tokens.size() ||
                        !row.seq->tokens.has_room(row.end + 1))) [[unlikely]] {
      prepare_commit(row, static_cast<std::size_t>(&row - rows.data()), sampled, rollbacks);
    }
    tokens += columns;
  }

  release_own_blocks(step);
  // Only plain lanes have nothing to do until a block is full.
  const std::uint64_t block_size = lanes_.are_plain() ? options_.block_size : 0;
  const Rollback* rollback = rollbacks.data();
  const Rollback* const last_rollback = rollback + rollbacks.size();
  tokens = sampled.tokens;
  for (Row& row : rows) {
    const Tokens gained(std::exchange(tokens, tokens + columns), row.voided ? 0 : row.gain);
    if (row.seq == nullptr) continue;
    unlink(step, row);
    Sequence& seq = *row.seq;
    if (row.voided) [[unlikely]] {
      slide(seq);
      continue;
    }
    if (gained.size() == 1) [[likely]] {
      seq.tokens.push(gained[0]);
    } else {
      seq.tokens.append(gained);
    }
    if (rollback != last_rollback && rollback->seq == &seq) [[unlikely]] {
      roll_back(*rollback++);
    } else {
      seq.computed = row.end;
      seq.scheduled -= row.end - row.start;
    }
    if (seq.computed >= (seq.tables[0].hold.end + 1) * block_size) [[unlikely]]
      advance(row);
  }
  clear(step);
}

void Core::abort(Step& step) {
  std::vector<Rollback> rollbacks;
  for (const Row& row : step.rows) {
    if (row.voided || row.start == row.end) continue;
    const std::uint32_t limit = std::min(row.start, row.intact(options_.block_size));
    rollbacks.push_back(prepare_rollback(*row.seq, limit, row.seq->computed, &row));
  }

  release_own_blocks(step);
  for (Row& row : step.rows) {
    if (row.seq != nullptr) unlink(step, row);
  }
  for (const Rollback& rollback : rollbacks) roll_back(rollback);
  for (const Row& row : step.rows) {
    if (row.seq != nullptr) slide(*row.seq);
  }
  clear(step);
}

void Core::release(StepId id) {
  abort(at(id));
  steps_.destroy(id.index);
}

}  // namespace kvcore
