#include "manager/spliced_rows.hpp"

#include <utility>

namespace kvcore {

SplicedRows::SplicedRows(const Step& step, std::uint32_t block_size) : shape(step.shape) {
  const auto stretch = [block_size](const Row& row, std::uint32_t start, std::uint32_t end) {
    return GroupRow{.first = row.ids(),
                    .start = start,
                    .end = end,
                    .blocks = (end + block_size - 1) / block_size,
                    .tokens = end - start};
  };
  for (const Row& row : step.rows) {
    stretches.push_back(stretch(row, row.start, row.end));
    stretches.back().spare = row.blocks - std::exchange(stretches.back().blocks, row.blocks);
    shape.blocks -= stretches.back().spare;
    stretches.back().samples = row.samples;
    stretches.back().version = row.stamp();
    owners.push_back(&row);
  }
  for (const Move& move : step.moves) {
    const Row& row = step.rows[move.row];
    const std::uint32_t start = std::exchange(stretches[move.row].start, move.slots.end);
    stretches[move.row].tokens = row.end - move.slots.end;
    shape.moves += move.slots.end - move.slots.begin;
    if (start == move.slots.begin) continue;
    stretches.push_back(stretch(row, start, move.slots.begin));
    owners.push_back(&row);
    shape.blocks += stretches.back().blocks;
  }
  shape.rows = static_cast<std::uint32_t>(stretches.size());
  shape.tokens -= shape.moves;
  shape.context = shape.max_query_len = shape.max_seq_len = 0;
  for (const GroupRow& each : stretches) add_lengths(shape, each.tokens, each.end);
}

}  // namespace kvcore
