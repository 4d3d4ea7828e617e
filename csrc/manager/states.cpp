#include "manager/states.hpp"

#include <algorithm>

namespace kvcore {
namespace {

// Visits the lengths after which a row with the slots [start, end) writes a state.
template <class Visit>
void for_each_output(const Sequence& seq, const Lane& lane, std::uint32_t start, std::uint32_t end,
                     Visit visit) {
  // A commit may end on the last known token, or on any draft.
  const std::uint32_t every_from = std::clamp(seq.tokens().size(), start + 1, end);
  for (std::uint32_t at = start; at + 1 < every_from;) {
    at = seq.next_stop(lane, at);
    if (at < every_from && seq.is_checkpoint(lane, at)) visit(at);
  }
  for (std::uint32_t at = every_from; at <= end; ++at) visit(at);
}

bool is_cached(const BlockTable& state) noexcept { return state.hold().end > state.base(); }

}  // namespace

void plan_states(BlockPool& pool, AllocationPlan& plan, Step& step, Row& row) {
  Sequence& seq = *row.seq;
  const Lanes& lanes = pool.lanes();
  seq.hand_over_states();
  Row::Own& own = step.owns.of(row);
  own.states.resize(lanes.size() - lanes.with_tokens());
  own.has_states = true;
  for (std::uint32_t lane = lanes.with_tokens(); lane < lanes.size(); ++lane) {
    const BlockTable& table = seq.tables()[lane];
    Row::States& states = own.states[lane - lanes.with_tokens()];
    if (states.input.group() != table.group()) states.input = BlockTable(table.group(), 0);
    states.outputs.clear();
    states.input.reserve(1);
    seq.prepare_table(lane, 1);
    for_each_output(seq, lanes[lane], row.start, row.end,
                    [&](std::uint32_t end) { states.outputs.push_back({end - row.start}); });
    // Without its old tokens, a sequence could not compute a lost state again.
    states.in_place = !seq.in_step() && !seq.tokens().gaps && row.end <= seq.tokens().size() &&
                      !table.ids().empty() &&
                      (is_cached(table) ? table.extent(pool.tree(), table.hold().run).holders() == 1
                                        : !table.is_shared(pool, table.base()));
    plan.need(table.group(), states.outputs.size() - (states.in_place ? 1 : 0));
  }
}

// The cache keeps such a state, unless it has a twin or the room for another is missing.
void plan_cached_states(const BlockPool& pool, AllocationPlan& plan, const Step& step,
                        std::span<Row* const> rows) {
  const auto for_each = [&](auto visit) {
    for (const Row* row : rows) {
      for (std::uint32_t index = 0; index < row->states().size(); ++index) {
        const std::uint32_t lane = pool.lanes().with_tokens() + index;
        const BlockTable& table = row->seq->tables()[lane];
        Row::States& states = row->own->states[index];
        if (states.in_place && is_cached(table)) visit(*row->seq, lane, table, states);
      }
    }
  };
  Demand others{};
  bool has_twins = false;
  for_each([&](Sequence&, std::uint32_t, const BlockTable& table, Row::States&) {
    ++others[table.group()];
    has_twins |= spare_extents(pool.tree(), table.hold().run, table.group()) > 0;
  });
  const bool keeps_all = !has_twins && plan.has_room_for(others);
  for_each([&](Sequence& seq, std::uint32_t lane, const BlockTable& table, Row::States& states) {
    if (!keeps_all) return plan.trimming().write(seq, lane, table.base(), step);
    states.in_place = false;
    plan.need(table.group(), 1);
  });
}

void assign_states(BlockPool& pool, AllocationPlan& plan, Row& row) noexcept {
  const Row* before = row.older.get();
  while (before != nullptr && (before->voided || before->count() == 0))
    before = before->older.get();
  for (std::uint32_t index = 0; index < row.states().size(); ++index) {
    Row::States& states = row.own->states[index];
    BlockTable& input = states.input;
    const std::uint32_t lane = pool.lanes().with_tokens() + index;
    const BlockTable& table = row.seq->tables()[lane];
    if (states.in_place && is_cached(table)) {
      states.in_place = plan.trimming().writes_in_place(*row.seq, lane, table.base());
      if (states.in_place) row.seq->write_in_place(lane, table.base());
    }
    if (before != nullptr) {
      input.restart(pool.blocks_for(before->end) - 1);
      input.extend({&before->states()[index].outputs.back().block, 1});
      pool.arena().retain(input.ids(), input.group());
    } else {
      input.restart(table.base());
      input.extend(table.ids());
      input.share(pool, table, table.base(), table.end());
    }
    for (Row::Output& output : states.outputs) {
      const bool is_input = states.in_place && &output == &states.outputs.back();
      output.block = is_input ? input.ids()[0] : plan.next(input.group(), 1, kAny)[0];
      if (is_input) pool.arena().retain(input.ids(), input.group());
    }
  }
}

std::uint64_t row_footprint(const BlockPool& pool, const Sequence& seq, std::uint32_t count) {
  const std::uint64_t length = std::uint64_t{seq.frontier()} + count;
  if (length > kMaxLength) pool.capacity().refuse_length(length, "sequence");
  const auto end = static_cast<std::uint32_t>(length);
  const Lanes& lanes = pool.lanes();
  Demand blocks{};
  for (std::uint32_t number = 0; number < lanes.size(); ++number) {
    const Lane& lane = lanes[number];
    std::uint64_t& own = blocks[lane.group];
    if (!lane.is_state()) {
      own += std::max(seq.tables()[number].end(), lane.last(pool.blocks_for(end))) -
             lane.first(seq.computed() / pool.block_size());
      continue;
    }
    own = seq.computed() > 0 ? 1 : 0;
    for (const Row* row = seq.newest().get(); row != nullptr; row = row->older.get()) {
      own += row->borrows_states ? 1 : 0;
      if (!row->states().empty()) own += row->states()[number - lanes.with_tokens()].outputs.size();
    }
    if (count > 0) for_each_output(seq, lane, seq.frontier(), end, [&](auto) { ++own; });
  }
  return pool.capacity().units_for(blocks);
}

void free_outputs(BlockPool& pool, const Step& step) noexcept {
  for (const Row& row : step.rows) {
    for (const Row::States& states : row.states()) {
      for (const Row::Output& output : states.outputs) {
        if (output.block != Row::Output::kTaken)
          pool.arena().free({&output.block, 1}, states.input.group());
      }
    }
  }
}

}  // namespace kvcore
