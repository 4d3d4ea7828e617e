// The kernels, written once for every instruction set; see numbers.hpp for how they are compiled.
//
// Every path does the same IEEE operations on each number, which is why they agree to the bit. The
// build turns off the contraction of a multiply and an add, which only some paths could do.
#pragma once

#include "kernels/numbers.hpp"
#include "kernels/paths.hpp"
#include "kernels/rotate.hpp"

namespace kvcore::kernels {

template <class Isa, Dtype kDtype, Code kCode, Group kGroup>
class Quantizer : Numbers<Isa> {
  using Base = Numbers<Isa>;
  using Base::kLanes, Base::kStep, Base::splat;
  using typename Base::Floats, typename Base::Ints, typename Base::Pair;

  static constexpr std::size_t kItem = item_size(kDtype);
  // The numbers' bits. Their range is found on these, 16-bit dtypes at twice the rate of floats.
  using Raw = std::conditional_t<kItem == 2, typename Isa::Shorts, Ints>;
  using Item = std::conditional_t<kItem == 2, std::int16_t, std::int32_t>;
  static constexpr Item kMagnitude = kItem == 2 ? 0x7fff : static_cast<Item>(0x7fffffff);

  static constexpr bool kHasBottom = kCode == Code::kInt4;
  static constexpr float kTopCode = kCode == Code::kFp8 ? 448 : kCode == Code::kInt8 ? 127 : 15;
  // Keeps scales, and all that is multiplied by them, finite and normal.
  static constexpr float kLeastSpan = 0x1p-100F;

 public:
  [[gnu::flatten]] static bool encode(const PlaneJob& given) {
    PlaneJob job = given;  // or every store of bytes would force its fields to be reloaded
    kGroup == Group::kChannel ? bound_channels(job) : bound_tokens(job);

    if (!compute_scales<true>(job)) return false;

    // One step is too long a chain for the CPU to overlap with the next, so three steps advance
    // together, each at its own stage. Until the stages fill, zeros go where the first step will.
    Pair scaled{};
    typename Isa::Shorts coded{};
    std::byte* scaled_target = job.codes;
    std::byte* coded_target = job.codes;
    const auto shift = [&] {
      Base::template store_codes<kCode>(coded_target, coded);
      coded = Base::template to_codes<kCode>(scaled);
      coded_target = scaled_target;
    };
    for_each_step(job, job.plane.dim * kItem,
                  [&](const std::byte* data, std::byte* codes, Pair scale, Pair base) {
                    shift();
                    Pair x = Base::template load<kDtype>(data);
                    if constexpr (kHasBottom) x = {x.low - base.low, x.high - base.high};
                    scaled = {x.low * scale.low, x.high * scale.high};
                    scaled_target = codes;
                  });
    shift();
    shift();
    return true;
  }

  template <bool kStream>
  [[gnu::flatten]] static void decode(const PlaneJob& given) {
    PlaneJob job = given;
    compute_scales<false>(job);
    // Twice the pace of the codes, so that the bounds are fetched too.
    const std::size_t pace = 2 * code_bytes(kCode, job.plane.dim);
    for_each_step(job, pace, [](std::byte* data, const std::byte* codes, Pair scale, Pair base) {
      Pair x = Base::template load_codes<kCode>(codes);
      x = {x.low * scale.low, x.high * scale.high};
      if constexpr (kHasBottom) x = {x.low + base.low, x.high + base.high};
      Base::template store<kDtype, kStream>(data, x);
    });
  }

 private:
  // The lane-by-lane range of some vectors, as integers that order as the numbers do. A NaN lies
  // beyond the infinity of its sign, so it always shows in a bound.
  struct Range {
    Raw top;
    Raw bottom;

    explicit Range(const std::byte* first) : top(key(first)), bottom(top) {}

    void add(Raw high, Raw low) {
      top = high > top ? high : top;
      bottom = low < bottom ? low : bottom;
    }
    void add(const std::byte* source) { add(key(source), key(source)); }

    static Raw key(const std::byte* source) {
      const Raw x = Base::template read<Raw>(source);
      return kHasBottom ? Isa::negate_where(x & kMagnitude, x) : x & kMagnitude;
    }
  };

  static Raw from_key(Raw key) { return key < 0 ? -key | ~kMagnitude : key; }

  // A few tokens at a time: all of them, a power of two apart, would not fit one set of the cache.
  static void bound_channels(const PlaneJob& job) {
    constexpr std::size_t kTokens = 4;
    const Plane& plane = job.plane;
    const std::size_t row_size = plane.dim * kItem;
    for (std::size_t token = 0; token < plane.tokens; token += kTokens) {
      for (std::size_t head = 0; head < plane.heads; ++head) {
        const std::byte* rows[kTokens];
        for (std::size_t i = 0; i < kTokens; ++i) {
          rows[i] = plane.data + plane.offset(token + i < plane.tokens ? token + i : token, head);
        }
        std::byte* const tops = job.tops + head * row_size;
        std::byte* const bottoms = job.bottoms + head * row_size;
        for (std::size_t at = 0; at < row_size; at += sizeof(Raw)) {
          Range range(rows[0] + at);
          for (std::size_t i = 1; i < kTokens; ++i) range.add(rows[i] + at);
          if (token > 0) {
            range.add(Base::template read<Raw>(tops + at), Base::template read<Raw>(bottoms + at));
          }
          Base::write(tops + at, range.top);
          if constexpr (kHasBottom) Base::write(bottoms + at, range.bottom);
        }
      }
    }
  }

  static void bound_tokens(const PlaneJob& job) {
    const Plane& plane = job.plane;
    for_each_row(plane, [&](const std::byte* data, std::size_t row, std::size_t /*head*/) {
      // The first and the last vector, then pairs: taking one twice does no harm.
      const std::byte* const last = data + plane.dim * kItem - sizeof(Raw);
      Range range(last);
      range.add(data);
      for (data += sizeof(Raw); data < last; data += 2 * sizeof(Raw)) {
        range.add(data);
        range.add(data + sizeof(Raw));
      }
      Base::write(job.tops + row * kItem, Isa::highest(range.top));
      if constexpr (kHasBottom) {
        Base::write(job.bottoms + row * kItem, static_cast<Item>(~Isa::highest(~range.bottom)));
      }
    });
  }

  // From a Range's keys to the bounds that are stored.
  static void finish_bounds(const PlaneJob& job, std::size_t groups) {
    std::byte* const tops = job.tops;
    std::byte* const bottoms = job.bottoms;
    for (std::size_t at = 0; at < groups * kItem; at += sizeof(Raw)) {
      const Raw top = from_key(Base::template read<Raw>(tops + at));
      // A top of +0 marks an unwritten slot, so a written one gets -0.
      Base::write(tops + at, top | ((top == 0) & ~kMagnitude));
      if (kHasBottom) Base::write(bottoms + at, from_key(Base::template read<Raw>(bottoms + at)));
    }
  }

  // Returns whether all bounds are within kLargest.
  template <bool kEncode>
  static bool compute_scales(const PlaneJob& job) {
    const Plane& plane = job.plane;
    const std::size_t groups = plane.heads * (kGroup == Group::kChannel ? plane.dim : plane.tokens);
    Ints largest{};
    if constexpr (kEncode) finish_bounds(job, groups);
    for (std::size_t i = 0; i < groups; i += kLanes) {
      const auto bound = [&](const std::byte* bounds) {
        const Floats x = Base::template load_one<kDtype>(bounds + i * kItem);
        const Ints size = Base::bits(x) & 0x7fffffff;
        largest = size > largest ? size : largest;
        return x;
      };
      Floats span = bound(job.tops);
      if constexpr (kHasBottom) {
        const Floats bottom = bound(job.bottoms);
        Base::write(job.bases + i, bottom);
        span -= bottom;
      }
      span = span > kLeastSpan ? span : splat(kLeastSpan);
      constexpr float kLoaded = kCode == Code::kFp8 ? kTopCode / Base::kFp8Shortfall : kTopCode;
      Base::write(job.scales + i, kEncode ? kTopCode / span : span / kLoaded);
    }
    return Isa::highest(largest) <= __builtin_bit_cast(std::int32_t, kLargest);
  }

  // In the order of the plane's memory, which prefetching and streaming both need.
  template <class Visit>
  static void for_each_row(const Plane& plane, Visit visit) {
    const bool by_head = plane.is_by_head();
    const std::size_t outer = by_head ? plane.heads : plane.tokens;
    const std::size_t inner = by_head ? plane.tokens : plane.heads;
    const std::ptrdiff_t data_step = by_head ? plane.token_stride : plane.head_stride;
    const std::size_t row_step = by_head ? plane.heads : 1;
    const std::size_t head_step = by_head ? 0 : 1;
    for (std::size_t i = 0; i < outer; ++i) {
      std::ptrdiff_t at = by_head ? plane.offset(0, i) : plane.offset(i, 0);
      std::size_t row = by_head ? i : i * plane.heads;
      std::size_t head = by_head ? i : 0;
      for (std::size_t j = 0; j < inner; ++j, at += data_step, row += row_step, head += head_step) {
        visit(plane.data + at, row, head);
      }
    }
  }

  // Gives each step's numbers, codes, scales and bases, and prefetches `pace` bytes for each row.
  template <class Visit>
  static void for_each_step(PlaneJob& job, std::size_t pace, Visit visit) {
    const std::size_t dim = job.plane.dim;
    for_each_row(job.plane, [&](std::byte* data, std::size_t row, std::size_t head) {
      job.ahead.advance(pace);
      std::byte* codes = job.codes + row * code_bytes(kCode, dim);
      const auto spread = [&](const float* numbers, std::size_t at) -> Pair {
        if constexpr (kGroup == Group::kToken) return {splat(numbers[row]), splat(numbers[row])};
        const float* first = numbers + head * dim + at;
        return {Base::template read<Floats>(first), Base::template read<Floats>(first + kLanes)};
      };
      Pair scale = spread(job.scales, 0);
      Pair base = spread(job.bases, 0);
      for (std::size_t at = 0; at < dim; at += kStep) {
        if constexpr (kGroup == Group::kChannel) {
          scale = spread(job.scales, at);
          base = spread(job.bases, at);
        }
        visit(data, codes, scale, base);
        data += kStep * kItem;
        codes += code_bytes(kCode, kStep);
      }
    });
  }
};

template <class Isa>
class PathOf {
  template <Dtype kDtype, Code kCode, Group kGroup>
  static PlaneKernels select() {
    using Kernels = Quantizer<Isa, kDtype, kCode, kGroup>;
    return {Kernels::encode, Kernels::template decode<false>,
            Kernels::template decode<Isa::kStreams>};
  }

  template <Dtype kDtype, Code kCode>
  static PlaneKernels select(Group group) {
    return group == Group::kChannel ? select<kDtype, kCode, Group::kChannel>()
                                    : select<kDtype, kCode, Group::kToken>();
  }

  template <Dtype kDtype>
  static PlaneKernels select(Code code, Group group) {
    if (code == Code::kFp8) return select<kDtype, Code::kFp8>(group);
    return code == Code::kInt8 ? select<kDtype, Code::kInt8>(group)
                               : select<kDtype, Code::kInt4>(group);
  }

  static PlaneKernels select_plane(Dtype dtype, Code code, Group group) {
    if (dtype == Dtype::kFloat16) return select<Dtype::kFloat16>(code, group);
    return dtype == Dtype::kBfloat16 ? select<Dtype::kBfloat16>(code, group)
                                     : select<Dtype::kFloat32>(code, group);
  }

  static void cast(const float* values, std::byte* out) {
    using Base = Numbers<Isa>;
    const auto x = Base::template load<Dtype::kFloat32>(reinterpret_cast<const std::byte*>(values));
    Base::template store_codes<Code::kFp8>(out, Base::template to_codes<Code::kFp8>(x));
  }

 public:
  static constexpr PathKernels kKernels = {Numbers<Isa>::kStep, select_plane,
                                           RotatorsOf<Isa>::select_rotation, cast};
};

}  // namespace kvcore::kernels
