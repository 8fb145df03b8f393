# The host's FFT kernels, once for each precision and size of vector. fft/transform.cpp chooses among them at run time.

function(add_fft_kernels bytes)
  foreach(scalar float double)
    set(name fft_${scalar}_${bytes})
    add_library(${name} OBJECT fft/kernels/kernels.cpp)
    set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
    target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/..)
    target_compile_definitions(${name} PRIVATE SCALAR=${scalar} VECTOR_BYTES=${bytes})
    target_compile_options(${name} PRIVATE ${warnings} ${sanitizers} -ffp-contract=fast -Wno-psabi ${ARGN})
    target_link_libraries(_host PRIVATE ${name})
  endforeach()
endfunction()

add_fft_kernels(16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")  # Haswell, which lacks PREFETCHW, ignores it
  add_fft_kernels(32 -mavx2 -mfma -mprfchw)
  add_fft_kernels(64 -mavx512f -mavx512dq -mfma -mprfchw)
endif()
