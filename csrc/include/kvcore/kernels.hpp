// Moves KV blocks between an engine's pool and byte buffers, quantizing on the way, and slots
// within the pool, rotating on the way. It knows no manager. docs/formats.md gives the encoded
// format, which no pool layout and no Path changes.
//
// The calls keep no state, so any number of threads may run them on distinct targets. Each checks
// all its arguments before it writes a byte.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kvcore/types.hpp"

namespace kvcore::kernels {

enum class Dtype : std::uint8_t { kFloat16, kBfloat16, kFloat32 };

// Only kNone is exact. The others scale keys per channel and values per token.
enum class Codec : std::uint8_t { kNone, kFp8, kInt8, kInt4, kK8v4 };

// The instructions that a call uses. All paths give the same bits.
enum class Path : std::uint8_t { kBest, kPortable, kAvx2, kAvx512, kNeon };

struct BlockShape {
  std::uint32_t layers = 0;
  std::uint32_t block_size = 0;
  std::uint32_t kv_heads = 0;
  std::uint32_t head_dim = 0;
  Dtype dtype = Dtype::kFloat16;
};

// A view of the engine's KV. The head_dim numbers of one token and head are adjacent, and start at
//   planes[2 * layer + is_value] + block * block_stride + token * token_stride + head * head_stride
// with strides in bytes. Nothing need be aligned.
struct Pool {
  BlockShape shape;
  std::uint32_t num_blocks = 0;
  std::vector<std::byte*> planes;
  std::ptrdiff_t block_stride = 0;
  std::ptrdiff_t token_stride = 0;
  std::ptrdiff_t head_stride = 0;
};

// A view of KV that is only ever copied, such as 8-bit numbers, latents or layers of unequal
// shapes. A block is its part of each plane in turn, by token and then by head.
struct RawPool {
  // Each row of `row_size` bytes starts at
  //   data + block * block_stride + token * token_stride + head * head_stride
  struct Plane {
    std::byte* data = nullptr;
    std::size_t tokens = 0;
    std::size_t heads = 0;
    std::size_t row_size = 0;
    std::ptrdiff_t block_stride = 0;
    std::ptrdiff_t token_stride = 0;
    std::ptrdiff_t head_stride = 0;
  };

  std::uint32_t num_blocks = 0;
  std::vector<Plane> planes;
};

// Encoded blocks in a buffer: block i starts at bytes[offsets[i]].
template <class Byte>
struct Records {
  std::span<Byte> bytes;
  std::span<const std::int64_t> offsets;
  Codec codec = Codec::kNone;
};
using Source = Records<const std::byte>;
using Target = Records<std::byte>;

struct MoveOptions {
  // The written slots of the last block; by default all. The rest are not read, and become zeros.
  std::optional<std::uint32_t> filled;
  Path path = Path::kBest;
};

[[nodiscard]] bool is_supported(Path path) noexcept;

// The bytes of one encoded block.
[[nodiscard]] std::size_t encoded_size(const BlockShape& shape, Codec codec);

// No two targets of a call may overlap, and the buffer must not overlap the blocks that are moved.
void gather(const Pool& pool, Blocks blocks, const Target& target, const MoveOptions& options = {});
void scatter(const Source& source, const Pool& pool, Blocks blocks, Path path = Path::kBest);

// Copies if the codecs are equal, encodes from kNone and decodes to kNone. Two different lossy
// codecs throw: a block is never quantized twice. No target may overlap a source.
void recode(const BlockShape& shape, const Source& source, const Target& target,
            const MoveOptions& options = {});

// The same for whole raw blocks, whose codec must be kNone.
void gather(const RawPool& pool, Blocks blocks, const Target& target);
void scatter(const Source& source, const RawPool& pool, Blocks blocks);
// Copies records of `size` bytes, whatever their codec. No target may overlap a source.
void copy_records(std::size_t size, const Source& source, const Target& target);

// The checks of the calls above, for a codec of the caller's own. `size` is a record's.
void check_blocks(const Pool& pool, Blocks blocks, bool is_target);
void check_offsets(std::size_t buffer_size, std::span<const std::int64_t> offsets, std::size_t size,
                   bool is_target);

// Pair i of a key turns by frequencies[i] radians a position. It is the numbers i and
// i + frequencies.size(), or if interleaved, 2i and 2i + 1. The rest of the key stays as it is.
struct Rope {
  std::span<const double> frequencies;
  bool interleaved = false;
};

// A slot is block * block_size + token. A move from -1 to -1 is padding.
struct SlotMove {
  std::int64_t source;
  std::int64_t target;
  std::int64_t shift;  // in positions
};

// Copies each slot's values, and its keys turned by its shift; with a shift of 0, bit for bit. A
// target may be its own source, but no other move's source or target. Angles are computed in double
// precision. Paths may differ on keys that are not finite.
void move_slots(const Pool& pool, std::span<const SlotMove> moves, const Rope& rope,
                Path path = Path::kBest);

// The cast inside Codec::kFp8, without a scale: to e4m3, ties to even, saturating at +-448. NaN
// stays NaN. `out` has one byte for each value.
void cast_to_fp8(std::span<const float> values, std::span<std::byte> out, Path path = Path::kBest);

}  // namespace kvcore::kernels
