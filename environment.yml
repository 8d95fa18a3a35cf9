# The CPU environment that ./dev builds in. It lives outside the checkout.
channels:
  - conda-forge
dependencies:
  - libtorch=2.14.1=cpu*
  - openmpi=5.0.11
  - cxx-compiler=2.0.0
  - cmake=4.*
  - ninja=1.*
  - ccache=4.*
  - cli11=2.*
  - fmt=12.*
  - gtest=1.*
  - libdeflate=1.*
  - libhwy=1.*
  - libiconv=1.*
  - nlohmann_json=3.*
  - rapidcheck=2023.4.13
  - simdjson=4.*
  - zlib=1.*
  - python=3.13
  - pytorch-cpu=2.14.1
  - numpy=2.*
  - tqdm=4.*
  - pytest=9.*
  - pip
