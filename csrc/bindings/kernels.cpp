// The private submodule `kvcore._core.kernels`. kvcore/storage/ reads the user's arguments, so
// these take plain types; sizes and bounds are still checked here, beside the memory.
#include "kvcore/kernels.hpp"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "bindings/classes.hpp"
#include "bindings/convert.hpp"

namespace kvcore::bindings {
namespace {

using kernels::BlockShape, kernels::Codec, kernels::Dtype, kernels::Path;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Bytes = Array<std::uint8_t>;
using Offsets = Array<std::int64_t>;

// Ids and offsets are copied, so that no other thread can change them once they are checked.
template <class T>
std::vector<T> copy_of(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

std::vector<BlockId> read_blocks(py::handle blocks) {
  const Ints ids(blocks, "blocks");
  return {ids.view().begin(), ids.view().end()};
}

std::span<const std::byte> readable(const Bytes& bytes) {
  return std::as_bytes(std::span(bytes.data(), static_cast<std::size_t>(bytes.size())));
}

std::span<std::byte> writable(Bytes& bytes) {
  return std::as_writable_bytes(
      std::span(bytes.mutable_data(), static_cast<std::size_t>(bytes.size())));
}

struct HeldPool {
  kernels::Pool pool;
  std::vector<py::array> planes;  // keeps the memory alive
};

// Each plane has the axes block, token, head and dim, and all have the same shape and strides.
HeldPool make_pool(const BlockShape& shape, std::uint32_t num_blocks,
                   const std::vector<py::array>& planes) {
  const py::array& first = planes.at(0);
  HeldPool held{{shape, num_blocks, {}, first.strides(0), first.strides(1), first.strides(2)},
                planes};
  for (const py::array& plane : planes) {
    // Whether it may be written to is checked for each call that does.
    held.pool.planes.push_back(static_cast<std::byte*>(const_cast<void*>(plane.data())));
  }
  return held;
}

struct HeldRawPool {
  kernels::RawPool pool;
  std::vector<py::array> planes;  // keeps the memory alive
};

// Each plane has the axes block, token, head and dim.
HeldRawPool make_raw_pool(std::uint32_t num_blocks, const std::vector<py::array>& planes) {
  HeldRawPool held{{num_blocks, {}}, planes};
  for (const py::array& plane : planes) {
    held.pool.planes.push_back(
        {.data = static_cast<std::byte*>(const_cast<void*>(plane.data())),
         .tokens = static_cast<std::size_t>(plane.shape(1)),
         .heads = static_cast<std::size_t>(plane.shape(2)),
         .row_size = static_cast<std::size_t>(plane.shape(3) * plane.itemsize()),
         .block_stride = plane.strides(0),
         .token_stride = plane.strides(1),
         .head_stride = plane.strides(2)});
  }
  return held;
}

void gather_raw(const HeldRawPool& held, py::handle blocks, Bytes out, const Offsets& offsets) {
  const std::vector<BlockId> ids = read_blocks(blocks);
  const std::vector<std::int64_t> starts = copy_of(offsets);
  const kernels::Target target{writable(out), starts};
  const py::gil_scoped_release released;
  kernels::gather(held.pool, ids, target);
}

void scatter_raw(const Bytes& data, const Offsets& offsets, const HeldRawPool& held,
                 py::handle blocks) {
  const std::vector<BlockId> ids = read_blocks(blocks);
  const std::vector<std::int64_t> starts = copy_of(offsets);
  const kernels::Source source{readable(data), starts};
  const py::gil_scoped_release released;
  kernels::scatter(source, held.pool, ids);
}

void copy_records(std::size_t size, const Bytes& data, const Offsets& data_offsets, Bytes out,
                  const Offsets& out_offsets) {
  const std::vector<std::int64_t> from = copy_of(data_offsets);
  const std::vector<std::int64_t> to = copy_of(out_offsets);
  const kernels::Source source{readable(data), from};
  const kernels::Target target{writable(out), to};
  const py::gil_scoped_release released;
  kernels::copy_records(size, source, target);
}

void gather(const HeldPool& held, py::handle blocks, Codec codec, Bytes out, const Offsets& offsets,
            std::optional<std::uint32_t> filled, Path path) {
  const std::vector<BlockId> ids = read_blocks(blocks);
  const std::vector<std::int64_t> starts = copy_of(offsets);
  const kernels::Target target{writable(out), starts, codec};
  const py::gil_scoped_release released;
  kernels::gather(held.pool, ids, target, {filled, path});
}

void scatter(const Bytes& data, const Offsets& offsets, Codec codec, const HeldPool& held,
             py::handle blocks, Path path) {
  const std::vector<BlockId> ids = read_blocks(blocks);
  const std::vector<std::int64_t> starts = copy_of(offsets);
  const kernels::Source source{readable(data), starts, codec};
  const py::gil_scoped_release released;
  kernels::scatter(source, held.pool, ids, path);
}

void recode(const BlockShape& shape, const Bytes& data, const Offsets& data_offsets,
            Codec data_codec, Bytes out, const Offsets& out_offsets, Codec out_codec,
            std::optional<std::uint32_t> filled, Path path) {
  const std::vector<std::int64_t> from = copy_of(data_offsets);
  const std::vector<std::int64_t> to = copy_of(out_offsets);
  const kernels::Source source{readable(data), from, data_codec};
  const kernels::Target target{writable(out), to, out_codec};
  const py::gil_scoped_release released;
  kernels::recode(shape, source, target, {filled, path});
}

void move_slots(const HeldPool& held, const Array<std::int64_t>& moves,
                const std::vector<double>& frequencies, bool interleaved, Path path) {
  std::vector<kernels::SlotMove> rows(static_cast<std::size_t>(moves.size()) / 3);
  const std::int64_t* next = moves.data();
  for (kernels::SlotMove& row : rows) {
    row = {next[0], next[1], next[2]};
    next += 3;
  }
  const py::gil_scoped_release released;
  kernels::move_slots(held.pool, rows, {frequencies, interleaved}, path);
}

Array<BlockId> check_blocks(const HeldPool& held, py::handle blocks, bool is_target) {
  const std::vector<BlockId> ids = read_blocks(blocks);
  kernels::check_blocks(held.pool, ids, is_target);
  return to_array(ids);
}

void check_offsets(std::size_t buffer_size, const Offsets& offsets, std::size_t size,
                   bool is_target) {
  kernels::check_offsets(buffer_size, copy_of(offsets), size, is_target);
}

Bytes cast_to_fp8(const Array<float>& values, Path path) {
  Bytes out(values.size());
  kernels::cast_to_fp8({values.data(), static_cast<std::size_t>(values.size())}, writable(out),
                       path);
  return out;
}

}  // namespace

void bind_kernels(py::module_& module) {
  py::module_ sub = module.def_submodule("kernels", "Private. Use `kvcore.storage`.");
  py::enum_<Dtype>(sub, "Dtype")
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .value("float32", Dtype::kFloat32);
  py::enum_<Codec>(sub, "Codec")
      .value("none", Codec::kNone)
      .value("fp8", Codec::kFp8)
      .value("int8", Codec::kInt8)
      .value("int4", Codec::kInt4)
      .value("k8v4", Codec::kK8v4);
  py::enum_<Path>(sub, "Path")
      .value("best", Path::kBest)
      .value("portable", Path::kPortable)
      .value("avx2", Path::kAvx2)
      .value("avx512", Path::kAvx512)
      .value("neon", Path::kNeon);
  py::class_<BlockShape>(sub, "BlockShape")
      .def(py::init<std::uint32_t, std::uint32_t, std::uint32_t, std::uint32_t, Dtype>());
  py::class_<HeldPool>(sub, "Pool").def(py::init(&make_pool));
  py::class_<HeldRawPool>(sub, "RawPool").def(py::init(&make_raw_pool));

  // A target that was converted would be a copy, and the writes would be lost.
  const py::arg out = py::arg("out").noconvert();
  const py::arg any;
  sub.def("gather", &gather, any, any, any, out, py::arg("offsets"), py::arg("filled"),
          py::arg("path"));
  sub.def("scatter", &scatter);
  sub.def("recode", &recode, any, any, any, any, out, py::arg("offsets"), py::arg("codec"),
          py::arg("filled"), py::arg("path"));
  sub.def("gather_raw", &gather_raw, any, any, out, py::arg("offsets"));
  sub.def("scatter_raw", &scatter_raw);
  sub.def("copy_records", &copy_records, any, any, any, out, py::arg("offsets"));
  sub.def("move_slots", &move_slots);
  sub.def("is_supported", &kernels::is_supported);
  sub.def("encoded_size", &kernels::encoded_size);
  sub.def("check_blocks", &check_blocks);
  sub.def("check_offsets", &check_offsets);
  sub.def("cast_to_fp8", &cast_to_fp8);
}

}  // namespace kvcore::bindings
