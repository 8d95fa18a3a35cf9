#pragma once

namespace lockstep {

/// How the ranks' values combine, element by element.
///
/// `mean` needs a floating-point or complex type, and `min` and `max` a real one; they pass NaN on.
/// Integers wrap around. For bool, `sum` and `max` mean "or", and `product` and `min` mean "and".
/// Half and bfloat16 accumulate in float and are rounded once.
enum class Reduce { sum, mean, min, max, product };

}  // namespace lockstep
