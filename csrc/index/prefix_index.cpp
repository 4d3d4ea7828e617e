#include "kvcore/prefix_index.hpp"

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>

#include "containers/fail.hpp"
#include "index/tree.hpp"

namespace kvcore {
namespace {

// The ids that are in the index. They are the caller's, so they may be sparse.
class IdSet {
 public:
  [[nodiscard]] std::uint32_t size() const noexcept { return size_; }

  // Adds them all, or throws and adds none.
  void insert(Blocks blocks) {
    std::size_t done = 0;
    try {
      std::uint64_t* word = nullptr;
      for (; done < blocks.size(); ++done, ++size_) {
        const BlockId block = blocks[done];
        if (word == nullptr || block / 64 != blocks[done - 1] / 64) word = &words_[block / 64];
        if ((*word & bit(block)) != 0) {
          fail(ErrorKind::kArgument, "block ", block,
               " already stands for other tokens; evict it before using its id again");
        }
        *word |= bit(block);
      }
    } catch (...) {
      erase(blocks.first(done));
      throw;
    }
  }

  void erase(Blocks blocks) noexcept {
    for (std::size_t i = 0; i < blocks.size();) {
      const auto word = words_.find(blocks[i] / 64);
      for (; i < blocks.size() && blocks[i] / 64 == word->first; ++i)
        word->second &= ~bit(blocks[i]);
      if (word->second == 0) words_.erase(word);
    }
    size_ -= static_cast<std::uint32_t>(blocks.size());
  }

  [[nodiscard]] bool contains(BlockId block) const {
    const auto word = words_.find(block / 64);
    return word != words_.end() && (word->second & bit(block)) != 0;
  }

 private:
  static std::uint64_t bit(BlockId block) noexcept {
    return std::uint64_t{1} << (static_cast<std::uint32_t>(block) % 64);
  }

  std::unordered_map<BlockId, std::uint64_t> words_;
  std::uint32_t size_ = 0;
};

}  // namespace

struct PrefixIndex::State {
  struct Holder {
    Hold hold;
    std::vector<BlockId> blocks;
  };
  // A validated key, and what the tree has for it.
  struct Query {
    Marks marks;
    std::uint32_t length;
    Tree::Found found;
    std::vector<BlockId> blocks;
  };

  explicit State(const IndexOptions& options)
      : tree({.block_size = options.block_size, .hash_bits = options.hash_bits},
             [this](const Traits&, Blocks blocks) { ids.erase(blocks); }) {}

  [[nodiscard]] Query query(Tokens tokens, const Scope& scope) const {
    if (tokens.size() > kMaxLength) {
      fail(ErrorKind::kArgument, "there are ", tokens.size(), " tokens; the most is ", kMaxLength);
    }
    copy_tokens(tokens, nullptr);
    Marks marks(scope, tokens.size(), tree.block_size());
    const auto length = static_cast<std::uint32_t>(tokens.size() / tree.block_size());
    const Tree::Found found = tree.match({tokens.data(), marks}, length);
    std::vector<BlockId> blocks(found.end);
    tree.read(found, blocks.data());
    return {std::move(marks), length, found, std::move(blocks)};
  }

  IdSet ids;
  Tree tree;
  Pool<Holder> holders;
  std::mutex mutex;
};

PrefixIndex::PrefixIndex(const IndexOptions& options) : state_(std::make_unique<State>(options)) {}
PrefixIndex::~PrefixIndex() = default;

std::vector<BlockId> PrefixIndex::match(Tokens tokens, const Scope& scope) const {
  const std::scoped_lock lock(state_->mutex);
  return state_->query(tokens, scope).blocks;
}

std::vector<BlockId> PrefixIndex::insert(Tokens tokens, Blocks blocks, const Scope& scope) {
  const std::scoped_lock lock(state_->mutex);
  State::Query query = state_->query(tokens, scope);
  if (blocks.size() != query.length) {
    fail(ErrorKind::kArgument, tokens.size(), " tokens make ", query.length, " whole blocks but ",
         blocks.size(), " ids were given");
  }
  if (!blocks.empty() && std::ranges::min(blocks) < 0) {
    fail(ErrorKind::kArgument, "block id ", std::ranges::min(blocks), " is negative");
  }
  std::vector<BlockId> offered;  // the duplicates, then the new blocks
  for (std::uint32_t i = 0; i < query.found.end; ++i) {
    if (blocks[i] != query.blocks[i]) offered.push_back(blocks[i]);
  }
  const std::size_t duplicates = offered.size();
  const Blocks fresh = blocks.subspan(query.found.end);
  offered.insert(offered.end(), fresh.begin(), fresh.end());
  query.blocks.insert(query.blocks.end(), fresh.begin(), fresh.end());

  // The duplicates pass through the set too: the caller is about to free them.
  state_->ids.insert(offered);
  offered.resize(duplicates);
  state_->ids.erase(offered);
  const Path path{query.blocks.data()};
  Hold hold;
  try {
    hold = state_->tree.acquire(query.found);
    state_->tree.publish(hold, {tokens.data(), query.marks}, path, query.length);
  } catch (...) {
    state_->ids.erase(blocks.subspan(std::max(hold.end, query.found.end)));
    state_->tree.release(hold, path);
    throw;
  }
  state_->tree.release(hold, path);
  return offered;
}

PrefixIndex::Held PrefixIndex::hold(Tokens tokens, const Scope& scope) {
  const std::scoped_lock lock(state_->mutex);
  State::Query query = state_->query(tokens, scope);
  std::vector<BlockId> kept = query.blocks;
  state_->holders.reserve(1);
  const Hold hold = state_->tree.acquire(query.found);
  const std::uint32_t index = state_->holders.make();
  state_->holders[index] = {hold, std::move(kept)};
  return {state_->holders.handle<HoldId>(index), std::move(query.blocks)};
}

void PrefixIndex::release(HoldId hold) {
  const std::scoped_lock lock(state_->mutex);
  const State::Holder& holder = state_->holders.at(hold, "hold", "index");
  state_->tree.release(holder.hold, {holder.blocks.data()});
  state_->holders.destroy(hold.index);
}

std::vector<BlockId> PrefixIndex::evict(std::uint32_t count) {
  const std::scoped_lock lock(state_->mutex);
  std::vector<BlockId> evicted(std::min(count, state_->tree.cached()));
  state_->tree.evict(evicted);
  state_->ids.erase(evicted);
  std::ranges::reverse(evicted);
  return evicted;
}

PrefixIndex::Stats PrefixIndex::stats() const {
  const std::scoped_lock lock(state_->mutex);
  const Tree& tree = state_->tree;
  return {.cached = tree.cached(), .held = state_->ids.size() - tree.cached(), .runs = tree.runs()};
}

std::uint32_t PrefixIndex::block_size() const noexcept { return state_->tree.block_size(); }

void PrefixIndex::check() const {
  const std::scoped_lock lock(state_->mutex);
  Tree::Tally holds;
  state_->holders.for_each([&](std::uint32_t, const State::Holder& holder) {
    state_->tree.tally(holder.hold, {holder.blocks.data()}, holds);
  });
  std::uint64_t blocks = 0;
  state_->tree.check(holds, {}, [&](const Extent& extent) {
    for (const BlockId block : extent.blocks.view()) {
      audit(state_->ids.contains(block), "block ", block, " is indexed but not recorded");
    }
    blocks += extent.blocks.size();
  });
  audit(blocks == state_->ids.size(), "an id is recorded but not indexed, or is indexed twice");
}

}  // namespace kvcore
