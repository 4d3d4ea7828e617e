#include "kvcore/allocator.hpp"

#include <algorithm>
#include <memory>

#include "bindings/classes.hpp"
#include "bindings/convert.hpp"
#include "bindings/fast_method.hpp"
#include "containers/fail.hpp"

template <>
class pybind11::detail::type_caster<kvcore::BlockAllocator>
    : public kvcore::bindings::ConstructedCaster<kvcore::BlockAllocator> {};

namespace kvcore::bindings {
namespace {

std::vector<std::uint32_t> read_counts(py::handle source, const char* name) {
  const Ints read(source, name, Ints::Shape::kVectorOrScalar);
  if (read.view().empty()) fail(ErrorKind::kArgument, name, " is empty");
  if (const std::int32_t least = std::ranges::min(read.view()); least < 0) {
    fail(ErrorKind::kArgument, name, " has ", least, " but cannot be negative");
  }
  return {read.view().begin(), read.view().end()};
}

std::uint32_t read_class(py::handle size_class) {
  return size_class ? read_count(size_class, "size_class") : 0;
}

std::unique_ptr<BlockAllocator> make_allocator(py::handle num_blocks, py::handle sizes,
                                               py::handle slab_size, py::handle domains) {
  const std::uint32_t slab = slab_size.is_none() ? 0 : read_count(slab_size, "slab_size");
  if (slab == 0 && !slab_size.is_none()) fail(ErrorKind::kArgument, "slab_size cannot be 0");
  return std::make_unique<BlockAllocator>(
      ArenaOptions{.units = read_count(num_blocks, "num_blocks"),
                   .sizes = read_counts(sizes, "sizes"),
                   .slab_size = slab,
                   .domains = read_count(domains, "domains")});
}

[[gnu::noinline]] bool allocate_as_asked(BlockAllocator& allocator, std::span<BlockId> out,
                                         py::handle size_class, py::handle domain,
                                         py::handle spill) {
  std::vector<std::uint32_t> domains;
  if (!is_absent(domain)) domains = read_counts(domain, "domain");
  return allocator.allocate(out, {.size_class = read_class(size_class),
                                  .domains = domains,
                                  .spill = spill && read_flag(spill, "spill")});
}

// Reading the options costs as much as taking a block, so a call that gives none skips it.
bool allocate_into(BlockAllocator& allocator, std::span<BlockId> out, py::handle size_class,
                   py::handle domain, py::handle spill) {
  if (!size_class && !domain && !spill) return allocator.allocate(out);
  return allocate_as_asked(allocator, out, size_class, domain, spill);
}

constexpr Signature<4> kAllocate{
    "allocate",
    1,
    {"count", "size_class", "domain", "spill"},
    R"(allocate($self, count, *, size_class=0, domain=None, spill=False)
--

An array of `count` ids, adjacent where possible, or None if there are too few.

`domain` is a home domain, or a list of domains to stripe over in turn. With `spill`, blocks for
which it has no room go elsewhere.)"};

py::object allocate(py::handle /*self*/, BlockAllocator& allocator, py::handle count,
                    py::handle size_class, py::handle domain, py::handle spill) {
  const std::uint32_t wanted = read_limit(count, "count");
  if (wanted > allocator.options().units) return py::none();
  py::array_t<BlockId> blocks(wanted);
  if (!allocate_into(allocator, {blocks.mutable_data(), wanted}, size_class, domain, spill)) {
    return py::none();
  }
  return blocks;
}

constexpr Signature<3> kAllocateOne{
    "allocate_one",
    0,
    {"size_class", "domain", "spill"},
    R"(allocate_one($self, *, size_class=0, domain=None, spill=False)
--

As `allocate(1)`, but an int.)"};

py::object allocate_one(py::handle /*self*/, BlockAllocator& allocator, py::handle size_class,
                        py::handle domain, py::handle spill) {
  BlockId block = 0;
  if (!allocate_into(allocator, {&block, 1}, size_class, domain, spill)) return py::none();
  return py::int_(block);
}

constexpr Signature<2> kRetain{"retain",
                               1,
                               {"blocks", "size_class"},
                               R"(retain($self, blocks, *, size_class=0)
--

Adds a reference to a block, or to each.)"};

constexpr Signature<2> kFree{"free",
                             1,
                             {"blocks", "size_class"},
                             R"(free($self, blocks, *, size_class=0)
--

Drops a reference to a block, or to each. A block with none left is free.)"};

template <void (BlockAllocator::*kChange)(Blocks, std::uint32_t)>
py::object change_references(py::handle /*self*/, BlockAllocator& allocator, py::handle blocks,
                             py::handle size_class) {
  (allocator.*kChange)(Ints(blocks, "blocks", Ints::Shape::kVectorOrScalar).view(),
                       read_class(size_class));
  return py::none();
}

template <std::uint32_t (BlockAllocator::*kAsk)(BlockId, std::uint32_t) const>
std::uint32_t ask(const BlockAllocator& allocator, py::handle block, py::handle size_class) {
  return (allocator.*kAsk)(static_cast<BlockId>(read_count(block, "block")),
                           read_class(size_class));
}

std::uint32_t count_available(const BlockAllocator& allocator, py::handle size_class,
                              py::handle domain) {
  if (domain.is_none()) return allocator.available(read_class(size_class));
  return allocator.available(read_class(size_class), read_count(domain, "domain"));
}

std::string describe_allocator(const BlockAllocator& allocator) {
  const ArenaOptions& options = allocator.options();
  std::string text = "<BlockAllocator: ";
  for (std::uint32_t i = 0; i < options.sizes.size(); ++i) {
    text += compose(i == 0 ? "" : ", or ", allocator.available(i), " of ",
                    options.units / options.sizes[i], " blocks");
    if (options.sizes.size() > 1) text += compose(" of size ", options.sizes[i]);
  }
  return text + " available" +
         (options.domains > 1 ? compose(", in ", options.domains, " domains>") : ">");
}

}  // namespace

void bind_allocator(py::module_& module) {
  py::class_<BlockAllocator> cls(module, "BlockAllocator", R"(The slab allocator on its own.

It hands out reference-counted block ids, and knows no tokens and no KV bytes.)");
  cls.attr("__module__") = "kvcore";
  const py::arg_v size_class = py::arg("size_class") = 0;
  const py::arg_v domain = py::arg("domain") = py::none();

  cls.def(py::init(&make_allocator), py::arg("num_blocks"), py::kw_only(),
          py::arg("sizes") = py::make_tuple(1), py::arg("slab_size") = py::none(),
          py::arg("domains") = 1,
          R"(__init__(self, num_blocks, *, sizes=[1], slab_size=None, domains=1)
--

An arena with room for `num_blocks` blocks of size 1.

Block `b` of size class `c` lies at offset `b * sizes[c]`. A slab serves one class until it is empty
again; `slab_size` is a common multiple of the sizes, by default the least. The slabs are divided
evenly, in order, among `domains`.)");

  def_fast<kAllocate, allocate>(cls);
  def_fast<kAllocateOne, allocate_one>(cls);
  def_fast<kRetain, change_references<&BlockAllocator::retain>>(cls);
  def_fast<kFree, change_references<&BlockAllocator::free>>(cls);
  cls.def("references", &ask<&BlockAllocator::references>, py::arg("block"), py::kw_only(),
          size_class,
          "references(self, block, *, size_class=0)\n--\n\nA block's references; 0 if it is free.");
  cls.def("domain_of", &ask<&BlockAllocator::domain_of>, py::arg("block"), py::kw_only(),
          size_class,
          "domain_of(self, block, *, size_class=0)\n--\n\nThe domain that a block lies in.");
  cls.def("count_available", &count_available, py::kw_only(), size_class, domain,
          R"(count_available(self, *, size_class=0, domain=None)
--

Blocks of a class that could be allocated now, anywhere or in one domain.)");
  cls.def("check", &BlockAllocator::check,
          "check(self)\n--\n\nA full audit. Raises `InvariantError` on the first fault.");

  cls.def_property_readonly(
      "available", [](const BlockAllocator& allocator) { return allocator.available(); },
      "`count_available()`: blocks of the first size class, anywhere.");
  cls.def_property_readonly(
      "num_blocks", [](const BlockAllocator& allocator) { return allocator.options().units; },
      "The arena's size, in blocks of size 1.");
  cls.def("__repr__", &describe_allocator);
}

}  // namespace kvcore::bindings
