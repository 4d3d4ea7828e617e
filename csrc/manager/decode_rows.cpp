#include "manager/decode_rows.hpp"

#include <algorithm>
#include <cstring>

#include "manager/table_cursors.hpp"

namespace kvcore {
namespace {

// The entries of a contiguous buffer, which need not be aligned.
template <class T>
class Column {
 public:
  explicit Column(const TableBuffer& buffer) : data_(static_cast<char*>(buffer.data)) {}

  static bool is(const TableBuffer& buffer) noexcept {
    return buffer.data != nullptr && buffer.item_size == sizeof(T) &&
           buffer.row_stride == sizeof(T);
  }
  void set(std::size_t index, std::int64_t value) const noexcept {
    const auto item = static_cast<T>(value);
    std::memcpy(data_ + (index * sizeof(T)), &item, sizeof(T));
  }
  void fill(std::size_t from, std::size_t to, std::int64_t value) const noexcept {
    for (; from < to; ++from) set(from, value);
  }

 private:
  char* data_;
};

// What a row with one slot lists in a group, and the block that it writes to.
struct Listed {
  const BlockId* ids;
  std::uint32_t blocks;
  std::uint32_t gone;
  std::uint64_t stamp;
  BlockId target;
};

// For any row that has let its sequence go on without it, or has states of its own.
Listed list_own(const Row& row, const Lane& lane, std::uint32_t number,
                std::uint32_t first_state) noexcept {
  if (lane.is_state() && row.borrows_states) {
    const Blocks state = row.seq->tables()[number].ids();
    return {state.data(), 1, 0, 0, state[0]};
  }
  if (lane.is_state()) {
    const Row::States& states = row.own->states[number - first_state];
    const Blocks input = states.input.ids();
    return {input.data(), static_cast<std::uint32_t>(input.size()), 0, 0, states.outputs[0].block};
  }
  const std::uint32_t gone = lane.first(row.blocks - 1);
  const Blocks ids = row.table(number).range(gone, row.blocks);
  return {ids.data(), row.blocks - gone, gone, row.stamp(number), ids.back()};
}

[[gnu::noinline]] void write_listed(const TableBuffers& to, std::size_t index, const BlockId* ids,
                                    std::uint32_t blocks, std::uint32_t gone, std::uint64_t stamp,
                                    WrittenTable::Line* line) {
  WrittenTable::Line blank;
  write_line(to, index, GroupRow{.first = ids, .blocks = blocks, .gone = gone, .version = stamp},
             line != nullptr ? *line : blank);
}

std::uint32_t only_lane(const Lanes& lanes, std::uint32_t group) noexcept {
  return static_cast<std::uint32_t>(std::ranges::find(lanes, group, &Lane::group) - lanes.begin());
}

}  // namespace

bool DecodeRows::serve(const BlockPool& pool, const Step& step, std::uint32_t group,
                       Geometry geometry) noexcept {
  return step.shape.max_query_len == 1 && step.shape.tokens == step.shape.rows &&
         step.options == StepOptions() && step.copies.empty() && step.moves.empty() &&
         geometry.is_whole() && pool.options().groups[group].sinks == 0;
}

bool DecodeRows::fill(const TableBuffers& buffers) noexcept {
  using enum Field;
  const auto are = [&](auto test, auto... fields) { return (test(buffers[fields]) && ...); };
  const TableBuffer& table = buffers[kBlockTable];
  return are(Column<std::int32_t>::is, kInputIds, kQueryStartLoc, kSeqLens, kCuSeqLensK) &&
         are(Column<std::int64_t>::is, kPositions, kSlotMapping) &&
         are(Column<std::int8_t>::is, kSamples) && table.data != nullptr &&
         table.item_size == sizeof(BlockId) && table.column_stride == sizeof(BlockId) &&
         are([](const TableBuffer& buffer) { return buffer.data == nullptr; }, kIndptr, kIndices,
             kLastPageLen) &&
         buffers.changes == nullptr;
}

DecodeRows::DecodeRows(const BlockPool& pool, const Step& step, std::uint32_t group) noexcept
    : step_(step),
      block_size_(pool.block_size()),
      number_(only_lane(pool.lanes(), group)),
      states_(pool.lanes().with_tokens()),
      lane_(pool.lanes()[number_]) {}

// The step's own shape is that of a full group. Only forgotten tokens outdate it.
StepShape DecodeRows::shape() const noexcept {
  StepShape shape = step_.shape;
  if (lane_.is_full()) return shape;
  shape.blocks = shape.context = shape.max_seq_len = 0;
  shape.width = lane_.is_state() ? 1 : 0;
  for (const Row& row : step_.rows) {
    if (lane_.is_state()) {
      add_lengths(shape, 1, row.end);
      shape.blocks += row.start > 0 ? 1 : 0;
      continue;
    }
    const std::uint32_t gone = lane_.first(row.blocks - 1);
    add_lengths(shape, 1, row.end - (gone * block_size_));
    shape.width = std::max(shape.width, row.blocks - gone);
    shape.blocks += row.blocks - gone;
  }
  return shape;
}

StepShape DecodeRows::shape_for(const TableBuffers& buffers) const noexcept {
  StepShape most = step_.shape;
  if (!lane_.is_full()) most.width = lane_.is_state() ? 1 : std::min(most.width, lane_.reach + 1);
  const bool holds = most.width <= buffers[Field::kBlockTable].columns && most.context <= INT32_MAX;
  return holds ? most : shape();
}

template <Lane::Kind kKind>
void DecodeRows::write_rows(const TableBuffers& to, std::span<WrittenTable::Line> lines) const {
  constexpr bool kIsState = kKind == Lane::Kind::kState;
  const Column<std::int32_t> inputs(to[Field::kInputIds]);
  const Column<std::int64_t> slots(to[Field::kSlotMapping]);
  const TableBuffer table = to[Field::kBlockTable];
  const std::int64_t block_size = block_size_;
  const std::uint32_t number = number_;
  const Lane lane = lane_;
  for (std::size_t i = 0; const Row& row : step_.rows) {
    Listed seen{};
    Token input = -1;
    if (row.own != nullptr) [[unlikely]] {
      seen = list_own(row, lane_, number, states_);
      if (const Tokens known = row.inputs(); !known.empty()) input = known[0];
    } else {
      const Sequence& seq = *row.seq;
      const BlockTable& own = seq.tables()[number];
      if constexpr (kIsState) {
        seen = {own.ids().data(), 1, 0, 0, own.last()};
      } else {
        const std::uint32_t gone = kKind == Lane::Kind::kFull ? 0 : lane.first(row.blocks - 1);
        const Blocks ids = own.range(gone, row.blocks);
        seen = {ids.data(), row.blocks - gone, gone, seq.stamp(),
                row.blocks == own.end() ? own.last() : ids.back()};
      }
      input = seq.token_at(row.start);
    }
    inputs.set(i, input);
    slots.set(i, kIsState
                     ? seen.target
                     : ((seen.target - (std::int64_t{row.blocks} - 1)) * block_size) + row.start);

    WrittenTable::Line* line = lines.empty() ? nullptr : &lines[i];
    if (line == nullptr || line->padded < table.columns || line->filled > seen.blocks)
        [[unlikely]] {
      write_listed(to, i, seen.ids, seen.blocks, seen.gone, seen.stamp, line);
    } else {
      const bool is_same =
          seen.stamp != 0 && seen.stamp == line->stamp && seen.gone == line->skipped;
      const std::uint32_t same = is_same ? line->filled : 0;
      if (same < seen.blocks) {
        char* const out = static_cast<char*>(table.data) +
                          (static_cast<std::ptrdiff_t>(i) * table.row_stride) +
                          (same * sizeof(BlockId));
        const std::size_t count = kIsState ? 1 : seen.blocks - same;
        const BlockId last = kIsState && row.own != nullptr ? seen.ids[0] : seen.target;
        count == 1 ? std::memcpy(out, &last, sizeof(BlockId))
                   : std::memcpy(out, seen.ids + same, count * sizeof(BlockId));
        *line = {seen.stamp, seen.gone, seen.blocks, line->padded};
      }
    }
    ++i;
  }

  // A pass of its own, since the one above has no registers to spare.
  const Column<std::int64_t> positions(to[Field::kPositions]);
  const Column<std::int32_t> lengths(to[Field::kSeqLens]);
  const Column<std::int32_t> sums(to[Field::kCuSeqLensK]);
  const Column<std::int8_t> samples(to[Field::kSamples]);
  std::int64_t sum = 0;
  sums.set(0, 0);
  for (std::size_t i = 0; const Row& row : step_.rows) {
    const std::int64_t gone = kKind == Lane::Kind::kWindow ? lane.first(row.blocks - 1) : 0;
    const std::int64_t length = row.end - (gone * block_size);
    positions.set(i, row.start);
    lengths.set(i, length);
    samples.set(i, row.samples ? 1 : 0);
    sums.set(++i, sum += length);
  }
  sums.fill(step_.rows.size() + 1, to[Field::kCuSeqLensK].rows, sum);
}

void DecodeRows::write(const TableBuffers& to, std::span<WrittenTable::Line> lines) const {
  using enum Field;
  lane_.is_full()    ? write_rows<Lane::Kind::kFull>(to, lines)
  : lane_.is_state() ? write_rows<Lane::Kind::kState>(to, lines)
                     : write_rows<Lane::Kind::kWindow>(to, lines);
  const std::uint32_t rows = step_.shape.rows;
  const Column<std::int32_t> starts(to[kQueryStartLoc]);
  for (std::size_t i = 0; i < rows; ++i) starts.set(i, static_cast<std::int32_t>(i));
  starts.fill(rows, to[kQueryStartLoc].rows, rows);
  Column<std::int32_t>(to[kInputIds]).fill(rows, to[kInputIds].rows, to.pad_token);
  Column<std::int64_t>(to[kPositions]).fill(rows, to[kPositions].rows, 0);
  Column<std::int64_t>(to[kSlotMapping]).fill(rows, to[kSlotMapping].rows, to.pad_slot);
  Column<std::int32_t>(to[kSeqLens]).fill(rows, to[kSeqLens].rows, 0);
  Column<std::int8_t>(to[kSamples]).fill(rows, to[kSamples].rows, 0);
  pad_lines(to, rows, lines);
}

}  // namespace kvcore
