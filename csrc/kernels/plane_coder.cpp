#include "kernels/plane_coder.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

#include "kernels/streaming.hpp"

namespace kvcore::kernels {
namespace {

constexpr std::size_t kLine = Prefetcher::kLine;

constexpr std::size_t round_up(std::size_t size, std::size_t unit) noexcept {
  return (size + unit - 1) / unit * unit;
}

// NaN becomes 0, and a magnitude beyond `largest` becomes that.
template <class Bits>
void make_finite(std::byte* data, std::size_t count, Bits largest, Bits infinity) noexcept {
  constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);
  for (std::byte* at = data; at != data + count * sizeof(Bits); at += sizeof(Bits)) {
    Bits x = 0;
    std::memcpy(&x, at, sizeof x);
    const auto size = static_cast<Bits>(x & (kSign - 1));
    x = size > infinity ? Bits{0} : static_cast<Bits>((x & kSign) | std::min(size, largest));
    std::memcpy(at, &x, sizeof x);
  }
}

void make_finite(const Plane& packed, Dtype dtype) noexcept {
  constexpr auto kBits = std::bit_cast<std::uint32_t>(kLargest);
  const std::size_t count = packed.tokens * packed.heads * packed.dim;
  if (dtype == Dtype::kFloat16) {
    make_finite<std::uint16_t>(packed.data, count, 0x7bff, 0x7c00);
  } else if (dtype == Dtype::kBfloat16) {
    make_finite<std::uint16_t>(packed.data, count, kBits >> 16U, 0x7f80);
  } else {
    make_finite<std::uint32_t>(packed.data, count, kBits, 0x7f800000);
  }
}

}  // namespace

PlaneCoder::PlaneCoder(const BlockShape& shape, Codec codec, Group group, Path path, bool streams)
    : shape_(shape), format_(shape, codec, group), streams_(streams) {
  const PathKernels& chosen = kernels_for(path, shape.head_dim);
  kernels_ = chosen.select(shape.dtype, format_.code, group);
  padded_dim_ = round_up(shape.head_dim, chosen.step);
  const std::size_t groups =
      shape.kv_heads * (group == Group::kChannel ? padded_dim_ : shape.block_size);
  room_ = round_up(groups, kWidestStep) + kWidestStep;

  const std::size_t item = item_size(shape.dtype);
  const std::size_t numbers = padded_dim_ * shape.block_size * shape.kv_heads;
  std::size_t size = 2 * room_ * (sizeof(float) + item) + numbers * (item + 1) + kLine;
  memory_.reset(new std::byte[size]);  // not zeroed: the staging area is seldom touched
  void* start = memory_.get();
  scales_ = static_cast<float*>(std::align(kLine, size - kLine, start, size));
  bounds_ = reinterpret_cast<std::byte*>(scales_ + 2 * room_);
  staged_data_ = bounds_ + 2 * room_ * item;
  staged_codes_ = staged_data_ + numbers * item;
  std::memset(scales_, 0, 2 * room_ * (sizeof(float) + item));
}

PlaneJob PlaneCoder::direct_job(const Plane& plane, std::byte* codes, Prefetcher ahead) noexcept {
  const std::size_t item = item_size(shape_.dtype);
  const PlaneJob job{.plane = plane,
                     .codes = codes,
                     .tops = bounds_,
                     .bottoms = bounds_ + room_ * item,
                     .scales = scales_,
                     .bases = scales_ + room_,
                     .ahead = ahead};
  if (format_.group == Group::kToken) {
    const std::size_t used = plane.tokens * plane.heads * item;
    for (std::byte* bounds : {job.tops, job.bottoms}) {
      std::memset(bounds + used, 0, kWidestStep * item);
    }
  }
  return job;
}

PlaneJob PlaneCoder::staged_job(std::size_t tokens, Prefetcher ahead) noexcept {
  const auto row = static_cast<std::ptrdiff_t>(padded_dim_ * item_size(shape_.dtype));
  return direct_job(
      {staged_data_, row * shape_.kv_heads, row, tokens, shape_.kv_heads, padded_dim_},
      staged_codes_, ahead);
}

// A row is padded with its last number, which leaves its range as it is.
void PlaneCoder::stage(const Plane& plane, const Plane& staged) const noexcept {
  const std::size_t item = item_size(shape_.dtype);
  const std::size_t size = plane.dim * item;
  for (std::size_t token = 0; token < plane.tokens; ++token) {
    for (std::size_t head = 0; head < plane.heads; ++head) {
      const std::byte* source = plane.data + plane.offset(token, head);
      std::byte* row = staged.data + staged.offset(token, head);
      std::memcpy(row, source, size);
      for (std::size_t at = size; at < staged.dim * item; at += 2) {
        std::memcpy(row + at, source + size - item + (at & (item - 1)), 2);
      }
    }
  }
}

template <class Byte, class Copy>
void PlaneCoder::for_each_bounds(Byte* record, std::size_t tokens, Copy copy) noexcept {
  const std::size_t item = item_size(shape_.dtype);
  std::byte* scratch = bounds_;
  for (Byte* at = record; at != record + format_.codes_offset; at += format_.bounds_size) {
    if (format_.group == Group::kToken) {
      copy(at, scratch, tokens * shape_.kv_heads * item);
    } else if (!pads()) {
      copy(at, scratch, format_.bounds_size);
    } else {
      const std::size_t size = shape_.head_dim * item;
      for (std::size_t head = 0; head < shape_.kv_heads; ++head) {
        copy(at + head * size, scratch + head * padded_dim_ * item, size);
      }
    }
    scratch += room_ * item;
  }
}

void PlaneCoder::encode(const Plane& plane, std::byte* record, Prefetcher ahead) noexcept {
  if (plane.tokens < shape_.block_size) std::memset(record, 0, format_.size);
  if (plane.tokens == 0) return;
  std::byte* const codes = record + format_.codes_offset;
  const bool streams =
      streams_ && !pads() && reinterpret_cast<std::uintptr_t>(codes) % kStreamAlignment == 0;
  const auto kernel = streams ? kernels_.encode_streaming : kernels_.encode;
  if (pads() || !kernel(direct_job(plane, codes, ahead))) {
    const PlaneJob job = staged_job(plane.tokens, ahead);
    stage(plane, job.plane);
    if (!pads() || !kernels_.encode(job)) {
      make_finite(job.plane, shape_.dtype);
      // A new job, because the first try has left its marks after the bounds.
      kernels_.encode(staged_job(plane.tokens, ahead));
    }
    const std::size_t size = format_.row_size;
    const bool has_spare_nibble = format_.code == Code::kInt4 && plane.dim % 2 != 0;
    for (std::size_t row = 0; row < plane.tokens * plane.heads; ++row) {
      std::memcpy(codes + row * size, job.codes + row * code_bytes(format_.code, padded_dim_),
                  size);
      if (has_spare_nibble) codes[(row + 1) * size - 1] &= std::byte{15};
    }
  }
  for_each_bounds(record, plane.tokens, [&](std::byte* stored, std::byte* found, std::size_t size) {
    Prefetcher nothing(nullptr, 0);
    if (streams) {
      stream(stored, found, size, nothing);
    } else {
      std::memcpy(stored, found, size);
    }
  });
}

void PlaneCoder::decode(const std::byte* record, const Plane& plane, Prefetcher ahead) noexcept {
  for_each_bounds(record, plane.tokens,
                  [](const std::byte* stored, std::byte* scratch, std::size_t size) {
                    std::memcpy(scratch, stored, size);
                  });
  const std::byte* const codes = record + format_.codes_offset;
  if (!pads()) {
    // A decoder only reads the codes.
    const PlaneJob job = direct_job(plane, const_cast<std::byte*>(codes), ahead);
    (streams_ && plane.is_aligned() ? kernels_.decode_streaming : kernels_.decode)(job);
    return;
  }
  const PlaneJob job = staged_job(plane.tokens, ahead);
  const std::size_t padded_row = code_bytes(format_.code, padded_dim_);
  std::memset(job.codes, 0, plane.tokens * plane.heads * padded_row);
  for (std::size_t row = 0; row < plane.tokens * plane.heads; ++row) {
    std::memcpy(job.codes + row * padded_row, codes + row * format_.row_size, format_.row_size);
  }
  kernels_.decode(job);
  for (std::size_t token = 0; token < plane.tokens; ++token) {
    for (std::size_t head = 0; head < plane.heads; ++head) {
      std::memcpy(plane.data + plane.offset(token, head),
                  job.plane.data + job.plane.offset(token, head),
                  plane.dim * item_size(shape_.dtype));
    }
  }
}

std::size_t PlaneCoder::filled(const std::byte* record) const noexcept {
  const std::size_t item = item_size(shape_.dtype);
  std::size_t tokens = shape_.block_size;
  for (; tokens > 0; --tokens) {
    const std::byte* top = record + (tokens - 1) * shape_.kv_heads * item;
    if (std::any_of(top, top + item, [](std::byte part) { return part != std::byte{}; })) break;
  }
  return tokens;
}

}  // namespace kvcore::kernels
