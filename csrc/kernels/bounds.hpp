// Finds each group's top and bottom, written once for every instruction set; see numbers.hpp for
// how it is compiled.
#pragma once

#include "kernels/numbers.hpp"
#include "kernels/paths.hpp"

namespace kvcore::kernels {

// Without kHasBottom, a top is the largest magnitude.
template <class Isa, Dtype kDtype, bool kHasBottom>
class Bounds {
  using Base = Numbers<Isa>;
  static constexpr std::size_t kItem = item_size(kDtype);
  // The numbers' bits. Their range is found on these, 16-bit dtypes at twice the rate of floats.
  using Raw = std::conditional_t<kItem == 2, typename Isa::Shorts, typename Isa::Ints>;
  using Item = std::conditional_t<kItem == 2, std::int16_t, std::int32_t>;
  static constexpr Item kMagnitude = kItem == 2 ? 0x7fff : static_cast<Item>(0x7fffffff);

 public:
  static void find(const PlaneJob& job, Group group) {
    group == Group::kChannel ? bound_channels(job) : bound_tokens(job);
    finish_bounds(job, job.plane.groups(group));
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
    for_each_row(plane, plane.is_by_head(),
                 [&](const std::byte* data, std::size_t row, std::size_t /*head*/) {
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
                     Base::write(job.bottoms + row * kItem,
                                 static_cast<Item>(~Isa::highest(~range.bottom)));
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
};

}  // namespace kvcore::kernels
