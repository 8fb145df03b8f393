cmake_minimum_required(VERSION 3.20)
project(shmem LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
option(SHMEM_WERROR "Treat warnings as errors" OFF)
option(SHMEM_SANITIZE "Build the host module with the address and undefined-behaviour sanitizers" OFF)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(warnings -Wall -Wextra -Wno-unknown-pragmas)  # headers that kernels share have `#pragma unroll`
if(SHMEM_WERROR)
  list(APPEND warnings -Werror)
endif()

function(add_module name)
  nanobind_add_module(${name} NOMINSIZE LTO NB_SUPPRESS_WARNINGS NB_DOMAIN shmem ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/..)
  target_compile_options(${name} PRIVATE ${warnings})
  install(TARGETS ${name} LIBRARY DESTINATION shmem)
endfunction()

file(GLOB host_sources CONFIGURE_DEPENDS engine/*.cpp host/*.cpp fft/*.cpp python/host_*.cpp)
add_module(_host ${host_sources})
# A value must have the same bits whether it falls in the vector part of a loop or in its tail.
set_source_files_properties(python/host_noise.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(_host PRIVATE Python::NumPy Threads::Threads)
if(SHMEM_SANITIZE)
  set(sanitizers -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(_host PRIVATE ${sanitizers})
  target_link_options(_host PRIVATE -fsanitize=address,undefined)
endif()

include(cmake/fft.cmake)
include(cmake/gpu.cmake)
