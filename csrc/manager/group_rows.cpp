#include "manager/group_rows.hpp"

#include <algorithm>
#include <utility>

namespace kvcore {

GroupRows::GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group, Geometry geometry)
    : step_(step),
      lanes_(lanes),
      geometry_(geometry),
      paged_(lanes.in_pages(group)),
      lane_(lanes.find(group, paged_.kind)),
      sinks_(lanes.find(group, Lane::Kind::kSinks)) {}

// All of a row but its ids.
GroupRow GroupRows::measure(const Row& row) const noexcept {
  const std::uint32_t size = geometry_.page_size;
  GroupRow seen{.tokens = row.count(), .samples = row.samples};
  if (paged_.is_window()) {
    const std::uint32_t start = step_.options.shift ? row.earliest() : row.start;
    seen.gone = paged_.first(start / size) - paged_.begin;
  }
  seen.start = row.start - (seen.gone * size);
  seen.end = geometry_.slots(seen.start + seen.tokens);
  if (paged_.is_state()) {
    seen.blocks = row.start > 0 && seen.tokens > 0 ? 1 : 0;
    return seen;
  }
  seen.blocks = geometry_.pages(seen.end);
  if (step_.options != StepOptions()) {
    // The engine may look up the slot of any of its tokens or of its lookahead.
    const std::uint32_t ahead = seen.tokens > 0 ? step_.options.lookahead : 0;
    seen.spare = ((seen.start + seen.tokens + ahead + size - 1) / size) - seen.blocks;
    seen.blocks += seen.spare;
  }
  return seen;
}

StepShape GroupRows::shape() const noexcept {
  StepShape shape = step_.shape;
  shape.copies = geometry_.per_block * static_cast<std::uint32_t>(std::ranges::count(
                                           step_.copies, paged_.group,
                                           [](const Copy& copy) { return copy.source.group(); }));
  shape.width = paged_.is_state() ? std::min(shape.rows, 1U) : 0;
  shape.blocks = shape.context = shape.max_seq_len = 0;
  for (const Row& row : step_.rows) {
    const GroupRow seen = measure(row);
    add_lengths(shape, seen.tokens, seen.end);
    shape.width = std::max(shape.width, seen.blocks);
    shape.blocks += seen.pages();
  }
  return shape;
}

std::span<const GroupRow> GroupRows::list() {
  rows_.resize(step_.rows.size());
  std::size_t pages = 0;
  for (GroupRow* seen = rows_.data(); const Row& row : step_.rows)
    pages += (*seen++ = measure(row)).blocks;
  if (sinks_ < lanes_.size()) joined_.reserve(pages);
  if (paged_.is_state()) lent_.reserve(rows_.size());
  for (GroupRow* seen = rows_.data(); const Row& row : step_.rows) {
    if (!paged_.is_state()) {
      if (seen->blocks > 0) find_pages(row, *seen);
      // A later row's copy may have replaced a block of only one of the two lanes.
      const bool has_own_sinks = sinks_ < lanes_.size() && row.stamp(sinks_) == 0;
      seen->version = has_own_sinks ? 0 : row.stamp(lane_);
    } else if (row.borrows_states) {
      seen->first = row.seq->tables()[lane_].ids().data();
      seen->outputs = {&lent_.emplace_back(Row::Output{.after = 1, .block = *seen->first}), 1};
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
void GroupRows::find_pages(const Row& row, GroupRow& seen) {
  const std::uint32_t per_block = geometry_.per_block;
  const auto point = [&](GroupRow& at, std::uint32_t lane, std::uint32_t page) {
    at.first = row.table(lane).range(page / per_block, page / per_block).data();
    at.per_block = per_block;
    at.offset = page % per_block;
  };
  if (sinks_ == lanes_.size()) return point(seen, lane_, seen.gone);

  const auto join = [&](std::uint32_t lane, std::uint32_t from, std::uint32_t to) {
    if (from >= to) return;
    GroupRow part;
    point(part, lane, from);
    if (per_block == 1) {
      joined_.insert(joined_.end(), part.first, part.first + (to - from));
      return;
    }
    for (std::uint32_t i = 0; i < to - from; ++i) joined_.push_back(part.page(i));
  };
  seen.first = joined_.data() + joined_.size();
  join(sinks_, 0, std::min(paged_.begin, seen.blocks));
  // The window's first pages may lie in the last block of the sinks.
  const std::uint32_t border = lanes_[sinks_].end * per_block;
  join(sinks_, paged_.begin + seen.gone, std::min(border, seen.blocks + seen.gone));
  join(lane_, std::max(border, paged_.begin + seen.gone), seen.blocks + seen.gone);
}

}  // namespace kvcore
