// How entries are written to a caller's buffer, whatever its type and strides.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>
#include <type_traits>

#include "manager/group_rows.hpp"

namespace kvcore {

// A run of entries in a buffer, written front to back. `kPacked` lets the loops be vectorised.
template <class T, bool kPacked>
class Cursor {
 public:
  Cursor(void* data, std::ptrdiff_t stride, std::size_t size)
      : data_(static_cast<char*>(data)), stride_(stride), size_(size) {}

  void put(std::int64_t value) noexcept {
    const auto item = static_cast<T>(value);
    const std::ptrdiff_t stride = kPacked ? static_cast<std::ptrdiff_t>(sizeof(T)) : stride_;
    std::memcpy(data_ + (static_cast<std::ptrdiff_t>(at_++) * stride), &item, sizeof(T));
  }
  void put(Blocks values) noexcept {
    if constexpr (kPacked && std::is_same_v<T, BlockId>) {
      if (values.size() > 1) {
        std::memcpy(data_ + (at_ * sizeof(T)), values.data(), values.size_bytes());
        at_ += values.size();
        return;
      }
    }
    for (const std::int32_t value : values) put(value);
  }
  void seek(std::size_t index) noexcept { at_ = index; }
  void pad(std::int64_t value, std::size_t end = SIZE_MAX) noexcept {
    end = std::min(end, size_);
    while (at_ < end) put(value);
  }

 private:
  char* data_;
  std::ptrdiff_t stride_;
  std::size_t size_;
  std::size_t at_ = 0;
};

// Calls `write` with a function that makes cursors of the right kind.
template <class Write>
void with_cursors(std::size_t item_size, std::ptrdiff_t stride, Write write) {
  const auto as = [&]<class T, bool kPacked>() {
    write(
        [stride](void* data, std::size_t size) { return Cursor<T, kPacked>(data, stride, size); });
  };
  if (item_size == 1) {
    as.template operator()<std::int8_t, false>();
  } else if (item_size == 4) {
    stride == 4 ? as.template operator()<std::int32_t, true>()
                : as.template operator()<std::int32_t, false>();
  } else {
    stride == 8 ? as.template operator()<std::int64_t, true>()
                : as.template operator()<std::int64_t, false>();
  }
}

template <class Write>
void write_vector(const TableBuffer& buffer, Write write) {
  if (buffer.data == nullptr) return;
  with_cursors(buffer.item_size, buffer.row_stride,
               [&](auto cursor) { write(cursor(buffer.data, buffer.rows)); });
}

template <class Write>
void write_matrix_row(const TableBuffer& buffer, std::size_t index, Write write) {
  char* const data =
      static_cast<char*>(buffer.data) + (static_cast<std::ptrdiff_t>(index) * buffer.row_stride);
  with_cursors(buffer.item_size, buffer.column_stride,
               [&](auto cursor) { write(cursor(data, buffer.columns)); });
}

// The entries [from, end) of a row's table.
template <class R>
void write_pages(auto& out, const R& row, std::uint32_t from, std::uint32_t end) noexcept {
  if constexpr (std::is_same_v<R, GroupRow>) {
    while (row.per_block > 1 && from < end) {
      const std::uint32_t count =
          std::min(end - from, row.per_block - ((from + row.offset) % row.per_block));
      for (std::int64_t page = row.page(from), last = page + count; page < last; ++page)
        out.put(page);
      from += count;
    }
  }
  if (from < end) out.put(Blocks(row.ids() + from, end - from));
}

// Writes what differs from `line`.
template <class R>
[[gnu::noinline]] void write_line(const TableBuffers& to, std::size_t index, const R& row,
                                  WrittenTable::Line& line) {
  const TableBuffer& buffer = to[Field::kBlockTable];
  const std::uint32_t same = line.shared_with(row);
  write_matrix_row(buffer, index, [&](auto out) {
    out.seek(same);
    write_pages(out, row, same, row.blocks);
    out.pad(to.pad_block, line.filled);
    out.seek(std::max<std::size_t>(line.padded, row.blocks));
    out.pad(to.pad_block);
  });
  // A buffer that is narrower than before leaves old ids beyond its end.
  line = {.stamp = row.stamp(),
          .skipped = row.skipped(),
          .filled = row.blocks,
          .padded = std::max(line.filled > buffer.columns ? 0 : line.padded, buffer.columns)};
}

// Pads the block table's rows from `first` on. `lines` has one for each row of the buffer, or none
// if nothing is known of it.
inline void pad_lines(const TableBuffers& to, std::size_t first,
                      std::span<WrittenTable::Line> lines) {
  const TableBuffer& buffer = to[Field::kBlockTable];
  for (std::size_t i = first; i < buffer.rows; ++i) {
    WrittenTable::Line blank;
    WrittenTable::Line& line = lines.empty() ? blank : lines[i];
    if (line.filled > 0 || line.padded < buffer.columns) write_line(to, i, GroupRow(), line);
  }
}

}  // namespace kvcore
