// Where the two bindings meet. `kvcore._core` (pybind11) links the library and exports this table
// as a capsule; `kvcore._hot` (Cython) calls the library only through it, and fills in the last
// part.
//
// All need the GIL. Those that return int give -1, and those that return an object null, with a
// Python exception set.
#pragma once

#include <Python.h>

#include <cstdint>
#include <vector>

#include "kvcore/manager.hpp"

namespace kvcore::bindings {

inline constexpr const char* kBridgeName = "kvcore._core._bridge";

struct Bridge {
  int (*progress)(BlockManager*, SequenceId, Progress* out);
  PyObject* (*tokens)(BlockManager*, SequenceId);
  PyObject* (*positions)(BlockManager*, SequenceId);
  PyObject* (*splices)(BlockManager*, SequenceId);
  PyObject* (*block_table)(BlockManager*, SequenceId);
  PyObject* (*block_tables)(BlockManager*, SequenceId);
  PyObject* (*loaded)(BlockManager*, SequenceId);
  int (*append)(BlockManager*, SequenceId, PyObject* tokens, PyObject* media);
  int (*truncate)(BlockManager*, SequenceId, PyObject* length);
  void (*discard_sequence)(BlockManager*, SequenceId);

  int (*add)(BlockManager*, StepId, const std::vector<SequenceId>& seqs, PyObject* counts,
             const std::vector<SequenceId>& victims, const std::vector<SequenceId>& sources,
             std::uint64_t* missing);
  int (*share)(BlockManager*, StepId, SequenceId, std::uint32_t* gained);
  int (*shape)(BlockManager*, StepId, View view, StepShape* out);
  int (*write_tables)(BlockManager*, StepId, const TableBuffers* buffers);
  int (*common_prefix)(BlockManager*, StepId, std::uint32_t group, std::uint32_t* out);
  int (*commit)(BlockManager*, StepId, PyObject* sampled, std::int32_t* gained, std::size_t rows);
  int (*abort)(BlockManager*, StepId);
  void (*discard_step)(BlockManager*, StepId);

  // `owner` is the Python object that keeps the manager alive.
  PyObject* (*wrap_sequence)(PyObject* owner, BlockManager*, SequenceId);
  PyObject* (*wrap_step)(PyObject* owner, BlockManager*, StepId);
  int (*unwrap_sequence)(PyObject* seq, SequenceId* out);
  int (*unwrap_victims)(PyObject* victims, std::vector<SequenceId>* out);
  int (*lend_step)(PyObject* step, StepId* out);
};

Bridge& bridge();

}  // namespace kvcore::bindings
