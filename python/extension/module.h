// The parts of healthpill._native, each in the file of its name. _native.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

namespace healthpill::python {

namespace nb = nanobind;

void DefinePills(nb::module_& module);
void DefinePromises(nb::module_& module);
void DefineReadings(nb::module_& module);
void DefineRows(nb::module_& module);
void DefineCauses(nb::module_& module);
void DefineRecorder(nb::module_& module);
void DefineSaving(nanobind::module_& module);
void DefineTorch(nb::module_& module);
void DefineTermination(nb::module_& module);

}  // namespace healthpill::python
