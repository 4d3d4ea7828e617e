// Changing the size of a live pool.
#include <algorithm>
#include <array>

#include "containers/fail.hpp"
#include "manager/core.hpp"

namespace kvcore {

void Core::set_size(std::uint32_t num_blocks) noexcept {
  num_blocks_ = num_blocks;
  const auto slab = static_cast<std::uint32_t>(tiers_[kDevice].slab_size);
  capacity_ = num_blocks - (num_blocks % slab) - (options_.null_block ? slab : 0);
  max_length_ = most_tokens(capacity_);
  tiers_[kDevice].options.size = num_blocks;
  tree_.resize(capacity_);
}

void Core::check_size(std::uint32_t num_blocks) const {
  const std::uint64_t set_aside =
      (options_.null_block ? tiers_[kDevice].slab_size : 0) + options_.pin_budget;
  if (num_blocks > kMaxBlocks) {
    fail(ErrorKind::kArgument, "num_blocks is ", num_blocks, " but the most is ", kMaxBlocks);
  }
  if (num_blocks <= set_aside) {
    fail(ErrorKind::kArgument, "num_blocks is ", num_blocks, ", which leaves none",
         options_.null_block ? " beside the null block" : "",
         options_.pin_budget > 0 ? kvcore::compose(" after a pin_budget of ", options_.pin_budget)
                                 : "");
  }
}

void Core::check_plain(const char* call) const {
  if (lanes_.are_plain()) return;
  fail(ErrorKind::kState, call, " needs a manager with one full group of size 1");
}

void Core::check_can_renumber(const char* purpose) const {
  bool is_busy = transfers_.anchored_in(kDevice) > 0 || transfers_.blocking() > 0;
  steps_.for_each([&](std::uint32_t, const Step& step) { is_busy |= !step.rows.empty(); });
  if (is_busy || !loading_.empty()) {
    fail(ErrorKind::kState, "the pool cannot ", purpose,
         " while a step is open or a transfer uses it; end those first");
  }
}

void Core::check_can_shrink(std::uint32_t num_blocks) const {
  check_can_renumber("shrink");
  const std::uint32_t most = most_tokens(num_blocks - (options_.null_block ? 1 : 0));
  sequences_.for_each([&](std::uint32_t, const Sequence& seq) {
    if (seq.tokens.size() <= most) return;
    fail(ErrorKind::kCapacity, "a live sequence has ", seq.tokens.size(), " tokens but a pool of ",
         num_blocks, " blocks takes ", most, "; release it or keep more blocks");
  });
}

std::vector<BlockCopy> Core::resize(std::uint32_t num_blocks, SequenceIds victims) {
  check_plain("resize");
  check_size(num_blocks);
  check_victims(victims);
  if (options_.domains > 1) {
    fail(ErrorKind::kState, "a pool with domains cannot be resized: they are ranges of its ids");
  }
  if (num_blocks < num_blocks_) check_can_shrink(num_blocks);
  const std::uint32_t lost = num_blocks_ - std::min(num_blocks_, num_blocks);
  ++call_;
  Room room = open_room();
  room.budget().need(0, lost);
  if (const std::uint64_t missing = plan(room, victims)) {
    fail(ErrorKind::kCapacity, "sequences and pins hold ", missing, " blocks more than a pool of ",
         num_blocks, " has; name more victims or keep more blocks");
  }
  Arena arena(num_blocks, std::array{1U}, 1);
  std::vector<BlockId> moved_to(lost);  // for each id that goes
  std::vector<BlockCopy> copies;
  copies.reserve(std::min(lost, num_blocks));
  gathered_.reserve(std::max(lost, num_blocks));

  // As many blocks are freed as the pool loses, so there is a lower id for each that is in use.
  trim(room);
  gather(room.demand());
  arena_.free(gathered_.view());
  const auto bound = static_cast<BlockId>(num_blocks);
  for (BlockId source = bound, target = 0; BlockId& to : moved_to) {
    if (arena_.is_allocated(source)) {
      while (arena_.is_allocated(target)) ++target;
      copies.push_back({source, to = target++});
    }
    ++source;
  }
  if (lost > 0) {
    renumber([&](std::uint32_t, BlockId block) {
      return block < bound ? block : moved_to[static_cast<std::size_t>(block - bound)];
    });
  }

  // The new arena starts with every block in use once, and is brought into line.
  gathered_.truncate(0);
  arena.allocate({gathered_.extend(num_blocks), num_blocks});
  auto copy = copies.begin();
  for (BlockId block = 0; block < bound; ++block) {
    const BlockId was = copy != copies.end() && copy->target == block ? copy++->source : block;
    const std::uint32_t references = arena_.is_allocated(was) ? arena_.references(was) : 0;
    if (references == 0) arena.free({&block, 1});
    for (std::uint32_t i = 1; i < references; ++i) arena.retain({&block, 1});
  }
  arena_ = std::move(arena);
  set_size(num_blocks);
  return copies;
}

}  // namespace kvcore
