// What the source files of shmem._host share.
#pragma once

#include <nanobind/nanobind.h>

namespace shmem {

void bind_clouds(nanobind::module_& m);
void bind_engine(nanobind::module_& m);
void bind_fft(nanobind::module_& m);
void bind_method(nanobind::module_& m);
void bind_entry(nanobind::module_& m);
void bind_one_sided(nanobind::module_& m);
void bind_noise(nanobind::module_& m);
void bind_owners(nanobind::module_& m);
void bind_strips(nanobind::module_& m);
void bind_process_exit(nanobind::module_& m);

}  // namespace shmem
