// The forward pass, which reads and writes the device through a step's tables as kernels would, and
// the same reads for a sequence between steps. A voided row writes garbage.
#include <cstdio>

#include "engine.hpp"

namespace simulation {
namespace {

std::uint32_t at(Tables& tables, Field field, std::size_t index) {
  return static_cast<std::uint32_t>(tables[field][index]);
}

// Takes the place of a field's buffer, with entries of another type.
template <class T>
class Retyped {
 public:
  explicit Retyped(TableBuffer& buffer)
      : original_(static_cast<std::int32_t*>(buffer.data)), entries_(buffer.rows) {
    buffer = {.data = entries_.data(),
              .item_size = sizeof(T),
              .rows = buffer.rows,
              .row_stride = sizeof(T)};
  }
  void copy_back() const {
    std::ranges::transform(entries_, original_,
                           [](T entry) { return static_cast<std::int32_t>(entry); });
  }

 private:
  std::int32_t* original_;
  std::vector<T> entries_;
};

}  // namespace

void Engine::fetch(Step& step, View view, Tables& tables) {
  const bool has_both_forms = random_.one_in(8);
  const StepShape shape = tables.shape = manager().shape(step.id, view);
  tables.stride = world_.longest + 1;
  expect(shape.width <= tables.stride, "a row has more blocks than tokens");
  TableBuffers buffers{
      .view = view, .pad_block = -1, .block_table_id = view.domain == View::kWhole ? 1U : 0U};
  for (std::size_t i = 0; i < kFieldCount; ++i) {
    const auto field = static_cast<Field>(i);
    if (field > Field::kBlockTable && !has_both_forms) break;
    const auto [rows, columns] = shape_of(field, shape);
    const std::size_t stride = field == Field::kBlockTable ? tables.stride : columns;
    if (tables[field].size() < rows * stride) tables[field].resize(rows * stride);
    buffers[field] = {.data = rows > 0 ? tables[field].data() : nullptr,
                      .rows = rows,
                      .columns = columns,
                      .row_stride = static_cast<std::ptrdiff_t>(4 * stride)};
  }
  // With these types and the dense form alone, a decode step has a writer of its own.
  const Retyped<std::int64_t> positions(buffers[Field::kPositions]);
  const Retyped<std::int64_t> slots(buffers[Field::kSlotMapping]);
  const Retyped<std::int8_t> samples(buffers[Field::kSamples]);
  ask("write_tables", [&] { manager().write_tables(step.id, buffers); });
  positions.copy_back();
  slots.copy_back();
  samples.copy_back();
  for (const Field field : {Field::kSlotMapping, Field::kCopies, Field::kMoves, Field::kBlockTable})
    if (world_.is_recorded) record_each(tables[field]);
  for (std::size_t row = 0; has_both_forms && row < shape.rows; ++row) {
    const std::uint32_t first = at(tables, Field::kIndptr, row);
    const std::uint32_t count = at(tables, Field::kIndptr, row + 1) - first;
    const Paging paging = memory_.paging(view.group);
    const std::uint32_t size = paging.tokens / paging.compression /
                               (view.domain == View::kWhole ? 1 : options_.stripes.positions);
    expect(count == 0 || tables[Field::kLastPageLen][row] > 0, "a row lists a needless page");
    expect(options_.groups[view.group].kind == GroupKind::kRecurrent || count == 0 ||
               ((count - 1) * size) + at(tables, Field::kLastPageLen, row) ==
                   at(tables, Field::kSeqLens, row),
           "the pages of a row do not end with its slots");
    expect(row + 1 < shape.rows || first + count == shape.blocks, "a shape miscounts the pages");
    for (std::uint32_t i = 0; i < (step.options == StepOptions() ? shape.width : count); ++i) {
      expect(tables.blocks_of(row)[i] == (i < count ? tables[Field::kIndices][first + i] : -1),
             "the two forms of the block table differ");
    }
  }
}

// Returns whether it is lossy.
inline bool Engine::verify_slot(const Slot& slot, const Slot& expected) {
  expect(!slot.is_garbage, "a slot has garbage");
  expect(slot.value == expected.value, "a slot has the KV of something else");
  expect(!slot.is_private || expected.is_private, "KV was hit that must not be cached");
  expect(slot.quantized <= 1, "a slot was quantized twice");
  ++counts.slots_verified;
  faults_read_ |= slot.faults;
  return slot.is_lossy();
}

// All of `kv` that the token at `query`, or a later one, attends to. `table` leaves out `gone`
// slots after its sinks. Returns whether any of it is lossy.
bool Engine::verify_attended(std::uint32_t group, Blocks table, std::uint32_t gone,
                             std::span<const Slot> kv, std::uint32_t query) {
  bool is_lossy = false;
  const Paging paging = memory_.paging(group);
  const auto read = [&](std::uint32_t from, std::uint32_t to, std::uint32_t shift) {
    expect(from >= to || from >= shift, "a table lacks the start of its window");
    while (from < to) {
      const std::uint32_t page = (from - shift) / paging.tokens;
      expect(page < table.size(), "a table is too short");
      const std::span<const Slot> slots = memory_.read_page(group, table[page]);
      for (std::uint32_t i = (from - shift) % paging.tokens; i < paging.tokens && from < to;
           ++i, ++from) {
        if (paging.has_slot(i)) is_lossy |= verify_slot(slots[i], kv[from]);
      }
    }
  };
  const GroupOptions& options = options_.groups[group];
  const auto end = static_cast<std::uint32_t>(kv.size());
  read(0, std::min(options.sinks, end), 0);
  read(first_attended(options, query), end - (end % paging.compression), gone);
  return is_lossy;
}

// The tokens that a row's table stands for, if the row ended at `end` when that was fetched.
std::uint32_t Engine::listed_tokens(Step& step, std::uint32_t group, std::size_t number,
                                    std::uint32_t end) {
  const std::uint32_t length = at(step.tables[group], Field::kSeqLens, number);
  const GroupOptions& options = options_.groups[group];
  expect(options.chunk == 0 || (end - length) % options.chunk == 0,
         "a row's table does not begin with a chunk");
  if (options.compression == 1) return length;
  expect(length == end / options.compression, "a row has the wrong number of entries");
  return end;
}

// What a row reads before token `end`, in every group.
bool Engine::verify_inputs(Step& step, std::size_t number, std::uint32_t end) {
  const Row& row = step.rows[number];
  if (row.is_void || row.start == row.end) return false;
  bool is_lossy = false;
  for (std::uint32_t group = 0; group < options_.groups.size(); ++group) {
    Tables& tables = step.tables[group];
    const Blocks table = tables.blocks_of(number);
    const std::uint32_t gone = row.end - listed_tokens(step, group, number, row.end);
    const GroupOptions& options = options_.groups[group];
    expect(options.window > 0 || options.chunk > 0 || gone == row.forgotten,
           "a row has the wrong length");
    counts.crossed_chunk += options.chunk > 0 && first_attended(options, row.end - 1) > row.start;
    counts.skipped_pages += gone % block_size_ != 0;
    if (options_.groups[group].kind != GroupKind::kRecurrent) {
      is_lossy |= verify_attended(group, table, gone, std::span(row.kv).first(end), row.start);
    } else if (end == row.start && end > 0) {
      const Slot& state = memory_.read(memory_.on_device(group, table[0]))[0];
      is_lossy |= verify_slot(state, row.kv[end - 1]);
      expect(state.quantized == 0, "a state was quantized");
      const std::uint32_t last = at(tables, Field::kQueryStartLoc, number + 1) - 1;
      counts.state_in_place += tables[Field::kSlotMapping][last] == table[0];
    }
  }
  return is_lossy;
}

void Engine::write(Row& row, std::uint32_t group, std::int32_t target, const Slot& slot) {
  if (target < 0 && options_.groups[group].compression > 1) return;
  if (options_.groups[group].kind != GroupKind::kRecurrent) {
    memory_.write_slot(group, target) = slot;
  } else if (target >= 0) {
    std::ranges::fill(memory_.write(memory_.on_device(group, target)), slot);
  }
  if (!slot.is_garbage) row.written.emplace_back(group, target);
}

// A pass that has been voided, or has failed, may have left anything in its slots.
void Engine::spoil(Row& row) {
  for (const auto& [group, target] : row.written) write(row, group, target, Slot());
  row.written.clear();
}

// `moves` and `extra` count the moves and the table's rows that have been dealt with.
void Engine::write_row(Step& step, std::size_t number, bool is_lossy, std::size_t& moves,
                       std::size_t& extra) {
  Row& row = step.rows[number];
  Tables& lead = step.tables[0];
  expect(at(lead, Field::kSamples, number) == (row.samples ? 1 : 0), "a row samples wrongly");
  row.written.reserve(row.cells.size() * options_.groups.size());
  std::uint32_t entry = 0;
  std::uint32_t stretch_end = 0;
  for (std::uint32_t i = 0; i < row.cells.size(); ++i) {
    const Cell& cell = row.cells[i];
    Slot slot = row.is_void ? Slot() : row.kv[row.start + i];
    slot.faults = row.faults;
    if (cell.source != nullptr) {
      expect(entry == stretch_end && moves < lead.shape.moves, "a move is missing");
      const std::int32_t* move = &lead[Field::kMoves][3 * moves++];
      const Slot& source = memory_.read_slot(0, move[0]);
      expect(!source.is_garbage, "a move reads garbage");
      slot.value = mix(source.value, static_cast<std::uint64_t>(move[2]));
      is_lossy |= slot.is_derived = source.is_lossy();
      write(row, 0, move[1], slot);
      ++(source.is_lossy() ? counts.moved_lossy_slot : counts.moved_slot);
      counts.moved_compressed_slot += !cell.source->segment.positions.empty();
      continue;
    }
    if (entry == stretch_end) {
      const auto copied =
          std::ranges::find_if(row.cells.begin() + i, row.cells.end(), &Cell::source);
      const std::size_t line = copied == row.cells.end() ? number : extra++;
      expect(line < lead.shape.rows, "a stretch between splices has no row");
      entry = at(lead, Field::kQueryStartLoc, line);
      stretch_end = at(lead, Field::kQueryStartLoc, line + 1);
      const auto stop = static_cast<std::uint32_t>(copied - row.cells.begin());
      expect(stretch_end - entry == stop - i, "a row has the wrong number of tokens");
      if (line != number) {
        const std::uint32_t blocks = (row.start + stop + block_size_ - 1) / block_size_;
        expect(at(lead, Field::kSeqLens, line) == row.start + stop &&
                   std::ranges::equal(lead.blocks_of(line).first(blocks),
                                      lead.blocks_of(number).first(blocks)),
               "a stretch between splices attends to the wrong slots");
        ++counts.boundary_row;
      }
    }
    slot.is_derived = is_lossy;
    counts.derived_slot += is_lossy;
    for (std::uint32_t group = 0; group < options_.groups.size(); ++group) {
      Tables& tables = step.tables[group];
      if (!row.is_void) {
        const bool is_known = row.start - row.forgotten + i < row.seq->length;
        expect(tables[Field::kInputIds][entry] == (is_known ? cell.token : -1) &&
                   tables[Field::kPositions][entry] == cell.position,
               "a row has the wrong token or position");
        const std::uint32_t compression = options_.groups[group].compression;
        expect(compression == 1 || (tables[Field::kSlotMapping][entry] >= 0) ==
                                       ((row.start + i + 1) % compression == 0),
               "the wrong token completes an entry");
        counts.compressed_token += compression > 1;
      }
      write(row, group, tables[Field::kSlotMapping][entry], slot);
    }
    ++entry;
  }
}

// One domain's tables must lead to its part of the same slots.
void Engine::verify_stripe(Step& step) {
  const auto [heads, positions] = options_.stripes;
  const View view{random_.below(options_.groups.size()), random_.below(heads * positions)};
  Tables& tables = step.tables.back();
  fetch(step, view, tables);
  const Paging paging = memory_.paging(view.group);
  const std::uint32_t stripe = paging.tokens / positions;
  const std::uint32_t first = view.domain % positions * stripe;
  const std::uint32_t size = stripe / paging.compression;
  for (std::size_t number = 0; number < step.rows.size(); ++number) {
    const Row& row = step.rows[number];
    if (row.is_void || row.start == row.end) continue;
    std::uint32_t own = 0;
    std::uint32_t entry = at(tables, Field::kQueryStartLoc, number);
    for (std::uint32_t i = 0; i < row.end; ++i) {
      std::int64_t slot = -1;
      if ((i % paging.tokens) - first < stripe && paging.has_slot(i)) {
        const BlockId page = tables.blocks_of(number)[own / size];
        verify_slot(memory_.read_page(view.group, page)[i % paging.tokens], row.kv[i]);
        slot = (std::int64_t{page} * size) + (own++ % size);
      }
      expect(i < row.start || tables[Field::kSlotMapping][entry++] == slot,
             "a stripe has the wrong slot");
    }
    expect(at(tables, Field::kSeqLens, number) == own, "a stripe has the wrong length");
    ++counts.striped_row;
    counts.striped_pages += !paging.is_plain();
  }
}

void Engine::forward(Step& step) {
  wait_for_blocking();
  wait_for_loads(step);
  if (traces_) std::printf("forward pass of step %u\n", step.id.index);
  for (std::uint32_t group = 0; group < options_.groups.size(); ++group) {
    Tables& tables = step.tables[group];
    fetch(step, {.group = group}, tables);
    for (std::size_t i = 0; i < tables.shape.copies; ++i) {
      const BlockCopy copy{tables[Field::kCopies][2 * i], tables[Field::kCopies][(2 * i) + 1]};
      copy_blocks(group, {&copy, 1});
      ++(memory_.paging(group).per_block > 1 ? counts.copied_page : counts.copied_block);
    }
  }
  // The row of a lost follower reads garbage, and so writes it.
  std::vector<Row*> lost;
  for (Row& row : step.rows) {
    if (!row.is_void && is_lost(row)) lost.push_back(&row);
  }
  for (Row* row : lost) row->is_void = true;
  std::uint64_t lossy_rows = 0;
  const auto read_inputs = [&](std::size_t row, bool of_followers) {
    if (of_followers != (std::ranges::count(step.shares, step.rows[row].seq, &Row::seq) > 0))
      return;
    faults_read_ = 0;
    lossy_rows |= std::uint64_t{verify_inputs(step, row, step.rows[row].start)} << row % 64;
    step.rows[row].faults = faults_read_;
  };
  for (std::size_t row = 0; row < step.rows.size(); ++row) read_inputs(row, false);
  std::size_t moves = 0;
  std::size_t extra = step.rows.size();
  for (std::size_t row = 0; row < step.rows.size(); ++row) {
    read_inputs(row, true);
    write_row(step, row, (lossy_rows >> row % 64 & 1U) != 0, moves, extra);
    step.rows[row].shifted = 0;
    write_lookahead(step, row);
  }
  expect(moves == step.tables[0].shape.moves && extra == step.tables[0].shape.rows,
         "the tables have moves or rows that belong to no row");
  // Attention comes after every row's writes.
  for (std::size_t row = 0; row < step.rows.size(); ++row)
    verify_inputs(step, row, step.rows[row].end);
  if (options_.stripes.positions > 1) verify_stripe(step);
  for (Row* row : lost) row->is_void = false;
  step.has_run = true;
}

// All that its next token would read.
void Engine::verify(Sequence& seq) {
  const Progress& now = seq.now;
  if ((now.computed == 0 && !seq.own) || now.loading > 0 || seq.lost > 0 || has_unwritten_) return;
  faults_read_ = 0;
  // A step that has not run may still have to copy the last block.
  const bool may_copy = now.scheduled > 0 && has_row(seq, 0, true);
  const std::uint32_t settled = now.computed - (may_copy ? now.computed % block_size_ : 0);
  bool is_lossy = false;
  for (std::uint32_t group = 0; group < options_.groups.size(); ++group) {
    const std::vector<BlockId> table = manager().block_table(seq.id, group);
    if (seq.own && seq.own->is_told) {
      is_lossy |= verify_own(seq, group, table);
    } else if (options_.groups[group].kind != GroupKind::kRecurrent) {
      const std::uint32_t blocks = (seq.frontier() + block_size_ - 1) / block_size_;
      const auto held = static_cast<std::uint32_t>(table.size()) / memory_.paging(group).per_block;
      const std::uint32_t gone = blocks - std::min(blocks, held);
      is_lossy |= verify_attended(group, table, gone * block_size_,
                                  std::span(seq.kv).first(settled), settled);
    } else if (now.scheduled == 0 && now.computed > 0) {  // or a row may have written over it
      expect(table.size() == 1, "a sequence has no state, or several");
      is_lossy |= verify_slot(memory_.read(memory_.on_device(group, table[0]))[0],
                              seq.kv[now.computed - 1]);
    }
  }
  if (has_drafter()) verify_drafts(seq, settled);
  expect(!is_lossy || now.lossy, "a sequence has lossy KV and does not say so");
  if ((faults_read_ & world_.known_faults) == 0) return;
  expect(!manager().origin(seq.id).current, "KV that was taken back can be hit or published");
  ++counts.outlived_invalid_hit;
}

}  // namespace simulation
