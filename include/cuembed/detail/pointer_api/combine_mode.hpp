#pragma once

namespace cuembed {

enum class CombineMode { kSum, kMean, kConcat };

}  // namespace cuembed
