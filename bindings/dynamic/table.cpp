#include "dynamic/table.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "cuembed/detail/ops/dynamic/declarations.hpp"
#include "ops/operations.hpp"

namespace cuembed::python {
namespace {

using detail::DynamicMember;
using detail::DynamicMembers;

class Lease {
 public:
  explicit Lease(const DynamicMembers& members) : members_(members), turn_(members) {}

  ~Lease() {
    try {
      if (stream) {
        const gpu::Event done(*stream);
        for (const DynamicMember& member : *members_) shared(member).last_use = done;
      }
    } catch (const CudaError&) {  // NOLINT(bugprone-empty-catch): the next call meets it again
    }
  }

  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;

  /// The stream that the tables' next users must wait for.
  std::optional<gpu::Stream> stream;

 private:
  DynamicMembers members_;
  Turn turn_;
};

/// Keeps the tables alive, and in their place, for as long as the graph that is being captured.
void hold_for_graph(Call& call, const DynamicMembers& members) {
  const auto release = [](void* pointer) noexcept {
    const std::unique_ptr<DynamicMembers> held(static_cast<DynamicMembers*>(pointer));
    for (const DynamicMember& member : **held) --shared(member).graph_calls;
  };
  for (const DynamicMember& member : *members) {
    ++shared(member).graph_calls;
    shared(member).may_have_replayed = true;
    shared(member).forget_listing();
  }
  call.hold(nb::capsule(new DynamicMembers(members), release));
}

void drop_orphans(Call& call, SharedDynamic& table) {
  while (!table.orphans.empty() && table.graph_calls == 0) {
    const void* const optimizer = table.orphans.back();
    table.orphans.pop_back();
    call.run(no_scratch,
             [&](const auto& device) { detail::run_drop_state(device, table, optimizer); });
  }
}

}  // namespace

std::shared_ptr<SharedDynamic> SharedDynamic::make(DeviceId device, nb::handle example) {
  const auto destroy = [](SharedDynamic* table) noexcept {
    std::optional<gpu::DeviceGuard> guard;
    try {
      if (table->device.on_gpu()) guard.emplace(table->device.gpu);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down
    }
    delete table;
  };
  std::shared_ptr<SharedDynamic> table(new SharedDynamic, destroy);
  table->device = device;
  table->example = nb::borrow(example);
  return table;
}

void lease_dynamic(Call& call, const DynamicMembers& members) {
  if (!members) return;
  for (const DynamicMember& member : *members) {
    if (shared(member).device != call.device()) {
      call.fail(PyExc_ValueError, "a dynamic table is on device ", shared(member).device.text(),
                ", but the other arrays are on ", call.device().text());
    }
  }
  const auto lease = std::make_shared<Lease>(members);
  call.own(lease);
  if (call.is_capturing()) return hold_for_graph(call, members);
  if (call.device().on_gpu()) lease->stream = call.stream();
  for (const DynamicMember& member : *members) {
    SharedDynamic& table = shared(member);
    if (table.last_use && needs_turns(member)) table.last_use->order_before(call.stream());
    drop_orphans(call, table);
  }
}

void lease_dynamic(Call& call, const BoundDynamic& bound) {
  lease_dynamic(call, std::make_shared<const std::vector<DynamicMember>>(
                          1, DynamicMember{bound.table, 0, bound.is_frozen}));
}

bool is_held_by_graph(const SharedDynamic& table) {
  // A graph's end is noticed on another thread, a moment after the graph is deleted.
  for (int tries = 0; table.graph_calls > 0 && tries < 100; ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    gpu::release_finished();
  }
  return table.graph_calls > 0;
}

void check_not_abandoned(const Call& call, const detail::Dynamic& table) {
  call.require(!static_cast<const SharedDynamic&>(table).is_abandoned,
               "a table of raw ids has moved to other memory since it was given, as after "
               "module.to(...) or a load into an empty quantized table; make the TableSet, "
               "optimizer or module again");
}

StateOwner::StateOwner(const DynamicMember& member, const void* optimizer)
    : member_(member), optimizer_(optimizer) {
  // A new optimizer may have the address of one that is gone.
  std::vector<const void*>& orphans = shared(member).orphans;
  orphans.erase(std::remove(orphans.begin(), orphans.end(), optimizer), orphans.end());
}

StateOwner::~StateOwner() { shared(member_).orphans.push_back(optimizer_); }

}  // namespace cuembed::python
