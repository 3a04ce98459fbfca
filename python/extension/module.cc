// healthpill._native: all that is done for each tensor. _native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <utility>
#include <vector>

#include "python/extension/gil.h"
#include "python/extension/read.h"
#include "python/extension/record.h"
#include "python/extension/termination.h"
#include "python/extension/triage.h"
#include "python/extension/wire.h"

namespace healthpill::python {
namespace {

namespace nb = nanobind;

struct CaptureError : std::runtime_error {
  using runtime_error::runtime_error;
};

template <class T>
T OrRaise(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  const std::string message(result.status().message());
  if (absl::IsInvalidArgument(result.status())) throw nb::value_error(message.c_str());
  if (absl::IsOutOfRange(result.status())) throw nb::buffer_error(message.c_str());
  if (absl::IsFailedPrecondition(result.status())) throw CaptureError(message);
  throw std::runtime_error(message);
}

// A path, or a name made from one, may hold bytes that are no text.
std::string Utf8(const nb::str& text) {
  if (std::string valid; nb::try_cast(text, valid)) return valid;
  const nb::bytes escaped(text.attr("encode")("utf-8", "backslashreplace"));
  return {escaped.c_str(), escaped.size()};
}

// Work that a framework's own ops are doing.
class FrameworkJob : public Job {
 public:
  FrameworkJob(nb::callable is_done, nb::callable result)
      : is_done_(std::move(is_done)), result_(std::move(result)) {}

  bool IsDone() override {
    try {
      return pill_ || nb::cast<bool>(is_done_());
    } catch (const nb::python_error&) {
      return true;  // Await will say why.
    }
  }

  absl::StatusOr<Pill> Await(size_t /*tensor*/) override {
    try {
      if (!pill_) pill_ = nb::cast<const LazyPill&>(result_()).known();
      return *pill_;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return absl::InternalError(Utf8(nb::str(error.value())));
    }
  }

 private:
  nb::callable is_done_;
  nb::callable result_;
  std::optional<Pill> pill_;
};

LazyPill MakePill(uint64_t nan, uint64_t neg_inf, uint64_t negative, uint64_t zero,
                  uint64_t positive, uint64_t pos_inf, double min, double max, double mean,
                  double variance) {
  Pill pill{0, nan, neg_inf, negative, zero, positive, pos_inf};
  pill.count = pill.finite() + pill.nonfinite();
  if (pill.finite() > 0) {
    pill.min = min;
    pill.max = max;
    pill.mean = mean;
    pill.variance = variance;
  }
  return LazyPill(pill);
}

template <auto kField>
auto Field(const LazyPill& lazy) {
  return OrRaise(lazy.Await()).*kField;
}

void DefinePills(nb::module_& module) {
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
      .def("__repr__", [](const LazyPill& lazy) {
        const Pill pill = OrRaise(lazy.Await());
        return nb::str(
                   "Pill(count={}, nan={}, neg_inf={}, negative={}, zero={}, positive={}, "
                   "pos_inf={}, min={}, max={}, mean={}, variance={})")
            .format(pill.count, pill.nan, pill.neg_inf, pill.negative, pill.zero, pill.positive,
                    pill.pos_inf, pill.min, pill.max, pill.mean, pill.variance);
      });
  module.def("make_pill", MakePill);
  module.def("lazy_pill", [](nb::callable is_done, nb::callable result) {
    return LazyPill(std::make_shared<FrameworkJob>(std::move(is_done), std::move(result)), 0);
  });
  module.def("merge", &LazyPill::MergedWith);
  module.def("is_ready", &LazyPill::IsReady);
}

void SetShape(Reading& reading, const std::vector<int64_t>& shape) {
  reading.shape.assign(shape.begin(), shape.end());
}

auto StreamsFrom(const nb::callable& stream_of) {
  return [&stream_of](int device) { return nb::cast<uintptr_t>(stream_of(device)); };
}

std::vector<Array> ArraysIn(const nb::list& exported) {
  std::vector<Array> arrays(exported.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (!exported[i].is_none()) nb::try_cast(exported[i], arrays[i]);
  }
  return arrays;
}

std::vector<std::optional<Reading>> Examine(const nb::list& exported, const nb::callable& stream_of,
                                            const Reading* gate, Kinds usual) {
  ReadOptions options{.finds_rows = true};
  if (gate != nullptr && gate->pill && gate->pill->sole_part() != nullptr) {
    options.condition = {*gate->pill->sole_part(), usual};
  }
  return ReadAll(ArraysIn(exported), StreamsFrom(stream_of), options);
}

// Nothing while a device owes the pill.
std::optional<Kinds> KindsOf(const Reading& reading) {
  if (!reading.pill) return 0;
  if (!reading.pill->IsReady()) return std::nullopt;
  return KindsIn(reading.pill->Await().value_or(Pill{}));
}

std::vector<uint32_t> RowsOf(const Reading& reading) {
  const LazyPill::Owed* owed = reading.pill ? reading.pill->sole_part() : nullptr;
  const BadRows rows = owed != nullptr && owed->job->Await(owed->tensor).ok()
                           ? owed->job->RowsOf(owed->tensor)
                           : reading.bad_rows;
  return {rows.indices.begin(), rows.indices.begin() + rows.count};
}

void DefineReadings(nb::module_& module) {
  nb::class_<Reading>(module, "Reading")
      .def(
          "__init__",
          [](Reading* self, std::optional<LazyPill> pill, std::string dtype,
             const std::vector<int64_t>& shape, std::string device) {
            SetShape(*new (self) Reading{std::move(pill), std::move(dtype), {}, std::move(device)},
                     shape);
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def_prop_rw(
          "pill", [](const Reading& reading) { return reading.pill; },
          [](Reading& reading, const LazyPill& pill) { reading.pill = pill; })
      .def_prop_rw(
          "shape",
          [](const Reading& reading) {
            return std::vector(reading.shape.begin(), reading.shape.end());
          },
          SetShape)
      .def_prop_ro("kinds", KindsOf)
      .def_prop_ro("rows", RowsOf)
      .def_rw("dtype", &Reading::dtype)
      .def_rw("device", &Reading::device)
      .def_rw("shard", &Reading::shard, nb::for_setter(nb::arg("shard").none()));
  module.def("read", [](const Array& array, std::string_view dtype, const nb::callable& stream_of) {
    return OrRaise(Read(array, dtype, StreamsFrom(stream_of)));
  });
  module.def("read_all", [](const nb::list& exported, const nb::callable& stream_of) {
    return ReadAll(ArraysIn(exported), StreamsFrom(stream_of), {});
  });
  module.def("examine", Examine, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  nb::exception<CaptureError>(module, "CaptureError", PyExc_RuntimeError);  // NOLINT
}

void MakeRecord(Record* self, const nb::str& name, int role, nb::handle reading,
                const LazyPill* scale) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  using Content = decltype(Record::reading);
  new (self) Record{
      .name = Utf8(name),
      .role = static_cast<Role>(role),
      .wall_time_us = std::chrono::duration_cast<std::chrono::microseconds>(now).count(),
      .reading = nb::isinstance<nb::str>(reading) ? Content(Utf8(nb::borrow<nb::str>(reading)))
                                                  : Content(nb::cast<const Reading&>(reading)),
      .scale = scale != nullptr ? std::make_unique<LazyPill>(*scale) : nullptr};
}

std::optional<nb::dict> DivergenceFields(const LossTrend& trend) {
  if (!trend.divergence) return std::nullopt;
  nb::dict fields;
  fields["loss"] = trend.loss;
  fields["first_step"] = trend.divergence->first_step;
  fields["found_step"] = trend.divergence->found_step;
  fields["earlier_level"] = trend.divergence->earlier_level;
  fields["level"] = trend.divergence->level;
  fields["recovery_level"] = trend.divergence->recovery_level;
  fields["last_step"] = trend.divergence->last_step.value_or(0);
  fields["has_ended"] = trend.divergence->last_step.has_value();
  return fields;
}

void DefineRecords(nb::module_& module) {
  using Records = std::vector<Record*>;
  nb::class_<Record>(module, "Record")
      .def("__init__", MakeRecord, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_ro("name", &Record::name)
      .def_prop_ro("role", [](const Record& record) { return static_cast<int>(record.role); })
      .def_prop_ro("known_kinds", &Record::KnownKinds);
  module.def("are_ready", [](const Records& records) {
    return std::all_of(records.rbegin(), records.rend(), std::mem_fn(&Record::IsReady));
  });
  nb::class_<Triage>(module, "Triage")
      .def(nb::init())
      .def("judge",
           [](Triage& triage, int64_t step, const Records& records) {
             Urgency urgency = Urgency::kHealthy;
             for (Record* record : records) {
               record->Settle();
               urgency = std::max(urgency, triage.Judge(step, *record));
             }
             return static_cast<int>(urgency);
           })
      .def("end_step", &Triage::EndStep);
  nb::class_<LossTrend>(module, "LossTrend")
      .def_ro("is_suspect", &LossTrend::is_suspect)
      .def_ro("rising_since", &LossTrend::rising_since)
      .def_prop_ro("divergence", DivergenceFields);
  module.def("encode_step", [](int64_t number, int64_t first_order, int outcome,
                               const Records& records) {
    // A few records take less time than it may take to get the GIL back.
    constexpr size_t kRecordsWorthTheGil = 256;
    const auto encode = [&] { return EncodeStep(number, first_order, outcome, records); };
    const std::string bytes = records.size() < kRecordsWorthTheGil ? encode() : WithoutGil(encode);
    return nb::bytes(bytes.data(), bytes.size());
  });
}

}  // namespace
}  // namespace healthpill::python

NB_MODULE(_native, module) {           // NOLINT
  nanobind::set_leak_warnings(false);  // A daemon thread may hold pills at exit.
  healthpill::python::DefinePills(module);
  healthpill::python::DefineReadings(module);
  healthpill::python::DefineRecords(module);
  module.def("intercept_sigterm", healthpill::python::InterceptSigterm);
  module.def("pass_on_sigterm", healthpill::python::PassOnSigterm);
  module.def("is_holding_sigterm", healthpill::python::IsHoldingSigterm);
}
