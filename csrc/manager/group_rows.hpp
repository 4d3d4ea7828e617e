#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "manager/records.hpp"

namespace kvcore {

// A row as one group's kernels see it: its slots count only the blocks that it lists.
struct GroupRow {
  const BlockId* first = nullptr;
  std::uint32_t start = 0;
  std::uint32_t end = 0;
  std::uint32_t blocks = 0;
  std::uint64_t version = 0;
  bool samples = false;
  std::span<const Row::Output> outputs;  // of a recurrent group

  [[nodiscard]] const BlockId* ids() const noexcept { return first; }
  [[nodiscard]] std::uint64_t stamp() const noexcept { return version; }
};

class GroupRows {
 public:
  GroupRows(const Step& step, const Lanes& lanes, std::uint32_t group, std::uint32_t block_size);

  [[nodiscard]] std::span<const GroupRow> rows() const noexcept { return rows_; }
  [[nodiscard]] const StepShape& shape() const noexcept { return shape_; }

 private:
  std::vector<GroupRow> rows_;
  std::vector<BlockId> joined_;  // sinks and windows
  StepShape shape_;
};

}  // namespace kvcore
