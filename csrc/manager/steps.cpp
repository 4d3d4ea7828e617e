// How steps end.
#include "manager/steps.hpp"

#include <algorithm>

#include "containers/fail.hpp"
#include "manager/shares.hpp"
#include "manager/spliced_rows.hpp"
#include "manager/states.hpp"

namespace kvcore {
namespace {

using Rollback = Sequence::Rollback;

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
  const std::uint32_t drafts = row.end - row.seq->tokens().size();
  if (count > drafts + std::size_t{1}) {
    fail(ErrorKind::kArgument, "sampled[", index, "] has ", count, " tokens but its row has ",
         drafts, " draft slots, so it can gain at most ", drafts + 1);
  }
  return static_cast<std::uint32_t>(count);
}

// The newest token has no KV yet, and neither has a slot without a token.
std::uint32_t computed_after(const Row& row) noexcept {
  return std::min(row.end, row.seq->tokens().size() + row.gain - (row.gain > 0 ? 1 : 0));
}

[[gnu::noinline]] void prepare_commit(const Step& step, Row& row, const Sampled& sampled,
                                      std::vector<Rollback>& rollbacks) {
  row.gain = 0;
  if (is_lost(step, row) || row.seq->has_lost_load()) return;
  const auto index = static_cast<std::size_t>(&row - step.rows.data());
  for (RowRef older = row.older; older.step != nullptr; older = older.get()->older) {
    if (older.get()->voided || older.step == step.followers.get()) continue;
    fail(ErrorKind::kState, "the sequence of row ", index,
         " is also in an earlier step; commit or abort that step first");
  }
  Sequence& seq = *row.seq;
  row.gain = row.samples && sampled.given ? count_sampled(row, index, sampled) : 0;
  seq.prepare_tokens(std::size_t{seq.tokens().size()} + row.gain);
  if (const std::uint32_t computed = computed_after(row); computed < row.end) {
    rollbacks.push_back(seq.prepare_rejection(row, computed));
  }
}

// Such a row needs no preparation to gain one token.
bool ends_on_last(const Row& row) noexcept {
  const TokenList& tokens = row.seq->tokens();
  return row.samples && row.older.step == nullptr && row.end == tokens.size() &&
         tokens.ids.has_room(row.end + 1);
}

// Asks the CPU for the place where the row's sampled tokens go, which is on a page of its own.
[[gnu::always_inline]] inline void prefetch_tokens(const Row& row) noexcept {
  if (row.voided) return;
  const Buffer<Token>& ids = row.seq->tokens().ids;
  __builtin_prefetch(ids.data() + ids.size());
}

// `rejections` are those of this row and of later ones.
void commit_row(const BlockPool& pool, const Step& step, Row& row, Tokens sampled,
                std::span<const Rollback>& rejections) noexcept {
  Sequence& seq = *row.seq;
  seq.unlink(step, row);
  if (row.voided) return seq.slide();
  seq.add_sampled(sampled);
  if (!rejections.empty() && rejections[0].seq == &seq) {
    seq.reject(rejections[0]);
    rejections = rejections.subspan(1);
  } else {
    seq.complete(row);
  }
  // Only plain lanes have nothing to do until a block is full.
  if (!pool.lanes().are_plain() || pool.whole_blocks(seq.computed()) > seq.tables()[0].hold().end)
    seq.publish(row);
}

}  // namespace

StepId Steps::make(const StepOptions& options) {
  if (options.lookahead > kMaxLength)
    fail(ErrorKind::kArgument, "lookahead is ", options.lookahead, "; the most is ", kMaxLength);
  if (options.shift && pool_.lanes().have_states()) {
    fail(ErrorKind::kState,
         "rows cannot shift with a recurrent group, since each starts from the state after the "
         "last draft; commit a step with drafts before you plan the next");
  }
  const std::uint32_t index = all_.make();
  all_[index].options = options;
  sequences_.totals().has_spare_blocks |= options != StepOptions();
  return all_.handle<StepId>(index);
}

void Steps::clear(Step& step) noexcept {
  if (!step.shares.empty()) clear_shares(step);
  if (pool_.transfers().blocking() > 0) loads_.settle(step.serial);
  if (step.owns.size() > 0) free_outputs(pool_, step);
  step.rows.clear();
  step.owns.truncate(0);
  step.copies.clear();
  step.moves.clear();
  step.shape = {};
  step.serial = 0;
}

// This comes first when a step ends: these blocks lie below the sequences' own, and a block that
// was written in place must lose its other references before it is published.
void Steps::release_own_blocks(Step& step) noexcept {
  for (Copy& copy : step.copies) copy.source.release(pool_);
  for (Move& move : step.moves) move.source.release(pool_);
  if (step.owns.size() == 0) return;
  for (Row& row : step.rows) {
    if (row.own == nullptr) continue;
    for (Row::Part& part : row.own->parts) {
      if (part.borrowed < row.blocks) part.table.release(pool_);
    }
    if (!row.own->has_states) continue;
    for (Row::States& states : row.own->states) states.input.release(pool_);
  }
}

void Steps::commit(Step& step, const Sampled& sampled, std::span<std::int32_t> gained) {
  const std::span<Row> rows = step.rows;
  if (sampled.given && sampled.rows != rows.size() &&
      (step.moves.empty() || sampled.rows != SplicedRows(step, pool_.block_size()).shape.rows)) {
    fail(ErrorKind::kArgument, "sampled has ", sampled.rows, " rows but the step has ", rows.size(),
         "; give one for each, also for those that do not sample");
  }
  const std::size_t columns = sampled.given ? sampled.columns : 0;
  std::vector<Rollback> losses;
  if (!step.shares.empty()) [[unlikely]]
    losses = prepare_losses(step, false);
  if (!loads_.empty()) loads_.prepare_commit(step, losses);
  std::vector<Rollback> rollbacks;
  const Token* tokens = sampled.tokens;
  for (Row& row : rows) {
    const bool has_one = columns == 1 && *tokens >= 0;
    tokens += columns;
    if (row.is_routine && has_one) [[likely]]
      continue;
    row.is_routine = false;
    row.gain = 1;
    if (row.voided) continue;
    if (!has_one || !ends_on_last(row)) prepare_commit(step, row, sampled, rollbacks);
  }
  for (Row& row : losses.empty() ? std::span<Row>() : rows) {
    if (row.voided || !row.seq->has_lost_load()) continue;
    row.is_routine = false;
    row.gain = 0;
  }
  if (!gained.empty() && gained.size() < rows.size()) {
    fail(ErrorKind::kArgument, "gained has room for ", gained.size(), " rows but the step has ",
         rows.size());
  }

  for (const Rollback& loss : losses) loss.seq->roll_back(loss);
  release_own_blocks(step);
  if (!step.shares.empty()) [[unlikely]]
    settle_shares(step);
  std::ranges::fill(gained.first(std::min(gained.size(), rows.size())), 1);
  std::ranges::fill(gained.subspan(std::min(gained.size(), rows.size())), 0);
  std::span<const Rollback> rejections = rollbacks;
  tokens = sampled.tokens;
  for (Row& row : rows) {
    if (rows.data() + rows.size() - &row > kPrefetchRows) prefetch_tokens((&row)[kPrefetchRows]);
    if (row.is_routine) [[likely]] {
      Sequence& seq = *row.seq;
      seq.unlink(step, row);
      seq.complete(row);
      seq.add_sampled(*tokens);
    } else {
      const std::uint32_t gain = row.voided ? 0 : row.gain;
      if (!gained.empty())
        gained[static_cast<std::size_t>(&row - rows.data())] = static_cast<std::int32_t>(gain);
      if (row.seq != nullptr) commit_row(pool_, step, row, {tokens, gain}, rejections);
    }
    tokens += columns;
  }
  clear(step);
}

void Steps::abort(Step& step) {
  const std::vector<Rollback> losses = prepare_losses(step, true);
  std::vector<Rollback> rollbacks;
  for (const Row& row : step.rows) {
    if (row.voided || row.start == row.end || is_lost(step, row)) continue;
    const std::uint32_t limit = std::min(row.start, row.intact(pool_.block_size()));
    rollbacks.push_back(row.seq->prepare_rollback(limit, row.seq->computed(), &row));
  }

  for (const Rollback& loss : losses) loss.seq->roll_back(loss);
  release_own_blocks(step);
  settle_shares(step);
  for (Row& row : step.rows) {
    if (row.seq != nullptr) row.seq->unlink(step, row);
  }
  for (const Rollback& rollback : rollbacks) rollback.seq->roll_back(rollback);
  for (const Row& row : step.rows) {
    if (row.seq != nullptr) row.seq->slide();
  }
  clear(step);
}

}  // namespace kvcore
