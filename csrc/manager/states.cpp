#include "manager/states.hpp"

#include <algorithm>

namespace kvcore {

void plan_states(BlockPool& pool, AllocationPlan& plan, Row& row) {
  Sequence& seq = *row.seq;
  const Lanes& lanes = pool.lanes();
  const std::uint32_t size = pool.block_size();
  // A commit may end on the last known token, or on any draft.
  const std::uint32_t every_from = std::clamp(seq.tokens().size(), row.start + 1, row.end);
  std::vector<Row::States>& all = row.make_own().states;
  for (std::uint32_t lane = lanes.with_tokens(); lane < lanes.size(); ++lane) {
    const BlockTable& table = seq.tables()[lane];
    Row::States& states = all.emplace_back(Row::States{.input = BlockTable(table.group(), 0)});
    states.input.reserve(1);
    seq.prepare_table(lane, 1);
    for (std::uint32_t end = row.start - (row.start % size) + size; end < every_from; end += size) {
      if (seq.is_checkpoint(lanes[lane], end)) states.outputs.push_back({end - row.start});
    }
    for (std::uint32_t end = every_from; end <= row.end; ++end) {
      states.outputs.push_back({end - row.start});
    }
    // Without its old tokens, a sequence could not compute a lost state again.
    states.in_place = !seq.in_step() && !seq.tokens().gaps && row.end <= seq.tokens().size() &&
                      !table.ids().empty() && !table.is_shared(pool, table.base());
    plan.need(table.group(), states.outputs.size() - (states.in_place ? 1 : 0));
  }
}

void assign_states(BlockPool& pool, AllocationPlan& plan, Row& row) noexcept {
  const Row* before = row.older.get();
  while (before != nullptr && (before->voided || before->count() == 0))
    before = before->older.get();
  for (std::uint32_t index = 0; index < row.states().size(); ++index) {
    Row::States& states = row.own->states[index];
    BlockTable& input = states.input;
    const BlockTable& table = row.seq->tables()[pool.lanes().with_tokens() + index];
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
