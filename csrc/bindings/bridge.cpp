#include "bindings/bridge.hpp"

#include "bindings/convert.hpp"
#include "bindings/errors.hpp"
#include "bindings/manager.hpp"
#include "containers/fail.hpp"

namespace kvcore::bindings {
namespace {

int progress(BlockManager* manager, SequenceId seq, Progress* out) {
  return guarded([&] { *out = manager->progress(seq); });
}

PyObject* tokens(BlockManager* manager, SequenceId seq) {
  return guarded_object([&] { return to_array(manager->tokens(seq)); });
}

PyObject* positions(BlockManager* manager, SequenceId seq) {
  return guarded_object([&] { return to_array(manager->positions(seq)); });
}

PyObject* splices(BlockManager* manager, SequenceId seq) {
  return guarded_object([&] { return to_pairs<std::int64_t>(manager->splices(seq)); });
}

PyObject* block_table(BlockManager* manager, SequenceId seq) {
  return guarded_object([&] { return to_array(manager->block_table(seq)); });
}

PyObject* block_tables(BlockManager* manager, SequenceId seq) {
  return guarded_object([&] {
    py::list tables;
    for (std::uint32_t group = 0; group < manager->options().groups.size(); ++group) {
      tables.append(to_array(manager->block_table(seq, group)));
    }
    return tables;
  });
}

PyObject* loaded(BlockManager* manager, SequenceId seq) {
  return guarded_object([&] { return by_tier(*manager, manager->loaded(seq)); });
}

int append(BlockManager* manager, SequenceId seq, PyObject* tokens, PyObject* media) {
  return guarded([&] {
    const std::vector<Media> ranges = read_media(media);
    manager->append(seq, Ints(tokens, "tokens", Ints::Shape::kVectorOrScalar).view(), ranges);
  });
}

int truncate(BlockManager* manager, SequenceId seq, PyObject* length) {
  return guarded([&] { manager->truncate(seq, read_count(length, "length")); });
}

int add(BlockManager* manager, StepId step, const std::vector<SequenceId>& seqs, PyObject* counts,
        const std::vector<SequenceId>& victims, const std::vector<SequenceId>& sources,
        std::uint64_t* missing) {
  return guarded([&] {
    const Ints read(counts, "count", Ints::Shape::kVectorOrScalar);
    if (!read.is_scalar() && read.rows() != seqs.size()) {
      fail(ErrorKind::kArgument, "there are ", seqs.size(), " sequences but ", read.rows(),
           " counts; give an int, or a count for each");
    }
    *missing = manager->add(step, seqs, read.view(), victims, sources);
  });
}

int share(BlockManager* manager, StepId step, SequenceId seq, std::uint32_t* gained) {
  return guarded([&] { *gained = manager->share(step, seq); });
}

int shape(BlockManager* manager, StepId step, View view, StepShape* out) {
  return guarded([&] { *out = manager->shape(step, view); });
}

int write_tables(BlockManager* manager, StepId step, const TableBuffers* buffers) {
  return guarded([&] { manager->write_tables(step, *buffers); });
}

int common_prefix(BlockManager* manager, StepId step, std::uint32_t group, std::uint32_t* out) {
  return guarded([&] { *out = manager->common_prefix(step, group); });
}

int commit(BlockManager* manager, StepId step, PyObject* sampled, std::int32_t* gained,
           std::size_t rows) {
  return guarded([&] {
    if (sampled == Py_None) {
      manager->commit(step, {}, {gained, rows});
      return;
    }
    const Ints read(sampled, "sampled", Ints::Shape::kRows);
    manager->commit(step,
                    {.tokens = read.view().data(),
                     .rows = read.rows(),
                     .columns = read.columns(),
                     .given = true},
                    {gained, rows});
  });
}

int abort(BlockManager* manager, StepId step) {
  return guarded([&] { manager->abort(step); });
}

template <class Id>
void discard(BlockManager* manager, Id id) {
  manager->discard(id);
}

}  // namespace

Bridge& bridge() {
  static Bridge table{.progress = progress,
                      .tokens = tokens,
                      .positions = positions,
                      .splices = splices,
                      .block_table = block_table,
                      .block_tables = block_tables,
                      .loaded = loaded,
                      .append = append,
                      .truncate = truncate,
                      .discard_sequence = discard<SequenceId>,
                      .add = add,
                      .share = share,
                      .shape = shape,
                      .write_tables = write_tables,
                      .common_prefix = common_prefix,
                      .commit = commit,
                      .abort = abort,
                      .discard_step = discard<StepId>};
  return table;
}

}  // namespace kvcore::bindings
