# What ./dev wheel compiles with. A wheel may need glibc 2.34 and the C++ runtime of GCC 11, and
# conda-forge's Highway and later simdjson need a newer runtime. So Highway comes as it does for pip.
channels:
  - conda-forge
dependencies:
  - gxx_impl_linux-64=11.*
  - sysroot_linux-64=2.34
  - cli11=2.*
  - fmt=11.*
  - libdeflate=1.*
  - nlohmann_json=3.*
  - simdjson=3.10.1
  - auditwheel=6.*
  - patchelf=0.*
