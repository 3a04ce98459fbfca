// healthpill._native: the kernels, for Python. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <stdexcept>
#include <utility>
#include <vector>

#include "python/extension/array.h"
#include "python/extension/gpu.h"

namespace healthpill::python {
namespace {

namespace nb = nanobind;

// Fewer are reduced in a microsecond, and to get the GIL back may take milliseconds.
constexpr size_t kBytesWorthTheGil = 8 << 10;

template <class T>
T OrRaise(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  const std::string message(result.status().message());
  if (absl::IsInvalidArgument(result.status())) throw nb::value_error(message.c_str());
  throw std::runtime_error(message);
}

template <class Work>
auto WithoutGil(Work work) {
  const nb::gil_scoped_release release;
  return work();
}

// A pill of which GPUs may still owe parts. The GIL guards it.
class LazyPill {
 public:
  explicit LazyPill(const Pill& pill) : pill_(pill) {}
  explicit LazyPill(std::shared_ptr<GpuJob> job) : jobs_{std::move(job)} {}

  LazyPill MergedWith(const LazyPill& other) const {
    LazyPill both = *this;
    both.pill_ = Merge(pill_, other.pill_);
    both.jobs_.insert(both.jobs_.end(), other.jobs_.begin(), other.jobs_.end());
    return both;
  }

  bool IsReady() const {
    return std::ranges::all_of(jobs_, [](const auto& job) { return IsDone(*job); });
  }

  const Pill& Get() {
    while (!jobs_.empty()) {
      const std::shared_ptr<GpuJob> job = jobs_.back();
      const Pill part = OrRaise(WithoutGil([&] { return Await(*job); }));
      if (jobs_.empty() || jobs_.back() != job) continue;  // Another thread got here first.
      pill_ = Merge(pill_, part);
      jobs_.pop_back();
    }
    return pill_;
  }

 private:
  Pill pill_;
  std::vector<std::shared_ptr<GpuJob>> jobs_;
};

LazyPill Reduce(const Array& array, std::string_view dtype, uintptr_t stream) {
  const Runs runs = OrRaise(RunsOf(array, dtype));
  if (!OrRaise(IsOnGpu(array)) || array.size() == 0) {
    if (array.nbytes() < kBytesWorthTheGil) return LazyPill(ReduceOnCpu(runs));
    return LazyPill(WithoutGil([&] { return ReduceOnCpu(runs); }));
  }
  if (runs.size() > kMostRunsOnGpu)
    throw nb::buffer_error("the tensor is scattered over the GPU's memory");
  return LazyPill(OrRaise(WithoutGil([&] { return StartOnGpu(runs, array.device_id(), stream); })));
}

LazyPill Zeros(uint64_t values) {
  return LazyPill(
      Repeat({.count = 1, .zero = 1, .min = 0, .max = 0, .mean = 0, .variance = 0}, values));
}

nb::tuple Fields(LazyPill& lazy) {
  const Pill& pill = lazy.Get();
  return nb::make_tuple(pill.count, pill.nan, pill.neg_inf, pill.negative, pill.zero, pill.positive,
                        pill.pos_inf, pill.min, pill.max, pill.mean, pill.variance);
}

nb::tuple Symptoms(LazyPill& lazy) {
  const Pill& pill = lazy.Get();
  const int kinds =
      (pill.nan > 0 ? 1 : 0) | (pill.neg_inf > 0 ? 2 : 0) | (pill.pos_inf > 0 ? 4 : 0);
  return nb::make_tuple(kinds, std::max({0.0, -pill.min, pill.max}));
}

template <auto kField>
auto Field(LazyPill& lazy) {
  return lazy.Get().*kField;
}

void Define(nb::module_& module) {
  nb::class_<LazyPill>(module, "Pill", "A tensor's health pill. Reading a field waits for its GPU.")
      .def_prop_ro("count", Field<&Pill::count>)
      .def_prop_ro("nan", Field<&Pill::nan>)
      .def_prop_ro("neg_inf", Field<&Pill::neg_inf>)
      .def_prop_ro("negative", Field<&Pill::negative>)
      .def_prop_ro("zero", Field<&Pill::zero>)
      .def_prop_ro("positive", Field<&Pill::positive>)
      .def_prop_ro("pos_inf", Field<&Pill::pos_inf>)
      .def_prop_ro("min", Field<&Pill::min>)
      .def_prop_ro("max", Field<&Pill::max>)
      .def_prop_ro("mean", Field<&Pill::mean>)
      .def_prop_ro("variance", Field<&Pill::variance>)
      .def("__repr__", [](LazyPill& lazy) {
        return nb::str(
                   "Pill(count={}, nan={}, neg_inf={}, negative={}, zero={}, positive={}, "
                   "pos_inf={}, min={}, max={}, mean={}, variance={})")
            .attr("format")(*Fields(lazy));
      });
  module.def("reduce", Reduce);
  module.def("zeros", Zeros);
  module.def("merge", &LazyPill::MergedWith);
  module.def("is_ready", &LazyPill::IsReady);
  module.def("fields", Fields);
  module.def("symptoms", Symptoms);
}

}  // namespace
}  // namespace healthpill::python

NB_MODULE(_native, module) {           // NOLINT
  nanobind::set_leak_warnings(false);  // A daemon thread may hold pills at exit.
  healthpill::python::Define(module);
}
