// The doctor, with made-up `sys` and `dev` folders: doctor_under ROOT PROBE

#include <iostream>

#include "launch/src/doctor/doctor.h"

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  return lockstep::launch::doctor({.json = true}, {.probe = {argv[2]}, .root = argv[1]}, std::cout);
}
