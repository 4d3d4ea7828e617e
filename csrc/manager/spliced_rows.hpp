#pragma once

#include <cstdint>
#include <vector>

#include "manager/group_rows.hpp"
#include "manager/sequence.hpp"

namespace kvcore {

// The stretches that a step with moves computes: the last of each of its rows, which may be empty,
// and then all the others.
struct SplicedRows {
  SplicedRows(const Step& step, std::uint32_t block_size);

  std::vector<GroupRow> stretches;
  std::vector<const Row*> owners;  // of each
  StepShape shape;
};

}  // namespace kvcore
