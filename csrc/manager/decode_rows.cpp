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

char* line_at(const TableBuffer& table, std::size_t index) noexcept {
  return static_cast<char*>(table.data) + (static_cast<std::ptrdiff_t>(index) * table.row_stride);
}

// Brings a line of the block table up to date. Its entries must be contiguous BlockIds.
void write_ids(const TableBuffers& to, std::size_t index, Blocks ids, std::uint32_t gone,
               std::uint64_t stamp, WrittenTable::Line& line) {
  const TableBuffer& table = to[Field::kBlockTable];
  const auto size = static_cast<std::uint32_t>(ids.size());
  const GroupRow row{.first = ids.data(), .blocks = size, .gone = gone, .version = stamp};
  if (line.padded < table.columns || line.filled > size) return write_line(to, index, row, line);
  const std::uint32_t same = line.shared_with(row);
  char* const out = line_at(table, index);
  if (same < size)
    std::memcpy(out + (same * sizeof(BlockId)), &ids[same], (size - same) * sizeof(BlockId));
  line = {.stamp = stamp, .skipped = gone, .filled = size, .padded = line.padded};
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
      lane_(pool.lanes().in_pages(group)) {}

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

[[gnu::noinline]] void DecodeRows::write_row(const TableBuffers& to, std::size_t index,
                                             WrittenTable::Line* line) const {
  const Row& row = step_.rows[index];
  Blocks ids;
  std::uint32_t gone = 0;
  std::uint64_t stamp = 0;
  std::int64_t slot = 0;
  if (!lane_.is_state()) {
    gone = lane_.first(row.blocks - 1);
    ids = row.table(number_).range(gone, row.blocks);
    stamp = row.stamp(number_);
    slot = ((ids.back() - (std::int64_t{row.blocks} - 1)) * block_size_) + row.start;
  } else if (row.borrows_states) {
    ids = row.seq->tables()[number_].ids();
    slot = ids[0];
  } else {
    const Row::States& states = row.states()[number_ - states_];
    ids = states.input.ids();
    slot = states.outputs[0].block;
  }
  const Token input = !row.voided            ? row.seq->token_at(row.start)
                      : row.inputs().empty() ? -1
                                             : row.inputs()[0];
  Column<std::int32_t>(to[Field::kInputIds]).set(index, input);
  Column<std::int64_t>(to[Field::kSlotMapping]).set(index, slot);
  WrittenTable::Line blank;
  write_ids(to, index, ids, gone, stamp, line != nullptr ? *line : blank);
}

// Most rows borrow all that they have, end where their table does, and lack at most its last block
// in their line. Those need only what their sequences keep at hand.
template <Lane::Kind kKind>
void DecodeRows::write_patched(const TableBuffers& to, WrittenTable::Line* lines) const {
  const Column<std::int32_t> inputs(to[Field::kInputIds]);
  const Column<std::int64_t> slots(to[Field::kSlotMapping]);
  const TableBuffer table = to[Field::kBlockTable];
  const std::int64_t block_size = block_size_;
  const std::uint32_t number = number_;
  const Lane lane = lane_;
  const auto set_block = [&table](std::size_t row, std::size_t column, BlockId block) {
    std::memcpy(line_at(table, row) + (column * sizeof block), &block, sizeof block);
  };
  const std::span<const Row> rows = step_.rows;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (i + kPrefetchRows < rows.size()) Sequence::prefetch(rows[i + kPrefetchRows].seq);
    const Row& row = rows[i];
    WrittenTable::Line& line = lines[i];
    if (row.own == nullptr && line.padded >= table.columns) [[likely]] {
      const Sequence& seq = *row.seq;
      const BlockTable& own = seq.tables()[number];
      const BlockId last = own.last();
      if constexpr (kKind == Lane::Kind::kState) {
        if (line.filled == 1) [[likely]] {
          inputs.set(i, seq.token_at(row.start));
          slots.set(i, last);
          set_block(i, 0, last);
          continue;
        }
      } else {
        const std::uint32_t blocks = row.blocks;
        const std::uint32_t gone = kKind == Lane::Kind::kFull ? 0 : lane.first(blocks - 1);
        if (line.stamp == seq.stamp() && blocks - gone - line.filled <= 1 && blocks == own.end() &&
            (kKind == Lane::Kind::kFull || line.skipped == gone)) [[likely]] {
          if (line.filled < blocks - gone) set_block(i, line.filled++, last);
          const std::uint32_t start = row.start;
          inputs.set(i, seq.token_at(start));
          slots.set(i, ((last - (std::int64_t{blocks} - 1)) * block_size) + start);
          continue;
        }
      }
    }
    write_row(to, i, &lines[i]);
  }
}

template <Lane::Kind kKind>
void DecodeRows::write_rows(const TableBuffers& to, std::span<WrittenTable::Line> lines) const {
  if (!lines.empty()) write_patched<kKind>(to, lines.data());
  for (std::size_t i = 0; lines.empty() && i < step_.rows.size(); ++i) write_row(to, i, nullptr);

  const std::int64_t block_size = block_size_;
  const Lane lane = lane_;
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
