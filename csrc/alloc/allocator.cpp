#include "kvcore/allocator.hpp"

#include <algorithm>
#include <mutex>
#include <numeric>

#include "alloc/arena.hpp"
#include "containers/fail.hpp"

namespace kvcore {
namespace {

ArenaOptions validated(ArenaOptions options) {
  constexpr auto kBad = ErrorKind::kArgument;
  if (options.units == 0 || options.units > kMaxBlocks) {
    fail(kBad, "num_blocks is ", options.units, " but must be from 1 to ", kMaxBlocks);
  }
  if (options.sizes.empty()) fail(kBad, "sizes is empty; give at least one size class");
  std::uint64_t least = 1;
  for (const std::uint32_t size : options.sizes) {
    if (size == 0) fail(kBad, "sizes has a 0, but a block takes at least 1 unit");
    least = std::lcm(least, std::uint64_t{size});
    if (least > options.units) {
      fail(kBad, "a slab for these sizes takes at least ", least, " units but the arena has ",
           options.units, "; raise num_blocks");
    }
  }
  if (options.slab_size == 0) options.slab_size = static_cast<std::uint32_t>(least);
  if (options.slab_size % least != 0) {
    fail(kBad, "slab_size is ", options.slab_size, " but must be a multiple of ", least,
         ", so that every size divides it");
  }
  if (options.units % options.slab_size != 0) {
    fail(kBad, "num_blocks is ", options.units, " but must be a multiple of the slab size, ",
         options.slab_size);
  }
  const std::uint32_t slabs = options.units / options.slab_size;
  if (options.domains == 0 || options.domains > slabs) {
    fail(kBad, "domains is ", options.domains, " but must be from 1 to the number of slabs, ",
         slabs);
  }
  return options;
}

std::vector<std::uint32_t> blocks_per_slab(const ArenaOptions& options) {
  std::vector<std::uint32_t> per_slab = options.sizes;
  for (std::uint32_t& size : per_slab) size = options.slab_size / size;
  return per_slab;
}

}  // namespace

struct BlockAllocator::State {
  explicit State(const ArenaOptions& given)
      : options(validated(given)),
        arena(options.units / options.slab_size, blocks_per_slab(options), options.domains) {}

  void check_class(std::uint32_t size_class) const {
    const std::size_t classes = options.sizes.size();
    if (size_class >= classes) {
      fail(ErrorKind::kArgument, "size_class is ", size_class, " but must be below ", classes);
    }
  }

  void check_domain(std::uint32_t domain) const {
    if (domain >= options.domains) {
      fail(ErrorKind::kArgument, "domain is ", domain, " but must be below ", options.domains);
    }
  }

  void check_id(BlockId block, std::uint32_t size_class) const {
    check_class(size_class);
    if (static_cast<std::uint32_t>(block) >= arena.id_bound(size_class)) {
      fail(ErrorKind::kArgument, "there is no block ", block, "; ids run from 0 to ",
           arena.id_bound(size_class) - 1);
    }
  }

  [[noreturn]] void refuse(BlockId block, std::uint32_t size_class) const {
    check_id(block, size_class);
    fail(ErrorKind::kHandle, "block ", block,
         arena.is_allocated(block, size_class) ? " is listed more often than it has references"
                                               : " is not allocated; was it freed twice?");
  }

  bool allocate_in_domains(std::span<BlockId> out, const AllocateOptions& wanted);

  ArenaOptions options;
  Arena arena;
  std::mutex mutex;
};

bool BlockAllocator::State::allocate_in_domains(std::span<BlockId> out,
                                                const AllocateOptions& wanted) {
  if (const std::uint32_t home = wanted.domains[0];
      wanted.domains.size() == 1 && out.size() <= arena.available(wanted.size_class, home)) {
    arena.allocate(out, wanted.size_class, home);
    return true;
  }
  const auto domain_for = [&](std::size_t i) { return wanted.domains[i % wanted.domains.size()]; };
  std::vector<std::uint32_t> share(options.domains);
  for (std::size_t i = 0; i < out.size(); ++i) ++share[domain_for(i)];
  for (std::uint32_t domain = 0; domain < share.size(); ++domain) {
    const std::uint32_t room = arena.available(wanted.size_class, domain);
    if (share[domain] > room && !wanted.spill) return false;
    share[domain] = std::min(share[domain], room);
  }

  // Each domain's share is taken in one piece, so that its ids are adjacent, and then dealt out.
  std::vector<BlockId> taken(out.size());
  std::vector<std::size_t> next(share.size());
  std::size_t spilled = 0;
  for (std::uint32_t domain = 0; domain < share.size(); ++domain) {
    next[domain] = spilled;
    arena.allocate(std::span(taken).subspan(spilled, share[domain]), wanted.size_class, domain);
    spilled += share[domain];
  }
  arena.allocate(std::span(taken).subspan(spilled), wanted.size_class);
  for (std::size_t i = 0; i < out.size(); ++i) {
    const std::uint32_t domain = domain_for(i);
    if (share[domain] == 0) {
      out[i] = taken[spilled++];
    } else {
      --share[domain];
      out[i] = taken[next[domain]++];
    }
  }
  return true;
}

BlockAllocator::BlockAllocator(const ArenaOptions& options)
    : state_(std::make_unique<State>(options)) {}
BlockAllocator::~BlockAllocator() = default;

bool BlockAllocator::allocate(std::span<BlockId> out, const AllocateOptions& wanted) {
  State& state = *state_;
  state.check_class(wanted.size_class);
  for (const std::uint32_t domain : wanted.domains) state.check_domain(domain);
  const std::scoped_lock lock(state.mutex);
  if (out.size() > state.arena.available(wanted.size_class)) return false;
  if (!wanted.domains.empty()) return state.allocate_in_domains(out, wanted);
  state.arena.allocate(out, wanted.size_class);
  return true;
}

void BlockAllocator::retain(Blocks blocks, std::uint32_t size_class) {
  const std::scoped_lock lock(state_->mutex);
  state_->check_class(size_class);
  for (const BlockId block : blocks) {
    if (!state_->arena.is_allocated(block, size_class)) state_->refuse(block, size_class);
    if (state_->arena.references(block, size_class) + blocks.size() > kMaxCount) {
      fail(ErrorKind::kArgument, "block ", block, " cannot have over ", kMaxCount, " references");
    }
  }
  state_->arena.retain(blocks, size_class);
}

void BlockAllocator::free(Blocks blocks, std::uint32_t size_class) {
  State& state = *state_;
  state.check_class(size_class);
  const std::scoped_lock lock(state.mutex);
  if (const BlockId* fault = state.arena.try_free(blocks, size_class)) {
    state.refuse(*fault, size_class);
  }
}

std::uint32_t BlockAllocator::references(BlockId block, std::uint32_t size_class) const {
  const std::scoped_lock lock(state_->mutex);
  state_->check_id(block, size_class);
  const Arena& arena = state_->arena;
  return arena.is_allocated(block, size_class) ? arena.references(block, size_class) : 0;
}

std::uint32_t BlockAllocator::domain_of(BlockId block, std::uint32_t size_class) const {
  state_->check_id(block, size_class);
  return state_->arena.domain_of(block, size_class);
}

std::uint32_t BlockAllocator::available(std::uint32_t size_class) const {
  const std::scoped_lock lock(state_->mutex);
  state_->check_class(size_class);
  return state_->arena.available(size_class);
}

std::uint32_t BlockAllocator::available(std::uint32_t size_class, std::uint32_t domain) const {
  const std::scoped_lock lock(state_->mutex);
  state_->check_class(size_class);
  state_->check_domain(domain);
  return state_->arena.available(size_class, domain);
}

const ArenaOptions& BlockAllocator::options() const noexcept { return state_->options; }

void BlockAllocator::check() const {
  const std::scoped_lock lock(state_->mutex);
  state_->arena.check();
}

}  // namespace kvcore
