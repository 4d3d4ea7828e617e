#include "manager/group_rows.hpp"

#include <algorithm>
#include <utility>

namespace kvcore {

GroupRows::GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group, Stripe stripe)
    : step_(step),
      lanes_(lanes),
      stripe_(stripe),
      // Of a group's two lanes, the window comes first.
      lane_(static_cast<std::uint32_t>(std::ranges::find(lanes, group, &Lane::group) -
                                       lanes.begin())),
      sinks_(lanes.find(group, Lane::Kind::kSinks)) {}

// The blocks that have left its window.
std::uint32_t GroupRows::gone(const Row& row) const noexcept {
  const Lane& lane = lanes_[lane_];
  if (!lane.is_window()) return 0;
  const std::uint32_t start = step_.options.shift ? row.earliest() : row.start;
  return lane.first(start / stripe_.block_size) - lane.begin;
}

// The blocks that only the dense table lists, since the row has no slot in them.
std::uint32_t GroupRows::spare(const Row& row) const noexcept {
  return step_.options == StepOptions() ? 0 : row.blocks - stripe_.blocks(row.end);
}

// Its entries in the dense table of a group with tokens.
std::uint32_t GroupRows::listed(const Row& row, std::uint32_t skipped) const noexcept {
  return stripe_.is_whole() ? row.blocks - skipped : stripe_.blocks(row.end) + spare(row);
}

// Its entry of kSeqLens.
std::uint32_t GroupRows::length(const Row& row, std::uint32_t skipped) const noexcept {
  return stripe_.is_whole() ? row.end - (skipped * stripe_.block_size) : stripe_.count(row.end);
}

StepShape GroupRows::shape() const noexcept {
  const Lane& lane = lanes_[lane_];
  StepShape shape = step_.shape;
  shape.copies = static_cast<std::uint32_t>(std::ranges::count(
      step_.copies, lane.group, [](const Copy& copy) { return copy.source.group(); }));
  shape.width = lane.is_state() ? std::min(shape.rows, 1U) : 0;
  shape.blocks = 0;
  for (const Row& row : step_.rows) {
    const std::uint32_t skipped = gone(row);
    add_lengths(shape, row.count(), length(row, skipped));
    std::uint32_t blocks = listed(row, skipped);
    if (lane.is_state()) blocks = row.start > 0 && row.start < row.end ? 1 : 0;
    shape.width = std::max(shape.width, blocks);
    shape.blocks += lane.is_state() ? blocks : blocks - spare(row);
  }
  return shape;
}

std::span<const GroupRow> GroupRows::list() {
  const Lane& lane = lanes_[lane_];
  rows_.resize(step_.rows.size());
  if (sinks_ < lanes_.size()) {
    std::size_t blocks = 0;
    for (const Row& row : step_.rows) blocks += listed(row, gone(row));
    joined_.reserve(blocks);
  }
  for (GroupRow* seen = rows_.data(); const Row& row : step_.rows) {
    const std::uint32_t skipped = gone(row);
    *seen = {.start = row.start - (skipped * stripe_.block_size),
             .end = length(row, skipped),
             .tokens = row.count(),
             .samples = row.samples};
    if (!lane.is_state()) {
      seen->blocks = listed(row, skipped);
      seen->spare = spare(row);
      if (seen->blocks > 0) seen->first = ids_of(row, skipped);
      // A later row's copy may have replaced a block of only one of the two lanes.
      const bool has_own_sinks = sinks_ < lanes_.size() && row.stamp(sinks_) == 0;
      seen->version = has_own_sinks ? 0 : row.stamp(lane_);
      seen->gone = skipped;
    } else if (!row.states().empty()) {
      const Row::States& states = row.states()[lane_ - lanes_.with_tokens()];
      seen->first = states.input.ids().data();
      seen->blocks = static_cast<std::uint32_t>(states.input.ids().size());
      seen->outputs = states.outputs;
    }
    ++seen;
  }
  return rows_;
}

// Needs room in joined_.
const BlockId* GroupRows::ids_of(const Row& row, std::uint32_t skipped) {
  const Lane& lane = lanes_[lane_];
  const Blocks own = row.table(lane_).range(lane.begin + skipped, lane.last(row.blocks));
  if (sinks_ == lanes_.size()) return own.data();
  const Blocks head = row.table(sinks_).range(0, lanes_[sinks_].last(row.blocks));
  const std::size_t start = joined_.size();
  joined_.insert(joined_.end(), head.begin(), head.end());
  joined_.insert(joined_.end(), own.begin(), own.end());
  return joined_.data() + start;
}

}  // namespace kvcore
