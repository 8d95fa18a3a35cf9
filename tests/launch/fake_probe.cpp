#include "launch/src/ranks/probe.h"
#include "tests/support/paths.h"

int main(int argc, char** argv) {
  if (argc != 2 || !lockstep::testing::enter_test_path()) return lockstep::testing::kSkipped;
  lockstep::launch::probe(argv[1]);
}
