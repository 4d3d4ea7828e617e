// The calls that give sequences blocks, and take them from victims.
#include <algorithm>
#include <numeric>
#include <utility>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {
namespace {

// Rows count once the step's shape says so.
struct DropUnlinkedRows {
  Step& step;
  ~DropUnlinkedRows() { step.rows.erase(step.rows.begin() + step.shape.rows, step.rows.end()); }
};

bool has_row_in(const Sequence& seq, const Step& step) noexcept {
  for (RowRef at = seq.newest; at.step != nullptr; at = at.get()->older) {
    if (at.step == &step) return true;
  }
  return false;
}

}  // namespace

// A stale victim is an error even when none is needed, so that it shows before memory is short.
void Core::check_victims(SequenceIds victims) {
  for (const SequenceId id : victims) static_cast<void>(at(id));
}

Room Core::open_room() const noexcept {
  return {arena_, tree_,
          lanes_.groups() == 1 ? Budget(lanes_, available()) : Budget(lanes_, arena_)};
}

// Plans and prepares trim() and gather(). Sequences that this call has listed already are no
// victims.
std::uint64_t Core::plan(Room& room, SequenceIds victims) {
  std::vector<Sequence*> idle;
  for (const SequenceId id : room.budget().missing() > 0 ? victims : SequenceIds()) {
    Sequence& victim = at(id);
    if (std::exchange(victim.call, call_) != call_ && !victim.in_step() && victim.loading == 0) {
      idle.push_back(&victim);
    }
  }
  const std::uint64_t missing = room.plan(idle);
  for (const auto& [victim, keep] : room.cuts()) {
    prepare_cut(*victim, keep);
    if (tiers_.size() > 1 && !victim->away) victim->away = std::make_unique<Away>();
  }
  if (missing == 0) prepare_gather(room.demand());
  return missing;
}

void Core::trim(const Room& room) noexcept {
  for (const auto& [victim, keep] : room.cuts()) {
    value(victim->tables);
    if (tiers_.size() > 1) save_tail(*victim, keep);
    const std::uint32_t computed = std::min(victim->computed, keep * options_.block_size);
    totals_.trimmed_tokens += victim->fall_to(computed) - computed;
    count_hit(*victim);
    victim->reserved = std::min(victim->reserved, keep);
    cut(*victim, keep);
  }
  totals_.trimmed_blocks += room.trimmed();
}

void Core::prepare_gather(const Demand& demand) {
  gathered_.reserve(std::reduce(demand.begin(), demand.begin() + lanes_.groups()));
}

// Takes available blocks, free ones first, for draw().
void Core::gather(const Demand& demand) noexcept {
  gathered_.truncate(0);
  // All the groups at once: one that evicted for itself could spread over slabs that another needs.
  if (lanes_.groups() > 1) migration_.free_up(demand);
  for (std::uint32_t group = 0; group < lanes_.groups(); ++group) {
    dealt_[group] = gathered_.size();
    const std::span<BlockId> out(gathered_.extend(demand[group]), demand[group]);
    if (!tree_.is_plain()) {
      if (options_.domains == 1)
        migration_.take(out, {.group = static_cast<std::uint8_t>(group)}, kAny);
      continue;
    }
    // Evicted blocks skip the arena, which would only hand the same ids back.
    const std::size_t free = std::min<std::size_t>(out.size(), arena_.available());
    if (free > 0) arena_.allocate(out.last(free));
    tree_.evict(out.first(out.size() - free));
    tiers_[kDevice].totals.evicted_blocks += out.size() - free;
  }
}

// A group's next gathered blocks. With domains they are only now taken, when it is known for whom.
Blocks Core::draw(std::uint32_t group, std::uint32_t count, std::uint32_t home) noexcept {
  const std::span<BlockId> blocks(gathered_.data() + dealt_[group], count);
  dealt_[group] += count;
  if (options_.domains > 1) migration_.take(blocks, {}, home);
  return blocks;
}

// Lengthens a table with gathered blocks, to what a sequence of `blocks` blocks needs. Needs room.
void Core::deal(Sequence& seq, std::uint32_t lane, std::uint32_t blocks) noexcept {
  Table& table = seq.tables[lane];
  const std::uint32_t end = lanes_[lane].last(blocks);
  if (end > table.end()) table.blocks.append(draw(table.group, end - table.end(), seq.want.home));
}

std::uint32_t Core::reclaim(std::uint32_t blocks, SequenceIds victims) {
  check_victims(victims);
  ++call_;
  Room room(arena_, tree_, Budget(lanes_, 0));
  room.budget().need_units(blocks);
  plan(room, victims);
  const std::uint32_t before = available();
  trim(room);
  return available() - before;
}

std::uint64_t Core::reserve(Sequence& seq, std::uint32_t length, SequenceIds victims) {
  check_fits(length, "sequence");
  check_victims(victims);
  seq.call = ++call_;
  const std::uint32_t blocks = blocks_for(length);
  Room room = open_room();
  std::uint32_t lanes = 0;
  for (; lanes < lanes_.size() && lanes_[lanes].is_full(); ++lanes) {
    Table& table = seq.tables[lanes];
    room.budget().need(table.group, blocks - std::min(blocks, table.end()));
    table.blocks.reserve(blocks);
  }
  if (const std::uint64_t missing = plan(room, victims)) return missing;

  trim(room);
  gather(room.demand());
  for (std::uint32_t lane = 0; lane < lanes; ++lane) deal(seq, lane, blocks);
  if (lanes > 0) seq.reserved = std::max(seq.reserved, blocks);
  return 0;
}

// Either returns the blocks missing, or gathers them and decides which rows are copied.
std::uint64_t Core::make_room(Step& step, Needs& needs, SequenceIds victims) {
  if (lanes_.are_plain() && needs.writers.empty() && needs.blocks[0] <= available()) {
    prepare_gather(needs.blocks);
    gather(needs.blocks);
    return 0;
  }
  Room room = open_room();
  for (std::uint32_t group = 0; group < lanes_.groups(); ++group) {
    room.budget().need(group, needs.blocks[group]);
  }
  for (const Writer& writer : needs.writers) {
    room.write(*writer.row->seq, writer.lane, writer.position, step);
  }
  if (const std::uint64_t missing = plan(room, victims)) return missing;
  reserve_more(step.copies, needs.writers.size());
  for (auto& [row, lane, position, copy, copies] : needs.writers) {
    copies = !room.writes_in_place(*row->seq, lane, position);
    row->copied |= copies;
    copy.source.blocks.append(row->seq->tables[lane].range(position, position + 1));
    prepare_cut(*row->seq, position);
  }

  trim(room);
  gather(room.demand());
  return 0;
}

// The sequence's hold on the block passes to the step, and the sequence gets a new block.
void Core::move_to_copy(Step& step, Writer& writer) noexcept {
  Table& table = writer.row->seq->tables[writer.lane];
  Table& source = writer.copy.source;
  const std::uint32_t position = writer.position;
  hand_over(*writer.row->seq, writer.lane, position);
  source.group = table.group;
  source.restart(position);
  if (position < table.hold.end) {
    source.hold = tree_.part(table.hold, position, position + 1);
    table.hold = tree_.part(table.hold, table.base, position);
  }
  writer.copy.target = draw(table.group, 1, writer.row->seq->want.home)[0];
  table.blocks[position - table.base] = writer.copy.target;
  writer.row->seq->stamp = ++stamp_;
  step.copies.push_back(std::move(writer.copy));
  totals_.copied_blocks += lanes_.units(table.group, 1);
}

// The block becomes private to the sequence, and to the step's copies of it.
void Core::take_from_index(Step& step, const Writer& writer) noexcept {
  Table& table = writer.row->seq->tables[writer.lane];
  const ExtentId extent = tree_.extent_on(table.hold.run, table.path());
  if (tiers_.size() > 1) migration_.save(extent);
  table.hold = tree_.part(table.hold, table.base, writer.position);
  tree_.detach(extent);
  for (Copy& copy : step.copies) {
    if (copy.source.group != table.group || copy.source.blocks[0] != table.path()[writer.position])
      continue;
    copy.source.restart(writer.position);
    arena_.retain(copy.source.blocks.view(), table.group);
  }
}

// For a row that does not stay within a block that its sequence is known to own.
[[gnu::noinline]] void Core::note_needs(Row& row, Needs& needs) {
  Sequence& seq = *row.seq;
  if (seq.loading > 0) {
    fail(ErrorKind::kState, "a sequence that is loading ", seq.loading,
         " tokens cannot join a step; finish its transfers, or leave it out until then");
  }
  row.blocks = blocks_for(row.end);
  if (row.start == row.end) return;
  check_fits(std::max(row.end, seq.tokens.size()), "sequence");
  if (!seq.is_ordinary_from(row.start)) note_splices(row, needs);
  growing_.push_back(&row);
  const bool may_share = !seq.owns_frontier && row.start % options_.block_size != 0;
  for (std::uint32_t lane = 0; lane < lanes_.with_tokens(); ++lane) {
    Table& table = seq.tables[lane];
    if (const std::uint32_t end = lanes_[lane].last(row.blocks); end > table.end()) {
      needs.blocks[table.group] += end - table.end();
      table.blocks.reserve(end - table.base);
    }
    if (!may_share) continue;
    const std::uint32_t position = row.start / options_.block_size;
    if (lanes_[lane].covers(position) &&
        (position < table.hold.end || arena_.references(table.path()[position], table.group) > 1 ||
         has_row_on(seq, lane, position, true))) {
      needs.writers.push_back({.row = &row, .lane = lane, .position = position, .copy = {}});
    }
  }
  if (lanes_.are_plain()) return;
  if (lanes_.have_states()) plan_states(row, needs.blocks);
  if (row.end - row.start > 1) check_row_fits(row);
}

// Validates and fills the step's last rows, which no sequence links to yet. Returns the shape that
// the step would have.
StepShape Core::draft_rows(Step& step, SequenceIds ids, std::span<const std::int32_t> counts,
                           Needs& needs) {
  const std::uint64_t call = ++call_;
  const std::size_t count_stride = counts.size() == 1 ? 0 : 1;
  const std::int32_t* count = counts.data();
  Row* row = step.rows.data() + step.shape.rows;
  const std::uint64_t block_size = options_.block_size;
  for (const SequenceId& id : ids) {
    Sequence& seq = at(id);
    if (std::exchange(seq.call, call) == call || has_row_in(seq, step)) [[unlikely]] {
      fail(ErrorKind::kState, "a sequence can have only one row in a step, and sequence ",
           &id - ids.data(), " of this call would have two");
    }
    const std::int32_t more = *count;
    if (more < 0) fail(ErrorKind::kArgument, "count is ", more, " but cannot be negative");
    const std::uint32_t start = seq.frontier();
    const std::uint32_t end = start + static_cast<std::uint32_t>(more);
    const std::uint32_t blocks = seq.tables[0].end();
    row->seq = &seq;
    row->older = seq.newest;
    row->start = start;
    row->end = end;
    row->blocks = blocks;
    row->samples = more > 0 && end >= seq.tokens.size();
    const std::uint64_t room = blocks * block_size;
    if (!seq.owns_frontier || end > room || start + block_size <= room || end > max_length_ ||
        !row->samples) [[unlikely]] {
      note_needs(*row, needs);
    }
    ++row;
    count += count_stride;
  }

  StepShape shape = step.shape;
  std::uint64_t slots = shape.tokens;
  for (const Row& drafted : std::span(step.rows).subspan(shape.rows)) {
    slots += drafted.end - drafted.start;
    shape.width = std::max(shape.width, drafted.blocks);
    shape.blocks += drafted.blocks;
  }
  if (slots > kMaxLength) {
    fail(ErrorKind::kArgument, "the step would have ", slots, " slots; the most is ", kMaxLength);
  }
  shape.tokens = static_cast<std::uint32_t>(slots);
  return shape;
}

std::uint64_t Core::add(Step& step, SequenceIds ids, std::span<const std::int32_t> counts,
                        SequenceIds victims, SequenceIds sources) {
  if (counts.size() != 1 && counts.size() != ids.size()) {
    fail(ErrorKind::kArgument, "there are ", ids.size(), " sequences but ", counts.size(),
         " counts; give one count, or one for each");
  }
  check_victims(victims);
  const std::uint32_t first = step.shape.rows;
  const DropUnlinkedRows on_failure{step};
  step.rows.resize(first + ids.size());
  growing_.clear();
  Needs needs;
  for (const SequenceId id : sources) needs.sources.push_back(&at(id));
  StepShape shape = draft_rows(step, ids, counts, needs);
  for (Sequence* source : needs.sources) source->call = call_;
  reserve_more(step.moves, needs.splices.size());
  if (const std::uint64_t missing = make_room(step, needs, victims)) return missing;

  for (Row* row : growing_) {
    Sequence& seq = *row->seq;
    if (row->start == 0) seq.epoch = tree_.epoch();
    seq.has_started = true;
    for (std::uint32_t lane = 0; lane < lanes_.with_tokens(); ++lane) deal(seq, lane, row->blocks);
    seq.owns_frontier = row->states().empty() && seq.is_ordinary_from(row->end);
    if (!row->states().empty()) deal_states(*row);
  }
  if (!needs.splices.empty()) begin_splices(step, needs);
  for (Writer& writer : needs.writers) {
    Sequence& seq = *writer.row->seq;
    // A block that is written in place may still be the source of this step's copies.
    seq.owns_frontier &= writer.copies;
    if (writer.copies) {
      move_to_copy(step, writer);
    } else if (writer.position < seq.tables[writer.lane].hold.end) {
      take_from_index(step, writer);
    }
  }
  for (const Row& row : std::span(step.rows).subspan(first)) {
    row.seq->newest = {.step = &step, .index = shape.rows++};
    row.seq->scheduled += row.end - row.start;
  }
  shape.copies = static_cast<std::uint32_t>(step.copies.size());
  step.shape = shape;
  step.serial = transfers_.serial();
  return 0;
}

}  // namespace kvcore
