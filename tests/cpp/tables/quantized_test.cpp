#include <cmath>
#include <memory>
#include <vector>

#include "cuembed/cached_table.hpp"
#include "support/backend.hpp"
#include "support/model.hpp"

namespace cuembed::test {
namespace {

CUEMBED_TEST_SUITE(Quantized, Where::cpu, Where::gpu);

constexpr Quantization all_formats[] = {Quantization::int8, Quantization::int4,
                                        Quantization::fp8_e4m3, Quantization::fp8_e5m2};

/// Packed rows between guard bytes.
struct Packed {
  Packed(const Backend& backend, const Dense& table, Quantization format)
      : bytes(packed_row_bytes(format, table.width)),
        memory(Memory::poisoned(backend.where, table.rows * bytes)),
        view{data(), format, table.rows, table.width} {
    const DeviceMatrix rows(backend.where, table);
    backend.run(0, [&](const auto& device) {
      quantize(device, rows.as<float>(), format, {data(), table.rows, bytes});
    });
    memory.check_guards();
  }

  std::uint8_t* data() const { return reinterpret_cast<std::uint8_t*>(memory.data()); }

  Dense numbers(const Backend& backend) const {
    const DeviceMatrix out(backend.where, view.rows, view.width);
    backend.run(0, [&](const auto& device) { dequantize(device, view, out.view()); });
    return out.read();
  }

  std::int64_t bytes;
  Memory memory;
  QuantizedMatrix view;
};

TEST_P(Quantized, ForwardKeepsToItsScratchAndEqualsThatOfTheNumbers) {
  for (const Quantization format : all_formats) {
    for (const std::int64_t width : {1, 6, 8, 33, 256, 520}) {
      const Packed small(backend, random_matrix(50, width), format);
      const Dense numbers = small.numbers(backend);
      for (const Batch& batch : {random_batch(Bags::Layout::fixed, 40, 9, 50),
                                 random_batch(Bags::Layout::fixed, 2, 3000, 50),
                                 random_batch(Bags::Layout::csr, 400, 9, 50)}) {
        const DeviceBags bags(backend.where, batch);
        for (const Mode mode : {Mode::sum, Mode::mean, Mode::max}) {
          const DeviceMatrix out(backend.where, bags.view.batch(), width);
          backend.run(forward_scratch_bytes(small.view, bags.view, mode), [&](const auto& device) {
            forward(device, small.view, bags.view, mode, out.view());
          });
          EXPECT_TRUE(matches(out.read(), reference::forward(numbers, batch, mode), DType::float32))
              << "format " << static_cast<int>(format) << ", width " << width;
        }
      }
    }
  }
}

// Under a sanitizer this also shows that no load passes the end of the last row.
TEST_P(Quantized, ReadsRowsAtEveryShiftThatEndWithTheirMemory) {
  const Batch batch = csr_bags({2, 0, 1, 2}, {0, 1, 4});
  const DeviceBags bags(backend.where, batch);
  for (const Quantization format : {Quantization::int8, Quantization::int4}) {
    for (std::int64_t width = 1; width <= 17; ++width) {
      const Packed small(backend, random_matrix(3, width), format);
      const Expected expected = reference::forward(small.numbers(backend), batch, Mode::sum);
      std::vector<char> bytes(3 * small.bytes);
      small.memory.read(bytes.data(), bytes.size());
      for (std::size_t shift = 0; shift < 8; ++shift) {
        Memory exact(backend.where, shift + bytes.size());
        const std::vector<char> before(shift);
        exact.write(before.data(), shift);
        exact.write(bytes.data(), bytes.size(), shift);
        const QuantizedMatrix table{reinterpret_cast<const std::uint8_t*>(exact.data()) + shift,
                                    format, 3, width};
        const DeviceMatrix out(backend.where, 2, width);
        backend.run(forward_scratch_bytes(table, bags.view, Mode::sum), [&](const auto& device) {
          forward(device, table, bags.view, Mode::sum, out.view());
        });
        EXPECT_TRUE(matches(out.read(), expected, DType::float32))
            << "width " << width << ", shift " << shift;
      }
    }
  }
}

TEST_P(Quantized, ACacheKeepsToItsStorageAndGivesTheSameBits) {
  for (const Quantization format : all_formats) {
    for (const std::int64_t width : {1, 6, 33, 256}) {
      const Packed small(backend, random_matrix(50, width), format);
      std::vector<char> bytes(50 * small.bytes);
      small.memory.read(bytes.data(), bytes.size());
      Memory host(backend.where == Where::gpu ? Where::pinned : Where::cpu, bytes.size());
      host.write(bytes.data(), bytes.size());
      const QuantizedMatrix rows{reinterpret_cast<std::uint8_t*>(host.data()), format, 50, width};
      const Memory storage = Memory::workspace(backend.where, cached_table_bytes(rows, 9));
      std::unique_ptr<CachedTable<cuembed::Quantized>> cached;
      backend.run(0, [&](const auto& device) {
        cached = std::make_unique<CachedTable<cuembed::Quantized>>(
            CachedTable(device, rows, 9, storage.buffer()));
      });
      const DeviceBags bags(backend.where, random_batch(Bags::Layout::csr, 40, 9, 50));
      const auto pooled = [&](const auto& table) {
        const DeviceMatrix out(backend.where, 40, width);
        backend.run(forward_scratch_bytes(table, bags.view, Mode::sum), [&](const auto& device) {
          forward(device, table, bags.view, Mode::sum, out.view());
        });
        return out.read().values;
      };
      EXPECT_EQ(pooled(*cached), pooled(small.view));
      storage.check_guards();
      EXPECT_TRUE(backend.throws<std::invalid_argument>("has no optimizer state", [&] {
        backend.run(0,
                    [&](const auto& device) { carry_state(device, *cached, Adagrad{}, {}, {}); });
      }));
    }
  }
}

TEST_P(Quantized, RefusesARowOfNaNByNumber) {
  Dense table = random_matrix(40, 9);
  table.values[31 * 9 + 8] = NAN;
  EXPECT_TRUE(backend.throws<std::invalid_argument>("row 31 of the table holds NaN", [&] {
    const Packed small(backend, table, Quantization::int4);
  }));
}

TEST_P(Quantized, RefusesPackedRowsOfAnotherShapeOrPlace) {
  const DeviceMatrix table(backend.where, random_matrix(4, 8));
  const Memory memory(backend.where, 64);
  const auto refuses = [&](const char* text, void* data, std::int64_t width, std::int64_t stride) {
    return backend.throws<std::invalid_argument>(text, [&] {
      backend.run(0, [&](const auto& device) {
        quantize(device, table.as<float>(), Quantization::int8,
                 {static_cast<std::uint8_t*>(data), 4, width, stride});
      });
    });
  };
  EXPECT_TRUE(refuses("packed is 4 x 8, expected 4 x 16", memory.data(), 8, 8));
  EXPECT_TRUE(refuses("the rows of packed overlap", memory.data(), 16, 12));
  EXPECT_TRUE(refuses("packed overlaps table", table.view().data, 16, 16));
  EXPECT_TRUE(refuses("packed is null", nullptr, 16, 16));
}

TEST_P(Quantized, ASetMixesFormatsWithFloatTablesAndRefusesTraining) {
  const Packed first(backend, random_matrix(4, 8), Quantization::int8);
  const Packed second(backend, random_matrix(6, 5), Quantization::fp8_e4m3);
  const Model model{
      {first.numbers(backend), second.numbers(backend), random_matrix(9, 16, {DType::float16})},
      {{1, Mode::sum}, {2, Mode::mean}, {0, Mode::max}, {1, Mode::mean}}};
  const DeviceMatrix plain(backend.where, model.tables[2]);
  const Batch batch = random_batch(model, Bags::Layout::csr, 20, 3);
  const DeviceBags bags(backend.where, batch);
  const Memory storage(backend.where, table_set_bytes(3, 4));
  std::unique_ptr<TableSet<void>> set;
  backend.run(0, [&](const auto& device) {
    set = std::make_unique<TableSet<void>>(TableSet<void>(
        device, {first.view, second.view, plain.as<float16>()}, model.features, storage.buffer()));
  });
  const DeviceMatrix out(backend.where, 20, model.output_width());
  backend.run(forward_scratch_bytes(*set, bags.view),
              [&](const auto& device) { forward(device, *set, bags.view, out.view()); });
  EXPECT_TRUE(matches(out.read(), reference::forward(model, batch), DType::float32));
  EXPECT_TRUE(backend.throws<std::invalid_argument>("a quantized table has no gradient", [&] {
    backend.run(0, [&](const auto& device) { transpose(device, *set, bags.view, {}); });
  }));
}

TEST_P(Quantized, ASetOfOnlyQuantizedTablesMayMixFormatsToo) {
  const Packed first(backend, random_matrix(4, 8), Quantization::int4);
  const Packed second(backend, random_matrix(6, 8), Quantization::fp8_e5m2);
  const Model model{{first.numbers(backend), second.numbers(backend)},
                    {{0, Mode::sum}, {1, Mode::sum}}};
  const Batch batch = random_batch(model, Bags::Layout::fixed, 5, 3);
  const DeviceBags bags(backend.where, batch);
  const Memory storage(backend.where, table_set_bytes(2, 2));
  std::unique_ptr<QuantizedTableSet> set;
  backend.run(0, [&](const auto& device) {
    set = std::make_unique<QuantizedTableSet>(
        QuantizedTableSet(device, {first.view, second.view}, model.features, storage.buffer()));
  });
  const DeviceMatrix out(backend.where, 5, 16);
  backend.run(forward_scratch_bytes(*set, bags.view),
              [&](const auto& device) { forward(device, *set, bags.view, out.view()); });
  EXPECT_TRUE(matches(out.read(), reference::forward(model, batch), DType::float32));
}

}  // namespace
}  // namespace cuembed::test
