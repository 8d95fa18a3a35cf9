#include <cstdio>

#include "launch/src/ranks/probe.h"

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("This program is a part of `lockstep doctor`. Run that.\n", stderr);
    return 2;
  }
  lockstep::launch::probe(argv[1]);
}
