#include "manager/group_rows.hpp"

#include <algorithm>

namespace kvcore {
namespace {

Blocks blocks_of(const Row& row, const Lanes& lanes, std::uint32_t lane, std::uint32_t block_size) {
  const std::uint32_t first = lanes[lane].first(row.start / block_size);
  const std::uint32_t last = lanes[lane].last(row.blocks);
  return first == last ? Blocks() : row.table(lane).range(first, last);
}

}  // namespace

GroupRows::GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group,
                     std::uint32_t block_size)
    : shape_{.rows = step.shape.rows, .tokens = step.shape.tokens} {
  const auto own = std::ranges::find(lanes, group, &Lane::group);  // of two, the window
  const auto lane = static_cast<std::uint32_t>(own - lanes.begin());
  const std::uint32_t sinks = lanes.find(group, Lane::Kind::kSinks);
  rows_.reserve(step.rows.size());
  for (const Row& row : step.rows) {
    GroupRow seen{.start = row.start, .end = row.end, .samples = row.samples};
    Blocks blocks;
    if (!own->is_state()) {
      blocks = blocks_of(row, lanes, lane, block_size);
      const std::uint32_t gone = (own->first(row.start / block_size) - own->begin) * block_size;
      seen.start -= gone;
      seen.end -= gone;
      if (own->is_full()) seen.version = row.stamp(lane);
    } else if (!row.states().empty()) {
      const Row::States& states = row.states()[lane - lanes.with_tokens()];
      blocks = states.input.blocks.view();
      seen.outputs = states.outputs;
    }
    seen.first = blocks.data();
    seen.blocks = static_cast<std::uint32_t>(blocks.size());
    if (sinks < lanes.size()) {
      const Blocks head = blocks_of(row, lanes, sinks, block_size);
      joined_.insert(joined_.end(), head.begin(), head.end());
      joined_.insert(joined_.end(), blocks.begin(), blocks.end());
      seen.blocks += static_cast<std::uint32_t>(head.size());
    }
    shape_.width = std::max({shape_.width, seen.blocks, own->is_state() ? 1U : 0U});
    shape_.blocks += seen.blocks;
    rows_.push_back(seen);
  }
  if (sinks < lanes.size()) {
    for (const BlockId* next = joined_.data(); GroupRow& row : rows_) {
      row.first = std::exchange(next, next + row.blocks);
    }
  }
  shape_.copies = static_cast<std::uint32_t>(
      std::ranges::count(step.copies, group, [](const Copy& copy) { return copy.source.group; }));
}

}  // namespace kvcore
