// The parts of the C ABI of XLA's FFI that our handlers use. Declaring them here keeps jaxlib out
// of the build, and lets one module serve every release: see `set_ffi_version` in handlers.cpp.
// tests/python/xla/test_jax_package.py compares them with the installed jaxlib's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace cuembed::python::xla::abi {

/// Later minor versions only add members at the end of a struct.
constexpr int major_version = 0;

// NOLINTBEGIN(performance-enum-size): the ABI fixes these sizes.
enum class Element : int { s32 = 4, s64 = 5, f16 = 10, f32 = 11, f64 = 12, bf16 = 16 };
enum class ErrorCode : int { invalid_argument = 3, out_of_range = 11, internal = 13 };
enum class AttributeKind : int { array = 1, scalar = 3, text = 4 };
enum class ExtensionKind : int { metadata = 1 };
// NOLINTEND(performance-enum-size)

struct Error;
struct Context;

struct Extension {
  std::size_t struct_size;
  ExtensionKind kind;
  Extension* next;
};

/// How most structs start.
struct Head {
  std::size_t struct_size;
  Extension* extension = nullptr;
};

struct Version {
  Head head;
  int major;
  int minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
};

/// A call with this extension runs nothing, and only asks for the handler's metadata.
struct MetadataQuery {
  Extension extension;
  Metadata* metadata;
};

struct CreateErrorArguments {
  Head head;
  const char* message;
  ErrorCode code;
};

struct GetStreamArguments {
  Head head;
  Context* context;
  void* stream;
};

struct Api {
  Head head;
  Version version;
  const void* internal;
  Error* (*create_error)(CreateErrorArguments*);
  void (*unused[3])();
  Error* (*get_stream)(GetStreamArguments*);
};

struct Buffer {
  Head head;
  Element element;
  void* data;
  std::int64_t rank;
  const std::int64_t* extents;
};

struct Buffers {
  Head head;
  std::int64_t count;
  const int* kinds;
  const Buffer* const* items;
};

struct Text {
  const char* data;
  std::size_t size;
};

struct Scalar {
  Element element;
  const void* value;
};

struct Numbers {
  Element element;
  std::size_t count;
  const void* data;
};

struct Attributes {
  Head head;
  std::int64_t count;
  const AttributeKind* kinds;
  const Text* const* names;
  const void* const* values;
};

struct CallFrame {
  Head head;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

}  // namespace cuembed::python::xla::abi
