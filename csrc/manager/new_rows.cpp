// How rows join a step.
#include <algorithm>
#include <utility>

#include "containers/fail.hpp"
#include "manager/splices.hpp"
#include "manager/states.hpp"
#include "manager/steps.hpp"

namespace kvcore {
namespace {

bool has_row_in(const Sequence& seq, const Step& step) noexcept {
  for (RowRef at = seq.newest(); at.step != nullptr; at = at.get()->older) {
    if (at.step == &step) return true;
  }
  return false;
}

// With windows or states, a sequence that fits may still have a row that does not.
void check_row_fits(const BlockPool& pool, const Row& row) {
  const Lanes& lanes = pool.lanes();
  Demand blocks{};
  for (std::uint32_t number = 0; number < lanes.size(); ++number) {
    const Lane& lane = lanes[number];
    blocks[lane.group] +=
        lane.is_state()
            ? row.states()[number - lanes.with_tokens()].outputs.size() + (row.start > 0 ? 1 : 0)
            : lane.last(row.blocks) - lane.first(row.start / pool.block_size());
  }
  const std::uint64_t units = pool.capacity().units_for(blocks);
  if (units <= pool.capacity().usable()) return;
  fail(ErrorKind::kCapacity, "a row of ", row.count(), " tokens after ", row.start, " needs ",
       units, " blocks at once but the pool has ", pool.capacity().usable(),
       "; add fewer tokens in a step, or raise num_blocks");
}

// The rows of one add(). They stand at the end of the step from the start, but the step's shape
// leaves them out until apply(). Without that they are taken off again. A row that needs nothing is
// linked to its sequence at once, which spares a second visit, and the others in apply().
class NewRows {
 public:
  NewRows(BlockPool& pool, AllocationPlan& plan, Step& step, std::vector<Row*>& growing)
      : pool_(pool),
        plan_(plan),
        step_(step),
        growing_(growing),
        splices_(pool),
        owns_(step.owns.size()),
        shape_(step.shape),
        slots_(step.shape.tokens) {
    growing_.clear();
  }
  ~NewRows() {
    if (step_.rows.size() > step_.shape.rows) step_.owns.truncate(owns_);
    for (; step_.rows.size() > step_.shape.rows; step_.rows.pop_back()) {
      const Row& row = step_.rows.back();
      if (row.seq->newest().get() == &row) row.seq->unlink_unused(row);
    }
  }
  NewRows(const NewRows&) = delete;
  NewRows& operator=(const NewRows&) = delete;

  // Validates and fills them, and tells the plan what they need.
  // `seqs` must be followed by kPrefetchRows more pointers, to anything.
  void draft(Sequences& sequences, std::span<Sequence* const> seqs,
             std::span<const std::int32_t> counts, SequenceIds sources);
  // Returns 0, or the units that are missing.
  std::uint64_t prepare();
  void apply() noexcept;

 private:
  // A row that writes to a block which is not its sequence's alone.
  struct Writer {
    Row* row;
    std::uint32_t lane;
    std::uint32_t position;
    Copy copy;
    bool copies = false;
  };

  template <bool kHaveStates>
  [[gnu::noinline]] void draft_all(std::span<Sequence* const> seqs,
                                   std::span<const std::int32_t> counts);
  void draft_row(Sequence& seq, std::int32_t count);
  void note_needs(Row& row);
  void apply(Writer& writer) noexcept;

  BlockPool& pool_;
  AllocationPlan& plan_;
  Step& step_;
  std::vector<Row*>& growing_;  // those that note_needs() has seen
  Splices splices_;
  std::vector<Writer> writers_;
  std::size_t owns_;     // that the step had before
  StepShape shape_;      // that the step will have, but for its rows, tokens and copies
  std::uint64_t slots_;  // the same
};

void NewRows::draft(Sequences& sequences, std::span<Sequence* const> seqs,
                    std::span<const std::int32_t> counts, SequenceIds sources) {
  for (const SequenceId id : sources) splices_.add_source(sequences.at(id));
  reserve_more(step_.rows, seqs.size());
  const bool have_states = pool_.lanes().have_states();
  have_states ? draft_all<true>(seqs, counts) : draft_all<false>(seqs, counts);
  for (const SequenceId id : sources) plan_.involve(sequences.at(id));
  if (slots_ > kMaxLength) {
    fail(ErrorKind::kArgument, "the step would have ", slots_, " slots; the most is ", kMaxLength);
  }
  if (have_states) plan_cached_states(pool_, plan_, step_, growing_);
}

// It makes the routine rows itself. Those are what draft_row() would make, but for that flag.
template <bool kHaveStates>
void NewRows::draft_all(std::span<Sequence* const> seqs, std::span<const std::int32_t> counts) {
  Step& step = step_;
  // These options reach beyond a row's slot, or make a commit publish inside a block.
  const bool has_routine = step.options.lookahead == 0 && pool_.options().key_lookahead == 0 &&
                           !(kHaveStates && pool_.options().partial_hits);
  const std::uint32_t max_length = has_routine ? pool_.capacity().max_length() : 0;
  const std::uint32_t block_size = pool_.block_size();
  const std::uint64_t call = plan_.call();
  const std::size_t count_stride = counts.size() == 1 ? 0 : 1;
  const std::int32_t* count = counts.data();
  std::uint32_t index = step.shape.rows;
  std::size_t routine = seqs.size();
  std::uint32_t longest = 0;
  std::uint64_t context = 0;
  std::uint64_t all_blocks = 0;
  for (Sequence* const& each : seqs) {
    Sequence::prefetch((&each)[kPrefetchRows]);
    Sequence& seq = *each;
    const std::uint32_t end = seq.tokens().size();
    const std::uint32_t blocks = seq.tables()[0].end();
    // Its slot is neither the first nor the last of the table's last block.
    const std::uint64_t left = (std::uint64_t{blocks} * block_size) - end;
    if (*count == 1 && !seq.in_step() && seq.owns_frontier() && seq.computed() + 1 == end &&
        left > 0 && left < block_size - 1 && end <= max_length &&
        seq.tokens().ids.has_room(std::size_t{end} + 1) && !seq.is_listed_in(call) &&
        (!kHaveStates || seq.can_lend_states(pool_))) [[likely]] {
      Row& row = step.rows.emplace_back();
      row.seq = &seq;
      row.start = end - 1;
      row.end = end;
      row.blocks = blocks;
      row.samples = row.is_routine = true;
      row.borrows_states = kHaveStates;
      seq.link({.step = &step, .index = index}, 1);
      longest = std::max(longest, end);
      context += end;
      all_blocks += blocks;
    } else {
      draft_row(seq, *count);
      --routine;
    }
    ++index;
    count += count_stride;
  }
  slots_ += routine;
  shape_.blocks += all_blocks;
  shape_.context += context;
  shape_.width = std::max(shape_.width, pool_.blocks_for(longest));
  shape_.max_seq_len = std::max(shape_.max_seq_len, longest);
  shape_.max_query_len = std::max(shape_.max_query_len, routine > 0 ? 1U : 0U);
}

[[gnu::noinline]] void NewRows::draft_row(Sequence& seq, std::int32_t count) {
  const auto index = static_cast<std::uint32_t>(step_.rows.size());
  if (!plan_.involve(seq) || has_row_in(seq, step_)) {
    fail(ErrorKind::kState, "a sequence can have only one row in a step, and sequence ",
         index - step_.shape.rows, " of this call would have two");
  }
  if (count < 0) fail(ErrorKind::kArgument, "count is ", count, " but cannot be negative");
  const std::uint32_t start = seq.frontier();
  const std::uint32_t end = start + static_cast<std::uint32_t>(count);
  const std::uint32_t blocks = seq.tables()[0].end();
  Row& row = step_.rows.emplace_back();
  row.seq = &seq;
  row.older = seq.newest();
  row.start = start;
  row.end = end;
  row.blocks = blocks;
  row.samples = count > 0 && end >= seq.tokens().size();
  // A decoding row that starts and ends in the last block of the table needs nothing, if that block
  // and the states are the sequence's own. Every lane has a block there, and no window has moved.
  const bool have_states = pool_.lanes().have_states();
  const std::uint64_t room = std::uint64_t{blocks} * pool_.block_size();
  const std::uint64_t reach = std::uint64_t{end} + step_.options.lookahead;
  if (!seq.owns_frontier() || reach > room || std::uint64_t{start} + pool_.block_size() <= room ||
      reach > pool_.capacity().max_length() || !row.samples ||
      (have_states && (count != 1 || !seq.can_lend_states(pool_)))) {
    note_needs(row);
  } else {
    row.borrows_states = have_states;
    seq.link({.step = &step_, .index = index}, end - start);
  }
  slots_ += end - start;
  shape_.width = std::max(shape_.width, row.blocks);
  shape_.blocks += row.blocks;
  add_lengths(shape_, end - start, end);
}

[[gnu::noinline]] void NewRows::note_needs(Row& row) {
  Sequence& seq = *row.seq;
  const Lanes& lanes = pool_.lanes();
  seq.check_not_fixed("make a row for");
  if (seq.overlaps() && row.count() == 0)
    fail(ErrorKind::kArgument, "count is 0, but the row of a sequence that is loading needs slots");
  if (seq.loading() > 0 && !seq.overlaps()) {
    fail(ErrorKind::kState, "a sequence that is loading ", seq.loading(),
         " tokens cannot join a step; finish its transfers, or call overlap() first");
  }
  row.blocks = pool_.blocks_for(row.end);
  growing_.push_back(&row);
  if (row.count() == 0) return;
  const std::uint64_t reach = std::uint64_t{row.end} + step_.options.lookahead;
  pool_.capacity().check_fits(std::max<std::uint64_t>(reach, seq.tokens().size()), "sequence");
  if (reach > row.end) row.blocks = pool_.blocks_for(static_cast<std::uint32_t>(reach));
  if (!seq.tokens().is_ordinary_from(row.start)) splices_.plan(step_, row);
  const bool may_share = !seq.owns_frontier() && row.start % pool_.block_size() != 0;
  for (std::uint32_t lane = 0; lane < lanes.with_tokens(); ++lane) {
    plan_.need(seq, lane, row.blocks);
    if (!may_share) continue;
    const BlockTable& table = seq.tables()[lane];
    const std::uint32_t position = row.start / pool_.block_size();
    if (lanes[lane].covers(position) &&
        (table.is_shared(pool_, position) || seq.has_row_on(lane, position, true))) {
      writers_.push_back({.row = &row, .lane = lane, .position = position, .copy = {}});
      plan_.trimming().write(seq, lane, position, step_);
    }
  }
  if (lanes.are_plain()) return;
  if (lanes.have_states()) plan_states(pool_, plan_, step_, row);
  if (reach > row.start + 1) check_row_fits(pool_, row);
}

std::uint64_t NewRows::prepare() {
  if (const std::uint64_t missing = plan_.prepare()) return missing;
  if (!writers_.empty()) reserve_more(step_.copies, writers_.size());
  for (auto& [row, lane, position, copy, copies] : writers_) {
    copies = !plan_.trimming().writes_in_place(*row->seq, lane, position);
    row->copied |= copies;
    copy.source = row->seq->tables()[lane].copy_ids(position, position + 1);
    row->seq->prepare_cut(position);
  }
  return 0;
}

void NewRows::apply() noexcept {
  plan_.apply();
  const std::uint32_t with_tokens = pool_.lanes().with_tokens();
  for (Row* row : growing_) {
    if (row->count() == 0) continue;
    row->seq->begin_row(*row);
    for (std::uint32_t lane = 0; lane < with_tokens; ++lane)
      plan_.assign(*row->seq, lane, row->blocks);
    if (!row->states().empty()) assign_states(pool_, plan_, *row);
  }
  splices_.apply(step_);
  for (Writer& writer : writers_) apply(writer);
  for (const Row* row : growing_) {
    row->seq->link({.step = &step_, .index = static_cast<std::uint32_t>(row - step_.rows.data())},
                   row->count());
  }
  step_.shape = shape_;
  step_.shape.rows = static_cast<std::uint32_t>(step_.rows.size());
  step_.shape.tokens = static_cast<std::uint32_t>(slots_);
  step_.shape.copies = static_cast<std::uint32_t>(step_.copies.size());
  step_.serial = pool_.transfers().serial();
}

void NewRows::apply(Writer& writer) noexcept {
  Sequence& seq = *writer.row->seq;
  const BlockTable& own = writer.copy.source;
  if (writer.copies) {
    writer.copy.target = plan_.next(own.group(), 1, seq.want().home)[0];
    seq.move_to_copy(writer.lane, writer.copy.source, writer.copy.target);
    step_.copies.push_back(std::move(writer.copy));
  } else if (seq.write_in_place(writer.lane, writer.position)) {
    // The block has become private, so the step's copies of it need references of their own.
    for (Copy& copy : step_.copies) {
      if (copy.source.group() != own.group() || copy.source.ids()[0] != own.ids()[0]) continue;
      copy.source.restart(writer.position);
      pool_.arena().retain(own.ids(), own.group());
    }
  }
}

}  // namespace

std::uint64_t Steps::add(Step& step, SequenceIds ids, std::span<const std::int32_t> counts,
                         SequenceIds victims, SequenceIds sources) {
  if (counts.size() != 1 && counts.size() != ids.size()) {
    fail(ErrorKind::kArgument, "there are ", ids.size(), " sequences but ", counts.size(),
         " counts; give one count, or one for each");
  }
  AllocationPlan plan(pool_, sequences_, victims);
  found_.resize(std::max(found_.size(), ids.size() + kPrefetchRows));
  std::ranges::transform(ids, found_.begin(), [this](SequenceId id) { return &sequences_.at(id); });
  NewRows rows(pool_, plan, step, growing_);
  rows.draft(sequences_, std::span(found_).first(ids.size()), counts, sources);
  if (const std::uint64_t missing = rows.prepare()) return missing;
  rows.apply();
  return 0;
}

}  // namespace kvcore
