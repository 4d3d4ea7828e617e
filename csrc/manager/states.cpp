// Recurrent states. A row starts from one and writes others, of which its commit keeps the one that
// the sequence goes on from, and caches the checkpoints.
#include <algorithm>
#include <utility>

#include "manager/core.hpp"

namespace kvcore {

bool Core::is_checkpoint(const Sequence& seq, const Lane& lane,
                         std::uint32_t tokens) const noexcept {
  const std::uint32_t blocks = tokens / options_.block_size;
  return tokens % options_.block_size == 0 && blocks <= seq.publish_limit &&
         ((lane.checkpoint > 0 && blocks % lane.checkpoint == 0) ||
          std::ranges::count(seq.landmarks, blocks) > 0);
}

// Decides after which of its tokens a new row writes a state.
void Core::plan_states(Row& row, Demand& demand) {
  Sequence& seq = *row.seq;
  const std::uint32_t size = options_.block_size;
  // A commit may end on the last known token, or on any draft.
  const std::uint32_t every_from = std::clamp(seq.tokens.size(), row.start + 1, row.end);
  std::vector<Row::States>& all = row.make_own().states;
  for (std::uint32_t lane = lanes_.with_tokens(); lane < lanes_.size(); ++lane) {
    Table& table = seq.tables[lane];
    Row::States& states = all.emplace_back();
    states.input.group = table.group;
    states.input.blocks.reserve(1);
    table.blocks.reserve(1);
    for (std::uint32_t end = row.start - (row.start % size) + size; end < every_from; end += size) {
      if (is_checkpoint(seq, lanes_[lane], end)) states.outputs.push_back({end - row.start});
    }
    for (std::uint32_t end = every_from; end <= row.end; ++end) {
      states.outputs.push_back({end - row.start});
    }
    // Without its old tokens, a sequence could not compute a lost state again.
    states.in_place = !seq.in_step() && !seq.gaps && row.end <= seq.tokens.size() &&
                      table.hold.end < table.end() &&
                      arena_.references(table.blocks[0], table.group) == 1;
    demand[table.group] += states.outputs.size() - (states.in_place ? 1 : 0);
  }
}

// Before the row is linked.
void Core::deal_states(Row& row) noexcept {
  const Row* before = row.older.get();
  while (before != nullptr && (before->voided || before->start == before->end)) {
    before = before->older.get();
  }
  for (std::uint32_t lane = lanes_.with_tokens(); lane < lanes_.size(); ++lane) {
    const std::uint32_t index = lane - lanes_.with_tokens();
    Row::States& states = row.own->states[index];
    Table& input = states.input;
    const Table& table = row.seq->tables[lane];
    if (before != nullptr) {
      input.restart(before->blocks - 1);
      input.blocks.push(before->own->states[index].outputs.back().block);
      arena_.retain(input.blocks.view(), input.group);
    } else {
      input.restart(table.base);
      input.blocks.append(table.blocks.view());
      input.hold = share(table, table.base, table.end());
    }
    for (Row::Output& output : states.outputs) {
      const bool is_input = states.in_place && &output == &states.outputs.back();
      output.block = is_input ? input.blocks[0] : draw(input.group, 1, kAny)[0];
      if (is_input) arena_.retain({&output.block, 1}, input.group);
    }
  }
}

// After its sequence's `computed` has moved, and the row has let go of its inputs.
void Core::commit_states(Row& row) noexcept {
  Sequence& seq = *row.seq;
  if (seq.computed <= row.start) return;
  for (std::uint32_t lane = lanes_.with_tokens(); lane < lanes_.size(); ++lane) {
    const std::uint32_t index = lane - lanes_.with_tokens();
    Table& table = seq.tables[lane];
    for (Row::Output& output : row.own->states[index].outputs) {
      const std::uint32_t end = row.start + output.after;
      const bool is_kept = seq.epoch == tree_.epoch() && is_checkpoint(seq, lanes_[lane], end);
      if (end > seq.computed || (end < seq.computed && !is_kept)) continue;
      drop(table, 0);
      table.restart(blocks_for(end) - 1);
      table.blocks.push(std::exchange(output.block, Row::Output::kTaken));
      if (!is_kept || !publish(seq, lane, table.end())) continue;
      // Later rows that start from it must now hold it as the tree does.
      for (Row* later = seq.newest.get(); later != nullptr; later = later->older.get()) {
        Table* input = later->states().empty() ? nullptr : &later->own->states[index].input;
        if (input == nullptr || !std::ranges::equal(input->blocks.view(), table.blocks.view()))
          continue;
        arena_.free(table.blocks.view(), table.group);
        input->hold = share(table, table.base, table.end());
      }
    }
  }
}

void Core::free_outputs(const Step& step) noexcept {
  for (const Row& row : step.rows) {
    for (const Row::States& states : row.states()) {
      for (const Row::Output& output : states.outputs) {
        if (output.block != Row::Output::kTaken)
          arena_.free({&output.block, 1}, states.input.group);
      }
    }
  }
}

}  // namespace kvcore
