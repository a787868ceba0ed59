// The parts of the DLPack 1.3 ABI that an importer reads. Distributions ship older headers, which
// lack the C exchange API.
#pragma once

#include <cstdint>

namespace cuembed::python::dlpack {

constexpr std::uint32_t major_version = 1;
constexpr std::uint32_t minor_version = 3;

// NOLINTBEGIN(performance-enum-size): the ABI fixes these sizes.
enum DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_host = 3, rocm = 10, cuda_managed = 13 };
enum Flags : std::uint64_t { read_only = 1, copied = 2 };
// NOLINTEND(performance-enum-size)
enum TypeCode : std::uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  first_float8 = 7,
  last_float8 = 14,
};

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Device {
  std::int32_t type;
  std::int32_t id;
};

struct DataType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct Tensor {
  void* data;
  Device device;
  std::int32_t ndim;
  DataType dtype;
  std::int64_t* shape;
  std::int64_t* strides;  // in elements; null stands for row-major
  std::uint64_t byte_offset;
};

struct LegacyManagedTensor {
  Tensor tensor;
  void* context;
  void (*deleter)(LegacyManagedTensor*);
};

struct ManagedTensor {
  Version version;
  void* context;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// None of these functions orders any stream. Each returns 0, or sets a Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  void* allocate;
  int (*export_managed)(void* object, ManagedTensor** out);
  void* import_managed;
  int (*export_borrowed)(void* object, Tensor* out);  // may be null
  int (*current_work_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

}  // namespace cuembed::python::dlpack
