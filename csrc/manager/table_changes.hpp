// What a step is about to change in a dense block table, for those who keep a copy of that table.
#pragma once

#include <span>

#include "manager/group_rows.hpp"

namespace kvcore {

// `lines` describe the block table of `buffers`, as far as anything is known of it.
TableChanges list_changes(std::span<const GroupRow> rows, std::span<const WrittenTable::Line> lines,
                          const TableBuffers& buffers);

}  // namespace kvcore
