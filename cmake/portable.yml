# What the wheels and the GPU bundle are built with. ./dev installs it with micromamba.
channels:
  - conda-forge
dependencies:
  # The oldest glibc and CUDA that the wheels run on. CUDA 12 takes any driver from 525.
  - sysroot_linux-64 = 2.28
  - cuda-nvcc = 12.9
  - gxx_linux-64 = 13
  - cmake
  - pkg-config

  - cli11 = 2.7
  - cpp-httplib = 0.43
  - libgrpc = 1.83
  - libhwy = 1.4
  - libsqlite 3.54.* *_10* # The builds without ICU, which would double a wheel's size.
  - nlohmann_json = 3.12
  - spdlog = 1.17
  - zlib

  - benchmark
  - gmock
