#pragma once

#include <cstdint>

namespace lockstep::detail {

enum class Element { float32, float16, bfloat16 };

/// What to find out about a row, besides its largest score.
struct RowQuestions {
  bool rivals = false;
  bool likelihood = false;
};

struct RowAnswers {
  /// The first of the largest scores. `best` is NaN if any score is.
  std::int64_t best_class = 0;
  float best = 0;
  /// The classes that rank before the label; a later class wins a tie.
  std::int64_t rivals = 0;
  /// The label's log-softmax.
  float log_likelihood = 0;
};

/// Reads a contiguous row of scores once, with the widest vectors that this CPU has.
RowAnswers scan_row(const void* row, Element element, std::int64_t length, std::int64_t label,
                    RowQuestions questions);

}  // namespace lockstep::detail
