// The steps that the drivers take for dynamic tables: from raw ids to rows, and what keeps a
// transpose true afterwards.
#pragma once

#include "cuembed/detail/cpu/runtime/programs.hpp"
#include "cuembed/detail/ops/backends.hpp"
#include "cuembed/detail/ops/declarations.hpp"
#include "cuembed/detail/tables/cache/moves.hpp"
#include "cuembed/detail/tables/dynamic/admit.hpp"
#include "cuembed/detail/tables/dynamic/find.hpp"
#include "cuembed/detail/tables/dynamic/transposes.hpp"

#if defined(__CUDACC__)
#include "cuembed/detail/cuda/runtime/programs.cuh"
#endif

namespace cuembed::detail {

/// The CPU has already thrown for any bad entry. The pass keeps all its scratch.
template <class Ctx>
IdPass run_id_pass(Ctx& context, const Tables& tables, const Batches& batches, IdUse use) {
  const IdPass pass = take_id_pass(context, tables, batches.ordered, use);
  if (pass.admits()) for_each(context, 1, SetValue<PassFlags>{pass.flags, {}});
  if constexpr (Ctx::on_gpu) {
    const CheckBags check{batches.given.all, pass.flags};
    if (pass.admits()) run_phase(context, check.size(), check);
  }
  run_phase(context, pass.batch.size(), FindIds{pass});
  return pass;
}

template <class Ctx>
void admit_ids(Ctx& context, const IdPass& pass) {
  // A few new ids may already need a large sample for eviction.
  const std::int64_t least = pass.eviction.searches != nullptr ? 16 * EvictionSample::few_runs : 0;
  run_program(context, larger<std::int64_t>(pass.batch.size(), least), AdmitIds{pass});
}

template <class Ctx>
Batches resolve_ids(Ctx& context, const Tables& tables, const Batches& batches, bool admits) {
  const IdPass pass = run_id_pass(context, tables, batches, admits ? IdUse::train : IdUse::find);
  if (admits) admit_ids(context, pass);
  context.rewind(pass.lasting);
  return {batches.given.with_rows(pass.rows), batches.ordered.with_rows(pass.rows),
          admits ? &pass.flags->is_full : nullptr};
}

template <class Ctx>
void stamp_transpose(Ctx& context, const Tables& tables, const TransposedView& transposed,
                     const std::uint32_t* is_full) {
  for_each(context, tables.table_count(), StampTranspose{transposed, tables.view, is_full});
}

inline bool any_evicts(const std::vector<DynamicMember>& members) {
  return std::any_of(members.begin(), members.end(),
                     [](const DynamicMember& member) { return member.table->view.evicts(); });
}

template <class Ctx>
void follow_rows(Ctx& context, const Tables& tables, const Transposed& t) {
  const TransposedView& transposed = TransposedAccess::view(Operation::step, t, Ctx::on_gpu);
  const int count = tables.table_count();
  if (count > 1 && t.num_rows() != tables.total_rows) {
    check_sortable(Operation::step, tables.total_rows);
    for_each(context, transposed.nnz, RenumberRow{transposed, tables.view, count});
    for_each(context, count, RenewStamp{transposed.stamps, transposed.stamps, tables.view, false});
  }
  const CheckRows check{transposed, tables.view, count, false};
  run_phase(context, check.size(), check);
  if (any_evicts(*TransposedAccess::shape(t).dynamic)) {
    run_phase(context, check.size(), CheckRows{transposed, tables.view, count, true});
  }
}

template <class Ctx>
void advance_clocks(Ctx& context, const Tables& tables, const std::int32_t* faulty) {
  for_each(context, tables.table_count(), AdvanceClock{tables.view, faulty});
}

}  // namespace cuembed::detail
