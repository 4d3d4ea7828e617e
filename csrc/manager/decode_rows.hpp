#pragma once

#include <cstdint>
#include <span>

#include "manager/group_rows.hpp"

namespace kvcore {

// As GroupRows, for a step in which every row has one slot. Nothing then needs a division or a list
// of rows, and two passes write all the tables.
class DecodeRows {
 public:
  // Is it such a step, with no option, copy or move, and has the group whole blocks and no sinks?
  [[nodiscard]] static bool serve(const BlockPool& pool, const Step& step, std::uint32_t group,
                                  Geometry geometry) noexcept;
  // Are these the tables of the dense form, contiguous and of the usual types?
  [[nodiscard]] static bool fill(const TableBuffers& buffers) noexcept;

  DecodeRows(const BlockPool& pool, const Step& step, std::uint32_t group) noexcept;

  [[nodiscard]] StepShape shape() const noexcept;
  // The same, or one that is no smaller if the buffers are sure to hold that.
  [[nodiscard]] StepShape shape_for(const TableBuffers& buffers) const noexcept;
  // All but the copies and the moves. `lines` are as for pad_lines().
  void write(const TableBuffers& to, std::span<WrittenTable::Line> lines) const;

 private:
  // These two write the input ids, the slots and the block table.
  void write_row(const TableBuffers& to, std::size_t index, WrittenTable::Line* line) const;
  template <Lane::Kind kKind>
  [[gnu::noinline]] void write_patched(const TableBuffers& to, WrittenTable::Line* lines) const;
  // All that depends on the rows.
  template <Lane::Kind kKind>
  void write_rows(const TableBuffers& to, std::span<WrittenTable::Line> lines) const;

  const Step& step_;
  std::uint32_t block_size_;
  std::uint32_t number_;  // of the group's lane
  std::uint32_t states_;  // the first recurrent lane
  Lane lane_;             // as its kernels see it, which may be less than a sequence holds
};

}  // namespace kvcore
