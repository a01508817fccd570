# The CUDA source as C++, against the headers of this folder in place of the toolkit's.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
pybind11_add_module(_cuda NO_EXTRAS ${PROJECT_SOURCE_DIR}/csrc/cuda/module.cpp ${kernels} fibers.cpp)
target_include_directories(_cuda BEFORE PRIVATE .)
# A GPU faults on a misaligned vector access, so the emulation must too. Fortified longjmp refuses
# to change stacks.
target_compile_options(_cuda PRIVATE
  -O2 -fsanitize=alignment -fsanitize-undefined-trap-on-error -U_FORTIFY_SOURCE)
# nvcc contracts a * b + c into one FMA, and the host compiler does so only if it has the instruction.
target_compile_options(_cuda PRIVATE -march=native)
