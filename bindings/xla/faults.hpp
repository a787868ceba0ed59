// Where the bad indices and offsets of XLA's programs on the GPU are recorded: one record for each
// device. XLA calls without the GIL, so these are apart from the records of gpu.hpp. A CPU-only
// build has none of these functions.
#pragma once

#include "cuembed/detail/base/devices.hpp"

namespace cuembed::python::xla {

/// The record of the current device.
ErrorRecord fault_record();

/// Throws a fault that has already arrived on that record, with `remark` after its message.
void throw_earlier_fault(CUstream_st* stream, const char* remark);

/// Waits for a stream of the current device, then throws the record's fault, if any.
void finish(CUstream_st* stream);

/// Whether any device has a record.
bool has_fault_records();

/// Waits for every device that has one, and throws the first fault recorded there.
void synchronize_faults();

}  // namespace cuembed::python::xla
