#include <healthpill/kernels/cpu/reduce.h>
#include <healthpill/kernels/engine.h>

#include <cmath>
#include <iostream>

int main() {
  const float values[] = {1, NAN, 3};
  const auto bytes = std::as_bytes(std::span(values));
  const healthpill::Pill pill = healthpill::cpu::Reduce(healthpill::DType::kFloat32, bytes);
  std::cout << pill.nan << " NaN, mean " << pill.mean << "\n";
  std::cout << healthpill::Engine::Create({}).value()->description() << "\n";
}
