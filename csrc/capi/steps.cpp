// Steps and their tables.
#include <array>

#include "capi/boundary.hpp"

namespace kvcore::capi {
namespace {

// In the order of Field.
constexpr auto kBuffers =
    std::to_array({&kvcore_tables::input_ids, &kvcore_tables::positions,
                   &kvcore_tables::slot_mapping, &kvcore_tables::query_start_loc,
                   &kvcore_tables::seq_lens, &kvcore_tables::samples, &kvcore_tables::copies,
                   &kvcore_tables::moves, &kvcore_tables::cu_seqlens_k, &kvcore_tables::block_table,
                   &kvcore_tables::indptr, &kvcore_tables::indices, &kvcore_tables::last_page_len});
static_assert(kBuffers.size() == kFieldCount);

TableBuffer read_buffer(const kvcore_buffer& buffer, Field field) {
  const char* name = kFieldNames.at(static_cast<std::size_t>(field));
  const auto& [data, item_size, rows, columns, stride] = buffer;
  check_array(data, rows, name, kMaxCount);
  if (data == nullptr) return {};
  if (item_size == 0 || item_size > 8) {
    fail(ErrorKind::kArgument, name, " has an item_size of ", item_size, " but needs 4 or 8");
  }
  if (const std::size_t most = is_matrix(field) ? kMaxCount : 1; columns > most) {
    fail(ErrorKind::kArgument, name, " has ", columns, " columns; the most is ", most);
  }
  const std::size_t width = is_matrix(field) ? columns : 1;
  if (stride != 0 && (stride < width * item_size || stride > PTRDIFF_MAX / (rows + 1))) {
    fail(ErrorKind::kArgument, name, " has a stride of ", stride, " but its rows have ",
         width * item_size, " bytes; 0 puts them one after another");
  }
  return {.data = data,
          .item_size = item_size,
          .rows = rows,
          .columns = width,
          .row_stride = static_cast<std::ptrdiff_t>(stride != 0 ? stride : width * item_size),
          .column_stride = static_cast<std::ptrdiff_t>(item_size)};
}

TableBuffers read_tables(const kvcore_tables& tables) {
  TableBuffers buffers{.view = {.group = tables.group},
                       .pad_block = tables.pad_block,
                       .pad_token = tables.pad_token,
                       .block_table_id = tables.block_table_id};
  if (tables.pad_slot != nullptr) buffers.pad_slot = *tables.pad_slot;
  for (std::size_t i = 0; i < kFieldCount; ++i) {
    buffers.fields.at(i) = read_buffer(tables.*kBuffers.at(i), static_cast<Field>(i));
  }
  return buffers;
}

Sampled read_sampled(const Token* tokens, std::size_t rows, std::size_t columns) {
  check_array(tokens, rows, "sampled", kMaxCount);
  if (rows > 0 && columns == 0) {
    fail(ErrorKind::kArgument, "sampled has ", rows, " rows but 0 columns; a token takes 1");
  }
  return {
      .tokens = tokens, .rows = rows, .columns = read_count(columns, "columns"), .given = rows > 0};
}

}  // namespace
}  // namespace kvcore::capi

using namespace kvcore;
using namespace kvcore::capi;

kvcore_status kvcore_step_create(kvcore_manager* manager, kvcore_step* step, kvcore_error* error) {
  return guarded(error, [&] {
    kvcore_step& out = require(step, "step");
    out = std::bit_cast<kvcore_step>(manager_of(manager).step());
  });
}

kvcore_status kvcore_step_create_with(kvcore_manager* manager, const kvcore_step_options* options,
                                      kvcore_step* step, kvcore_error* error) {
  return guarded(error, [&] {
    kvcore_step& out = require(step, "step");
    const kvcore_step_options given = read_struct(options, "options");
    out = std::bit_cast<kvcore_step>(
        manager_of(manager).step({.lookahead = given.lookahead, .shift = given.shift != 0}));
  });
}

void kvcore_step_destroy(kvcore_manager* manager, kvcore_step step) {
  if (manager != nullptr) manager_of(manager).discard(id_of(step));
}

kvcore_status kvcore_step_add(kvcore_manager* manager, kvcore_step step, const kvcore_rows* rows,
                              uint64_t* missing, kvcore_error* error) {
  return guarded(error, [&] {
    std::uint64_t& out = require(missing, "missing");
    const kvcore_rows given = read_struct(rows, "rows");
    out = manager_of(manager).add(id_of(step), read_sequences(given.seqs, given.num_seqs, "seqs"),
                                  read_array(given.counts, given.num_counts, "counts"),
                                  read_sequences(given.victims, given.num_victims, "victims"),
                                  read_sequences(given.sources, given.num_sources, "sources"));
  });
}

kvcore_status kvcore_step_share(kvcore_manager* manager, kvcore_step step, kvcore_sequence seq,
                                uint32_t* gained, kvcore_error* error) {
  return guarded(error, [&] {
    std::uint32_t& out = require(gained, "gained");
    out = manager_of(manager).share(id_of(step), id_of(seq));
  });
}

kvcore_status kvcore_step_shape(kvcore_manager* manager, kvcore_step step, uint32_t group,
                                kvcore_shape* shape, kvcore_error* error) {
  return guarded(error, [&] {
    const StepShape now = manager_of(manager).shape(id_of(step), {.group = group});
    write_struct({.rows = now.rows,
                  .tokens = now.tokens,
                  .copies = now.copies,
                  .moves = now.moves,
                  .width = now.width,
                  .blocks = now.blocks,
                  .max_query_len = now.max_query_len,
                  .max_seq_len = now.max_seq_len},
                 shape, "shape");
  });
}

kvcore_status kvcore_step_tables(kvcore_manager* manager, kvcore_step step,
                                 const kvcore_tables* tables, kvcore_error* error) {
  return guarded(error, [&] {
    manager_of(manager).write_tables(id_of(step), read_tables(read_struct(tables, "tables")));
  });
}

kvcore_status kvcore_step_common_prefix(kvcore_manager* manager, kvcore_step step, uint32_t group,
                                        uint32_t* blocks, kvcore_error* error) {
  return guarded(error, [&] {
    std::uint32_t& out = require(blocks, "blocks");
    out = manager_of(manager).common_prefix(id_of(step), group);
  });
}

kvcore_status kvcore_step_commit(kvcore_manager* manager, kvcore_step step, const int32_t* sampled,
                                 size_t rows, size_t columns, kvcore_error* error) {
  return kvcore_step_commit_counted(manager, step, sampled, rows, columns, nullptr, 0, error);
}

kvcore_status kvcore_step_commit_counted(kvcore_manager* manager, kvcore_step step,
                                         const int32_t* sampled, size_t rows, size_t columns,
                                         int32_t* gained, size_t capacity, kvcore_error* error) {
  return guarded(error, [&] {
    manager_of(manager).commit(id_of(step), read_sampled(sampled, rows, columns),
                               read_array(gained, capacity, "gained"));
  });
}

kvcore_status kvcore_step_abort(kvcore_manager* manager, kvcore_step step, kvcore_error* error) {
  return guarded(error, [&] { manager_of(manager).abort(id_of(step)); });
}
