#pragma once

// The gather of nested values, and every metric.

#include <lockstep/binary_ranking.h>
#include <lockstep/classification.h>
#include <lockstep/detection.h>
#include <lockstep/gather.h>
#include <lockstep/metric.h>
#include <lockstep/perplexity.h>
#include <lockstep/report.h>
#include <lockstep/segmentation.h>
#include <lockstep/summary.h>
#include <lockstep/tagging.h>
