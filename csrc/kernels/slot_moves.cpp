// Moves slots within a pool: values are copied, and keys are turned to their new positions.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "containers/fail.hpp"
#include "kernels/copier.hpp"
#include "kernels/paths.hpp"
#include "kvcore/kernels.hpp"

namespace kvcore::kernels {
namespace {

bool is_padding(const SlotMove& move) noexcept { return move.source == -1 && move.target == -1; }

void check_rope(const BlockShape& shape, const Rope& rope) {
  if (rope.frequencies.size() > shape.head_dim / 2) {
    fail(ErrorKind::kArgument, "the rope turns ", 2 * rope.frequencies.size(),
         " numbers of a key but head_dim is ", shape.head_dim, "; give the rope of this model");
  }
  // Beyond this, a shift could make an angle infinite.
  constexpr double kHighest = 1e200;
  if (!std::ranges::all_of(rope.frequencies, [](double f) { return std::abs(f) < kHighest; })) {
    fail(ErrorKind::kArgument, "the rope has a frequency that is not finite; check its parameters");
  }
}

void check_moves(const Pool& pool, std::span<const SlotMove> moves, const Rope& rope) {
  const std::int64_t slots = std::int64_t{pool.num_blocks} * pool.shape.block_size;
  std::vector<std::int64_t> targets;
  targets.reserve(moves.size());
  for (std::size_t i = 0; i < moves.size(); ++i) {
    if (is_padding(moves[i])) continue;
    for (const std::int64_t slot : {moves[i].source, moves[i].target}) {
      if (slot < 0 || slot >= slots) {
        fail(ErrorKind::kArgument, "moves[", i, "] has the slot ", slot,
             " but slots are from 0 to ", slots - 1, ", the pool's last");
      }
    }
    if (moves[i].shift != 0 && rope.frequencies.empty()) {
      fail(ErrorKind::kArgument, "moves[", i, "] has the shift ", moves[i].shift,
           " but there is no rope to turn its keys by; give the model's");
    }
    targets.push_back(moves[i].target);
  }
  std::ranges::sort(targets);
  if (const auto twice = std::ranges::adjacent_find(targets); twice != targets.end()) {
    fail(ErrorKind::kArgument, "slot ", *twice, " would be written twice; name each target once");
  }
  for (const SlotMove& move : moves) {
    if (move.source != move.target && std::ranges::binary_search(targets, move.source)) {
      fail(ErrorKind::kArgument, "slot ", move.source,
           " is the source of one move and the target of another; make them in two calls");
    }
  }
}

// Moves of adjacent slots of one block to adjacent slots of one block. Offsets are into a plane.
struct Stretch {
  std::ptrdiff_t source;
  std::ptrdiff_t target;
  std::size_t tokens;
  std::int64_t shift;
};

std::vector<Stretch> stretches_of(const Pool& pool, std::span<const SlotMove> moves) {
  const std::int64_t size = pool.shape.block_size;
  const auto offset = [&](std::int64_t slot) {
    return slot / size * pool.block_stride + slot % size * pool.token_stride;
  };
  std::vector<Stretch> stretches;
  const SlotMove* last = nullptr;
  for (const SlotMove& move : moves) {
    if (is_padding(move) || (move.source == move.target && move.shift == 0)) continue;
    if (last != nullptr && move.shift == last->shift && move.source == last->source + 1 &&
        move.target == last->target + 1 && move.source % size != 0 && move.target % size != 0) {
      ++stretches.back().tokens;
    } else {
      stretches.push_back({offset(move.source), offset(move.target), 1, move.shift});
    }
    last = &move;
  }
  return stretches;
}

class SlotMover {
 public:
  SlotMover(const Pool& pool, const Rope& rope, Path path, bool streams)
      : pool_(pool),
        rope_(rope),
        width_(rope.frequencies.size() * (rope.interleaved ? 2 : 1)),
        row_size_(pool.shape.head_dim * item_size(pool.shape.dtype)),
        kernels_(kernels_for(path, width_).select_rotation(pool.shape.dtype, rope.interleaved)),
        streams_(streams),
        cosines_(width_ + kWidestStep),
        sines_(width_ + kWidestStep),
        copier_(streams) {}

  // All the stretches have the same shift.
  void move(std::span<const Stretch> stretches) noexcept {
    const std::int64_t shift = stretches.front().shift;
    set_angles(shift);
    for (std::size_t i = 0; i < pool_.planes.size(); ++i) {
      if (i % 2 == 0 && shift != 0) {
        rotate(pool_.planes[i], stretches);
      } else {
        for (const Stretch& stretch : stretches) copy(pool_.planes[i], stretch);
      }
    }
  }

 private:
  void set_angles(std::int64_t shift) noexcept {
    for (std::size_t i = 0; i < width_; ++i) {
      const double angle =
          static_cast<double>(shift) * rope_.frequencies[rope_.interleaved ? i / 2 : i];
      const bool is_second = rope_.interleaved && i % 2 == 1;
      cosines_[i] = static_cast<float>(std::cos(angle));
      sines_[i] = static_cast<float>(is_second ? -std::sin(angle) : std::sin(angle));
    }
  }

  [[nodiscard]] Plane target_of(std::byte* plane, const Stretch& stretch) const noexcept {
    return {plane + stretch.target, pool_.token_stride,   pool_.head_stride,
            stretch.tokens,         pool_.shape.kv_heads, pool_.shape.head_dim};
  }

  // Whether a stretch is one piece of memory.
  [[nodiscard]] bool is_dense(const Stretch& stretch) const noexcept {
    const std::size_t heads = pool_.shape.kv_heads;
    const auto spans = [&](std::ptrdiff_t stride, std::size_t rows) {
      return std::cmp_equal(stride, rows * row_size_);
    };
    return ((heads == 1 || spans(pool_.head_stride, 1)) && spans(pool_.token_stride, heads)) ||
           (spans(pool_.token_stride, 1) && spans(pool_.head_stride, stretch.tokens));
  }

  [[nodiscard]] std::size_t size_of(const Stretch& stretch) const noexcept {
    return stretch.tokens * pool_.shape.kv_heads * row_size_;
  }

  void rotate(std::byte* plane, std::span<const Stretch> stretches) const noexcept {
    for (std::size_t i = 0; i < stretches.size(); ++i) {
      const Stretch& stretch = stretches[i];
      Prefetcher ahead(nullptr, 0);
      if (i + 1 < stretches.size() && is_dense(stretches[i + 1])) {
        ahead = {plane + stretches[i + 1].source, size_of(stretches[i + 1])};
      }
      const Plane target = target_of(plane, stretch);
      const bool streams = streams_ && stretch.source != stretch.target && target.is_aligned() &&
                           width_ % kStreamAlignment == 0;
      (streams ? kernels_.rotate_streaming : kernels_.rotate)(
          {target, plane + stretch.source, width_, cosines_.data(), sines_.data(), ahead});
    }
  }

  void copy(std::byte* plane, const Stretch& stretch) noexcept {
    if (stretch.source == stretch.target) return;
    const Plane target = target_of(plane, stretch);
    const std::byte* source = plane + stretch.source;
    if (is_dense(stretch)) {
      copier_.add(target.data, source, size_of(stretch));
      return;
    }
    for (std::size_t head = 0; head < target.heads; ++head) {
      for (std::size_t token = 0; token < target.tokens; ++token) {
        const std::ptrdiff_t at = target.offset(token, head);
        copier_.add(target.data + at, source + at, row_size_);
      }
    }
  }

  const Pool& pool_;
  const Rope& rope_;
  std::size_t width_;
  std::size_t row_size_;
  RotateKernels kernels_;
  bool streams_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
  Copier copier_;  // its end orders the streamed keys too
};

}  // namespace

void move_slots(const Pool& pool, std::span<const SlotMove> moves, const Rope& rope, Path path) {
  check_blocks(pool, {}, false);
  check_rope(pool.shape, rope);
  check_moves(pool, moves, rope);
  const std::vector<Stretch> stretches = stretches_of(pool, moves);
  const std::size_t slot_size = encoded_size(pool.shape, Codec::kNone) / pool.shape.block_size;
  std::size_t slots = 0;
  for (const Stretch& stretch : stretches) slots += stretch.tokens;
  SlotMover mover(pool, rope, path, slots * slot_size >= kStreamFrom);
  for (auto first = stretches.begin(); first != stretches.end();) {
    const auto last = std::find_if(first, stretches.end(),
                                   [&](const Stretch& each) { return each.shift != first->shift; });
    mover.move({first, last});
    first = last;
  }
}

}  // namespace kvcore::kernels
