#include "alloc/arena.hpp"

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "containers/fail.hpp"

namespace kvcore {

Arena::Arena(std::uint32_t slabs, std::span<const std::uint32_t> per_slab, std::uint32_t domains)
    : slab_count_(slabs),
      domains_(domains),
      slabs_(per_slab.size() > 1 ? slab_count_ : 0),
      empty_slabs_(static_cast<std::uint32_t>(slabs_.size())),
      empty_in_(domains) {
  for (const std::uint32_t blocks : per_slab) {
    const std::uint32_t ids = slabs * blocks;
    classes_.push_back({.per_slab = blocks,
                        .free = Bitmap(ids),
                        .free_in = std::vector<std::uint32_t>(domains),
                        .extra = nullptr});
    classes_.back().extra.reset(static_cast<std::uint32_t*>(std::calloc(ids, 4)));
    if (!classes_.back().extra) throw std::bad_alloc();
  }
  for (std::uint32_t domain = 0; domain < domains_; ++domain) {
    const std::uint32_t own = first_slab(domain + 1) - first_slab(domain);
    if (slabs_.empty()) {
      classes_[0].free_in[domain] = own * classes_[0].per_slab;
    } else {
      empty_in_[domain] = own;
    }
  }
  if (slabs_.empty()) {
    classes_[0].free.insert(0, id_bound(0));
    classes_[0].slabs = slab_count_;
  } else {
    empty_slabs_.insert(0, slab_count_);
  }
}

std::uint32_t Arena::first_slab(std::uint32_t domain) const noexcept {
  const std::uint64_t domains = domains_;
  return static_cast<std::uint32_t>(((std::uint64_t{domain} * slab_count_) + domains - 1) /
                                    domains);
}

std::uint32_t Arena::domain_of_slab(std::uint32_t slab) const noexcept {
  if (domains_ == 1) return 0;
  return static_cast<std::uint32_t>(std::uint64_t{slab} * domains_ / slab_count_);
}

std::uint32_t Arena::domain_of(BlockId block, std::uint32_t size_class) const noexcept {
  return domain_of_slab(static_cast<std::uint32_t>(block) / classes_[size_class].per_slab);
}

std::uint32_t Arena::available(std::uint32_t size_class, std::uint32_t domain) const noexcept {
  const SizeClass& sized = classes_[size_class];
  const auto in = [&](std::uint32_t d) {
    return sized.free_in[d] + (empty_in_[d] * sized.per_slab);
  };
  if (domain != kAnywhere) return in(domain);
  std::uint32_t total = in(0);
  for (std::uint32_t d = 1; d < domains_; ++d) total += in(d);
  return total;
}

std::uint32_t Arena::gaps(std::uint32_t size_class) const noexcept {
  return std::reduce(classes_[size_class].free_in.begin(), classes_[size_class].free_in.end());
}

std::uint32_t Arena::empty_slabs() const noexcept {
  return std::reduce(empty_in_.begin(), empty_in_.end());
}

template <class Visit>
void Arena::for_each_stretch(Blocks blocks, std::uint32_t size_class, Visit visit) const noexcept {
  while (!blocks.empty()) {
    const auto begin = static_cast<std::uint32_t>(blocks[0]);
    std::uint32_t end = begin + stretch_length(blocks);
    std::uint32_t domain = 0;
    if (domains_ > 1) {
      domain = domain_of(blocks[0], size_class);
      end = std::min(end, first_slab(domain + 1) * per_slab(size_class));
    }
    visit(Range{begin, end}, domain);
    blocks = blocks.subspan(end - begin);
  }
}

template <class Change>
Arena::Range Arena::change_slabs(Range ids, SizeClass& sized, Change change) noexcept {
  if (slabs_.empty()) return {};
  const std::uint32_t size = sized.per_slab;
  const std::uint32_t first = ids.begin / size;
  std::uint32_t busy = sized.busy;
  std::uint32_t number = first;
  for (std::uint32_t begin = ids.begin; begin < ids.end; begin = ++number * size) {
    Slab& slab = slabs_[number];
    busy -= slab.used != slab.idle ? 1 : 0;
    change(slab, std::min(ids.end, (number + 1) * size) - begin);
    busy += slab.used != slab.idle ? 1 : 0;
  }
  sized.busy = busy;
  return {first, number};
}

void Arena::mark_idle(Blocks blocks, std::uint32_t size_class, bool is_idle) noexcept {
  SizeClass& sized = classes_[size_class];
  const auto with_sign = [=](std::uint32_t count) { return is_idle ? count : -count; };
  sized.idle += with_sign(static_cast<std::uint32_t>(blocks.size()));
  if (slabs_.empty()) return;
  for_each_stretch(blocks, size_class, [&](Range ids, std::uint32_t) {
    change_slabs(ids, sized,
                 [=](Slab& slab, std::uint32_t count) { slab.idle += with_sign(count); });
  });
}

void Arena::place(BlockId block, std::uint32_t references, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  const auto id = static_cast<std::uint32_t>(block);
  const std::uint32_t slab = id / sized.per_slab;
  if (!sized.free.contains(id)) open_slabs({slab, slab + 1}, size_class, domain_of_slab(slab));
  sized.free.erase(id, id + 1);
  count_taken({&block, 1}, size_class);
  for (std::uint32_t i = 1; i < references; ++i) retain({&block, 1}, size_class);
}

void Arena::move(std::span<const NewId> moves, std::uint32_t size_class) noexcept {
  for (const NewId& each : moves) {
    if (each.is_idle) mark_idle({&each.source, 1}, size_class, false);
    for (std::uint32_t i = 0; i < each.references; ++i) free({&each.source, 1}, size_class);
  }
  for (const NewId& each : moves) {
    place(each.target, each.references, size_class);
    if (each.is_idle) mark_idle({&each.target, 1}, size_class, true);
  }
}

void Arena::allocate(std::span<BlockId> out, std::uint32_t size_class,
                     std::uint32_t domain) noexcept {
  // One block of a plain arena needs no slab opened and no stretch found.
  if (out.size() == 1 && is_plain()) {
    out[0] = static_cast<BlockId>(classes_[0].free.take_least());
    --classes_[0].free_in[0];
  } else {
    search_and_allocate(out, size_class, domain);
  }
}

void Arena::search_and_allocate(std::span<BlockId> out, std::uint32_t size_class,
                                std::uint32_t domain) noexcept {
  SizeClass& sized = classes_[size_class];
  const auto count = static_cast<std::uint32_t>(out.size());
  const bool anywhere = domain == kAnywhere;
  const std::uint32_t first = anywhere ? 0 : first_slab(domain);
  const std::uint32_t last = anywhere ? slab_count_ : first_slab(domain + 1);
  std::uint32_t begin = first * sized.per_slab;
  const std::uint32_t end = last * sized.per_slab;

  // Partly used slabs fill up before an empty one is opened, which leaves most to the other
  // classes.
  std::uint32_t open = anywhere ? gaps(size_class) : sized.free_in[domain];
  for (Range slabs{first, first}; open < count; open += slabs.size() * sized.per_slab) {
    slabs.begin = empty_slabs_.next(slabs.end, last);
    const std::uint32_t own = domain_of_slab(slabs.begin);
    const std::uint32_t wanted = ((count - open - 1) / sized.per_slab) + 1;
    const std::uint32_t limit = domains_ == 1 ? last : first_slab(own + 1);
    slabs.end = empty_slabs_.next_gap(slabs.begin, std::min(slabs.begin + wanted, limit));
    open_slabs(slabs, size_class, own);
  }
  if (count > 1 && open > count) {
    const std::uint32_t stretch = sized.free.find_stretch(begin, end, count);
    if (stretch != end) begin = stretch;
  }
  sized.free.take(begin, end, out);
  count_taken(out, size_class);
}

void Arena::open_slabs(Range slabs, std::uint32_t size_class, std::uint32_t domain) noexcept {
  SizeClass& sized = classes_[size_class];
  for (Slab& slab : std::span(slabs_).subspan(slabs.begin, slabs.size()))
    slab.size_class = size_class;
  sized.slabs += slabs.size();
  empty_slabs_.erase(slabs.begin, slabs.end);
  sized.free.insert(slabs.begin * sized.per_slab, slabs.end * sized.per_slab);
  empty_in_[domain] -= slabs.size();
  sized.free_in[domain] += slabs.size() * sized.per_slab;
}

void Arena::close_slabs(Range slabs, SizeClass& sized, std::uint32_t domain) noexcept {
  for (Slab& slab : std::span(slabs_).subspan(slabs.begin, slabs.size()))
    slab.size_class = kAnywhere;
  sized.slabs -= slabs.size();
  empty_slabs_.insert(slabs.begin, slabs.end);
  sized.free.erase(slabs.begin * sized.per_slab, slabs.end * sized.per_slab);
  empty_in_[domain] += slabs.size();
  sized.free_in[domain] -= slabs.size() * sized.per_slab;
}

void Arena::count_taken(Blocks blocks, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  if (is_plain()) {
    sized.free_in[0] -= static_cast<std::uint32_t>(blocks.size());
    return;
  }
  for_each_stretch(blocks, size_class, [&](Range ids, std::uint32_t domain) {
    sized.free_in[domain] -= ids.size();
    change_slabs(ids, sized, [](Slab& slab, std::uint32_t count) { slab.used += count; });
  });
}

inline void Arena::count_freed(Blocks blocks, std::uint32_t size_class) noexcept {
  if (is_plain()) {
    classes_[0].free_in[0] += static_cast<std::uint32_t>(blocks.size());
  } else {
    return_to_slabs(blocks, size_class);
  }
}

void Arena::return_to_slabs(Blocks blocks, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  for_each_stretch(blocks, size_class, [&](Range ids, std::uint32_t domain) {
    sized.free_in[domain] += ids.size();
    Range slabs =
        change_slabs(ids, sized, [](Slab& slab, std::uint32_t count) { slab.used -= count; });
    // Only the first and the last can have other blocks.
    if (slabs.size() > 0 && slabs_[slabs.begin].used > 0) ++slabs.begin;
    if (slabs.size() > 0 && slabs_[slabs.end - 1].used > 0) --slabs.end;
    if (slabs.size() > 0) close_slabs(slabs, sized, domain);
  });
}

void Arena::retain(Blocks blocks, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  for (const BlockId block : blocks) ++sized.extra.get()[block];
  sized.shared += blocks.size();
}

void Arena::free(Blocks blocks, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  std::uint32_t* const extra = sized.extra.get();
  while (!blocks.empty()) {
    std::size_t sole = sized.shared == 0 ? blocks.size() : 0;
    while (sole < blocks.size() && extra[blocks[sole]] == 0) ++sole;
    sized.free.insert(blocks.first(sole));
    count_freed(blocks.first(sole), size_class);
    if (sole == blocks.size()) break;
    --extra[blocks[sole]];
    --sized.shared;
    blocks = blocks.subspan(sole + 1);
  }
}

inline void Arena::free_one(BlockId block, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  if (references(block, size_class) > 1) {
    --sized.extra.get()[block];
    --sized.shared;
  } else {
    sized.free.insert(static_cast<std::uint32_t>(block));
    count_freed({&block, 1}, size_class);
  }
}

const BlockId* Arena::try_free(Blocks blocks, std::uint32_t size_class) noexcept {
  if (blocks.size() == 1 && is_allocated(blocks[0], size_class)) {
    free_one(blocks[0], size_class);
    return nullptr;
  }
  const BlockId* fault = first_fault(blocks, size_class);
  if (fault == nullptr) free(blocks, size_class);
  return fault;
}

const BlockId* Arena::first_fault(Blocks blocks, std::uint32_t size_class) noexcept {
  SizeClass& sized = classes_[size_class];
  // Rising ids cannot repeat, and that is how they are handed out.
  bool rising = true;
  BlockId previous = -1;
  for (const BlockId& block : blocks) {
    if (!is_allocated(block, size_class)) return &block;
    rising &= block > previous;
    previous = block;
  }
  const BlockId* fault = nullptr;
  if (!rising) {
    // Rehearse on the counts, where dropping the last reference wraps around.
    std::uint32_t* const extra = sized.extra.get();
    std::size_t done = 0;
    while (done < blocks.size() && extra[blocks[done]] != UINT32_MAX) --extra[blocks[done++]];
    if (done < blocks.size()) fault = &blocks[done];
    for (const BlockId block : blocks.first(done)) ++extra[block];
  }
  return fault;
}

void Arena::check() const {
  std::vector<std::uint32_t> used(slabs_.size());
  for (std::uint32_t size_class = 0; size_class < classes_.size(); ++size_class) {
    const SizeClass& sized = classes_[size_class];
    sized.free.check();
    std::vector<std::uint32_t> free_in(domains_);
    std::uint64_t shared = 0;
    for (std::uint32_t id = 0; id < id_bound(size_class); ++id) {
      const std::uint32_t slab = id / sized.per_slab;
      if (is_allocated(static_cast<BlockId>(id), size_class)) {
        shared += sized.extra.get()[id];
        if (!slabs_.empty()) ++used[slab];
        continue;
      }
      audit(sized.extra.get()[id] == 0, "free block ", id, " has references");
      if (!sized.free.contains(id)) continue;
      audit(slabs_.empty() || slabs_[slab].size_class == size_class, "block ", id, " of class ",
            size_class, " is on offer in a slab that does not serve it");
      ++free_in[domain_of_slab(slab)];
    }
    audit(free_in == sized.free_in, "class ", size_class, " miscounts its free blocks");
    const auto busy = std::ranges::count_if(slabs_, [=](const Slab& slab) {
      return slab.size_class == size_class && slab.used > slab.idle;
    });
    audit(busy == sized.busy, "class ", size_class, " miscounts its busy slabs");
    audit(shared == sized.shared, "class ", size_class, " miscounts its references");
  }
  empty_slabs_.check();
  std::vector<std::uint32_t> empty_in(domains_);
  for (std::uint32_t slab = 0; slab < slabs_.size(); ++slab) {
    const bool empty = used[slab] == 0;
    audit(used[slab] == slabs_[slab].used, "slab ", slab, " miscounts its blocks");
    audit(empty == empty_slabs_.contains(slab) && empty == (slabs_[slab].size_class == kAnywhere),
          "slab ", slab, " must be in the arena exactly when it is empty");
    empty_in[domain_of_slab(slab)] += empty ? 1 : 0;
  }
  audit(empty_in == empty_in_, "the arena miscounts its empty slabs");
}

}  // namespace kvcore
