// Causes, and the blame among ops that Python has read, as Python sees them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <tuple>
#include <vector>

#include "python/extension/module.h"
#include "python/extension/text.h"
#include "service/recorder/ops/blame.h"

namespace healthpill::python {
namespace {

using recorder::Reading;

// The op, the name, the operands' indices, the reading, and the file with its line and text.
using ResultFields = std::tuple<std::string, nb::str, std::vector<uint32_t>, Reading,
                                std::tuple<nb::str, int64_t, nb::str>>;

std::optional<recorder::Cause> BlameAmong(const std::vector<ResultFields>& results, size_t root) {
  std::deque<recorder::Site> sites;
  recorder::OpGraph graph;
  for (const auto& [op, name, operands, reading, source] : results) {
    const auto& [file, line, text] = source;
    sites.emplace_back().line = {Utf8(file), line, Utf8(text)};
    recorder::Result& result = graph.emplace_back();
    result.number = std::ssize(graph);
    result.site = &sites.back();
    result.name = std::make_shared<std::string>(Utf8(name));
    result.reading = std::make_shared<Reading>(reading);
    if (op.empty()) continue;
    if (operands.empty()) {
      result.kind = Input::Kind::kConstant;
    } else {
      result.function = &recorder::Function::Named(op);
      result.operands.emplace(operands.begin(), operands.end());
    }
  }
  auto cause = recorder::Blame().CauseOf(graph, root, /*is_recorded=*/true, /*is_loss=*/false);
  return cause && !cause->op.empty() ? cause : std::nullopt;
}

}  // namespace

void DefineCauses(nb::module_& module) {
  nb::class_<recorder::Cause>(module, "Cause")
      .def("__init__",
           [](recorder::Cause* self, std::string op, const Reading& output) {
             new (self) recorder::Cause{std::move(op), output};
           })
      .def_rw("op", &recorder::Cause::op)
      .def_rw("is_backward", &recorder::Cause::is_backward);
  module.def("blame", BlameAmong);
}

}  // namespace healthpill::python
