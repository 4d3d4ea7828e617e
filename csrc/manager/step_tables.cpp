#include "manager/step_tables.hpp"

#include <algorithm>
#include <functional>
#include <optional>
#include <type_traits>

#include "containers/fail.hpp"
#include "manager/decode_rows.hpp"
#include "manager/spliced_rows.hpp"
#include "manager/table_changes.hpp"
#include "manager/table_cursors.hpp"

namespace kvcore {
namespace {

void validate(Field field, const TableBuffer& buffer, const StepShape& step, std::int64_t widest) {
  const char* name = kFieldNames.at(static_cast<std::size_t>(field));
  const FieldShape shape = shape_of(field, step);
  if (buffer.rows < shape.rows) {
    fail(ErrorKind::kArgument, "the step needs ", shape.rows,
         is_matrix(field) ? " rows" : " entries", " of ", name, " but the buffer has ",
         buffer.rows);
  }
  if (is_matrix(field) && buffer.columns < shape.columns) {
    fail(ErrorKind::kArgument, "the step needs ", shape.columns, " columns of ", name,
         " but the buffer has ", buffer.columns);
  }
  if (buffer.item_size != 8 && buffer.item_size != 4 &&
      (buffer.item_size != 1 || field != Field::kSamples)) {
    fail(ErrorKind::kArgument, name, " needs a buffer of int32 or int64");
  }
  if (buffer.item_size == 4 && widest != static_cast<std::int32_t>(widest)) {
    fail(ErrorKind::kArgument, name, " can hold ", widest, ", which needs a buffer of int64");
  }
}

void validate(const TableBuffers& buffers, const StepShape& step, std::int64_t slots) {
  for (std::size_t i = 0; i < kFieldCount; ++i) {
    const auto field = static_cast<Field>(i);
    if (buffers[field].data == nullptr) continue;
    std::int64_t widest = 0;
    if (field == Field::kIndptr) widest = static_cast<std::int64_t>(step.blocks);
    if (field == Field::kCuSeqLensK) widest = static_cast<std::int64_t>(step.context);
    if (field == Field::kMoves && step.moves > 0) widest = slots - 1;
    if (field == Field::kSlotMapping) {
      validate(field, buffers[field], step, buffers.pad_slot);
      widest = slots - 1;
    }
    validate(field, buffers[field], step, widest);
  }
}

void write_tokens(std::span<const Row> rows, bool has_gaps, const TableBuffers& to) {
  write_vector(to[Field::kInputIds], [&](auto out) {
    for (const Row& row : rows) {
      if (row.end - row.start == 1 && !row.voided) [[likely]] {
        out.put(row.seq->token_at(row.start));
        continue;
      }
      const Tokens known = row.inputs();
      out.put(known);
      for (std::size_t i = row.start + known.size(); i < row.end; ++i) out.put(-1);
    }
    out.pad(to.pad_token);
  });
  write_vector(to[Field::kPositions], [&](auto out) {
    if (has_gaps) {
      for (const Row& row : rows) {
        for (std::uint32_t i = row.start; i < row.end; ++i) out.put(row.position_of(i));
      }
      return out.pad(0);
    }
    for (const Row& row : rows) {
      if (row.end - row.start == 1) {
        out.put(row.start);
        continue;
      }
      for (std::uint32_t i = row.start, end = row.end; i < end; ++i) out.put(i);
    }
    out.pad(0);
  });
}

void write_tokens(const SplicedRows& spliced, const TableBuffers& to) {
  const auto each = [&](Field field, auto value, std::int64_t padding) {
    write_vector(to[field], [&](auto out) {
      for (auto row = spliced.owners.begin(); const GroupRow& stretch : spliced.stretches) {
        for (std::uint32_t i = stretch.start; i < stretch.end; ++i) out.put(value(**row, i));
        ++row;
      }
      out.pad(padding);
    });
  };
  each(
      Field::kInputIds,
      [](const Row& row, std::uint32_t slot) {
        const Tokens known = row.inputs();
        return slot - row.start < known.size() ? known[slot - row.start] : -1;
      },
      to.pad_token);
  each(Field::kPositions, std::mem_fn(&Row::position_of), 0);
}

// For whole blocks with a slot for each token. `R` is Row, for plain lanes, or GroupRow.
template <class R>
void write_slots(std::span<const R> rows, std::uint32_t block_size, const TableBuffers& to) {
  write_vector(to[Field::kSlotMapping], [&, block_size](auto out) {
    for (const R& row : rows) {
      const BlockId* ids = row.ids();
      if (row.end - row.start == 1) {
        const std::int64_t last = row.pages() - 1;
        out.put(((ids[last] - last) * block_size) + row.start);
        continue;
      }
      for (std::int64_t at = row.start, block = at / block_size; at < row.end; ++block) {
        const std::int64_t shift = (ids[block] - block) * block_size;
        const std::int64_t stop = std::min<std::int64_t>(row.end, (block + 1) * block_size);
        for (; at < stop; ++at) out.put(at + shift);
      }
    }
    out.pad(to.pad_slot);
  });
}

// For any geometry. A token has a slot if it fills one.
void write_slots(std::span<const GroupRow> rows, Geometry geometry, const TableBuffers& to) {
  write_vector(to[Field::kSlotMapping], [&](auto out) {
    const std::uint32_t size = geometry.page_slots();
    for (const GroupRow& row : rows) {
      std::uint32_t slot = geometry.slots(row.start);
      for (std::uint32_t at = row.start; at < row.start + row.tokens; ++at) {
        if (geometry.slots(at + 1) == slot) {
          out.put(to.pad_slot);
          continue;
        }
        out.put((std::int64_t{row.page(slot / size)} * size) + (slot % size));
        ++slot;
      }
    }
    out.pad(to.pad_slot);
  });
}

void write_outputs(std::span<const GroupRow> rows, const TableBuffers& to) {
  write_vector(to[Field::kSlotMapping], [&](auto out) {
    for (const GroupRow& row : rows) {
      for (std::uint32_t done = 0; const auto& [after, block] : row.outputs) {
        while (++done < after) out.put(to.pad_slot);
        out.put(block);
      }
    }
    out.pad(to.pad_slot);
  });
}

template <class R>
void write_rows(std::span<const R> rows, std::uint32_t block_size, const TableBuffers& to) {
  const auto each = [&](Field field, auto value, std::int64_t padding) {
    write_vector(to[field], [&](auto out) {
      for (const R& row : rows) out.put(value(row));
      out.pad(padding);
    });
  };
  const auto offsets = [&](Field field, auto size) {
    write_vector(to[field], [&](auto out) {
      std::int64_t total = 0;
      out.put(total);
      for (const R& row : rows) out.put(total += size(row));
      out.pad(total);
    });
  };
  offsets(Field::kQueryStartLoc, [](const R& row) { return row.count(); });
  offsets(Field::kCuSeqLensK, [](const R& row) { return row.end; });
  offsets(Field::kIndptr, [](const R& row) { return row.pages(); });
  each(Field::kSeqLens, [](const R& row) { return row.end; }, 0);
  each(Field::kSamples, [](const R& row) { return row.samples ? 1 : 0; }, 0);
  each(
      Field::kLastPageLen,
      [=](const R& row) {
        const std::int64_t used = row.end - ((std::int64_t{row.pages()} - 1) * block_size);
        return row.pages() == 0 ? 0 : std::min<std::int64_t>(block_size, used);
      },
      0);
  write_vector(to[Field::kIndices], [&](auto out) {
    for (const R& row : rows) write_pages(out, row, 0, row.pages());
    out.pad(to.pad_block);
  });
}

// `lines` has one for each row of the buffer, or none if nothing is known of it.
template <class R>
void write_block_table(std::span<const R> rows, std::span<WrittenTable::Line> lines,
                       const TableBuffers& to) {
  const TableBuffer& buffer = to[Field::kBlockTable];
  if (buffer.data == nullptr) return;
  std::size_t i = 0;
  if (!lines.empty()) {
    const std::size_t columns = buffer.columns;
    for (WrittenTable::Line* line = lines.data(); i < rows.size(); ++i, ++line) {
      const std::uint64_t stamp = rows[i].stamp();
      if (stamp == 0 || stamp != line->stamp || rows[i].blocks != line->filled ||
          (std::is_same_v<R, GroupRow> && rows[i].skipped() != line->skipped) ||
          columns > line->padded) {
        write_line(to, i, rows[i], *line);
      }
    }
  }
  for (; i < rows.size(); ++i) {
    WrittenTable::Line blank;
    write_line(to, i, rows[i], blank);
  }
  pad_lines(to, rows.size(), lines);
}

// What the caller promises that its block table still has.
std::span<WrittenTable::Line> known_lines(const BlockPool& pool, Step& step,
                                          const TableBuffers& buffers) {
  const TableBuffer& table = buffers[Field::kBlockTable];
  WrittenTable* written = buffers.written;
  if (table.data == nullptr || (written == nullptr && buffers.block_table_id == 0)) return {};
  if (written == nullptr) {
    // One for each group of the whole, and then of each domain.
    const std::size_t index =
        (std::size_t{buffers.view.domain + 1} * pool.lanes().groups()) + buffers.view.group;
    if (index >= step.written.size()) step.written.resize(index + 1);
    written = &step.written[index];
  }
  if (written->id != buffers.block_table_id || written->pad != buffers.pad_block)
    *written = {.id = buffers.block_table_id, .pad = buffers.pad_block, .lines = {}};
  written->lines.resize(std::max(written->lines.size(), table.rows));
  return written->lines;
}

void write_copies(std::span<const Copy> copies, std::int64_t per_block, const TableBuffers& to) {
  const TableBuffer& buffer = to[Field::kCopies];
  if (buffer.data == nullptr) return;
  std::size_t index = 0;
  for (const Copy& copy : copies) {
    for (std::int64_t page = 0; copy.source.group() == to.view.group && page < per_block; ++page) {
      write_matrix_row(buffer, index++, [&](auto out) {
        out.put((copy.source.ids()[0] * per_block) + page);
        out.put((copy.target * per_block) + page);
        out.pad(-1);
      });
    }
  }
  while (index < buffer.rows) write_matrix_row(buffer, index++, [](auto out) { out.pad(-1); });
}

void write_moves(const Step& step, std::uint32_t block_size, const TableBuffers& to) {
  const TableBuffer& buffer = to[Field::kMoves];
  if (buffer.data == nullptr) return;
  const auto slot = [=](const BlockId* ids, std::uint32_t at) {
    return (std::int64_t{ids[at / block_size]} * block_size) + (at % block_size);
  };
  std::size_t index = 0;
  for (const Move& move : step.moves) {
    for (std::uint32_t i = 0; i < move.slots.end - move.slots.begin; ++i) {
      write_matrix_row(buffer, index++, [&](auto out) {
        out.put(slot(move.source.ids().data(), move.first + i));
        out.put(slot(step.rows[move.row].ids(), move.slots.begin + i));
        out.put(move.shift);
        out.pad(-1);
      });
    }
  }
  while (index < buffer.rows) write_matrix_row(buffer, index++, [](auto out) { out.pad(-1); });
}

Geometry geometry_of(const BlockPool& pool, View view) {
  pool.check_group(view.group);
  Geometry geometry{.page_size = pool.lanes().page_size(view.group),
                    .per_block = pool.lanes().pages_per_block(view.group),
                    .compression = pool.options().groups[view.group].compression};
  if (view.domain == View::kWhole) [[likely]]
    return geometry;
  const auto [heads, positions] = pool.options().stripes;
  if (view.domain >= heads * positions) {
    fail(ErrorKind::kArgument, "there is no domain ", view.domain,
         "; the manager's stripes make domains 0 to ", (heads * positions) - 1);
  }
  geometry.stripe /= positions;
  geometry.first = view.domain % positions * geometry.stripe;
  return geometry;
}

// Are its rows just what the group's kernels see?
bool is_plain(const BlockPool& pool, const Step& step, std::uint32_t group,
              Geometry geometry) noexcept {
  const Lane& first = pool.lanes()[0];
  return first.is_full() && first.group == group && geometry.is_whole() &&
         step.options == StepOptions() && (pool.lanes().size() == 1 || step.copies.empty());
}

}  // namespace

StepShape shape_of(const BlockPool& pool, const Step& step, View view) {
  const Geometry geometry = geometry_of(pool, view);
  if (!step.moves.empty()) return SplicedRows(step, pool.block_size()).shape;
  if (is_plain(pool, step, view.group, geometry)) return step.shape;
  if (DecodeRows::serve(pool, step, view.group, geometry))
    return DecodeRows(pool, step, view.group).shape();
  return GroupRows(step, pool.lanes(), view.group, geometry).shape();
}

std::uint32_t common_prefix(const BlockPool& pool, const Step& step, std::uint32_t group) {
  const Geometry whole = geometry_of(pool, {.group = group});
  if (step.rows.empty() || pool.lanes().kind_of(group) != GroupKind::kFull) return 0;
  GroupRows seen(step, pool.lanes(), group, whole);
  const std::span<const GroupRow> rows = seen.list();
  std::uint32_t start = kMaxCount;
  for (const Row& row : step.rows)
    start = std::min(start, step.options.shift ? row.earliest() : row.start);
  const std::uint32_t pages = start / whole.page_size;
  Blocks common(rows[0].ids(), (pages + whole.per_block - 1) / whole.per_block);
  for (const GroupRow& row : rows) {
    const Blocks own(row.ids(), common.size());
    // The first is a memcmp, and the second seldom runs.
    if (!std::ranges::equal(common, own))
      common = {common.begin(), std::ranges::mismatch(common, own).in1};
  }
  return std::min(pages, static_cast<std::uint32_t>(common.size()) * whole.per_block);
}

void write_tables(const BlockPool& pool, Step& step, const TableBuffers& buffers, bool has_gaps) {
  const Geometry geometry = geometry_of(pool, buffers.view);
  const std::uint32_t group = buffers.view.group;
  if (pool.transfers().blocking() > 0 && pool.transfers().has_overdue(step.serial)) {
    fail(ErrorKind::kState,
         "this step may write to blocks that are still to be copied to a lower tier; run the "
         "manager's transfers until none is blocking, then ask for the tables");
  }
  const std::uint32_t size = geometry.page_slots();
  const std::int64_t slots = std::int64_t{pool.arena().id_bound(group)} * geometry.per_block * size;
  if (!has_gaps && DecodeRows::serve(pool, step, group, geometry) && DecodeRows::fill(buffers)) {
    const DecodeRows rows(pool, step, group);
    validate(buffers, rows.shape_for(buffers), slots);
    rows.write(buffers, known_lines(pool, step, buffers));
    write_moves(step, size, buffers);
    return write_copies({}, 1, buffers);
  }
  std::optional<GroupRows> seen;
  if (!is_plain(pool, step, group, geometry) || buffers.changes != nullptr)
    seen.emplace(step, pool.lanes(), group, geometry);
  std::optional<SplicedRows> spliced;
  if (!step.moves.empty()) spliced.emplace(step, size);
  const StepShape shape = seen ? seen->shape() : step.shape;
  validate(buffers, spliced ? spliced->shape : shape, slots);
  if (const TableBuffer& positions = buffers[Field::kPositions];
      has_gaps && positions.data != nullptr) {
    for (const Row& row : step.rows)
      validate(Field::kPositions, positions, {}, row.position_of(row.end));
  }
  const std::span<const GroupRow> listed = seen ? seen->list() : std::span<const GroupRow>();
  const std::span<WrittenTable::Line> lines = known_lines(pool, step, buffers);
  if (buffers.changes != nullptr)
    *buffers.changes = list_changes(spliced ? spliced->stretches : listed, lines, buffers);

  spliced ? write_tokens(*spliced, buffers) : write_tokens(step.rows, has_gaps, buffers);
  write_moves(step, size, buffers);
  write_copies(step.copies, geometry.per_block, buffers);
  const auto write = [&]<class R>(std::span<const R> rows, bool has_slots) {
    if (has_slots) write_slots(rows, size, buffers);
    write_rows(rows, size, buffers);
    write_block_table(rows, lines, buffers);
  };
  if (spliced) return write(std::span<const GroupRow>(spliced->stretches), true);
  if (!seen) return write(std::span<const Row>(step.rows), true);
  const bool is_recurrent = pool.lanes().kind_of(group) == GroupKind::kRecurrent;
  if (is_recurrent) write_outputs(listed, buffers);
  if (!geometry.is_whole()) write_slots(listed, geometry, buffers);
  write(listed, !is_recurrent && geometry.is_whole());
}

}  // namespace kvcore
