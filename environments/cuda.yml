# The environment that ./dev builds in on a machine with an NVIDIA driver.
channels:
  - conda-forge
dependencies:
  - libtorch=2.10.0=cuda129*
  - cuda-version=12.9
  - cuda-nvcc
  - cuda-nvml-dev
  - cuda-libraries-dev
  - nccl=2.*
  - openmpi=5.*
  - gxx=14.*
  - cmake=4.*
  - ninja=1.*
  - ccache=4.*
  - cli11=2.*
  - fmt=12.*
  - gtest=1.*
  - libhwy=1.*
  - libiconv=1.*
  - nlohmann_json=3.*
  - rapidcheck=2023.4.13
  - simdjson=4.*
  - zlib=1.*
  - python=3.13
  - pytorch=2.10.0=cuda129*
  - numpy=2.*
  - tqdm=4.*
  - pytest=9.*
  - pip
