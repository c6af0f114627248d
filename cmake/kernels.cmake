# Compiles the GPU kernels to PTX, which any CUDA 12 or 13 driver turns into code for its GPU.
set(kernels ${PROJECT_SOURCE_DIR}/src/device/kernels.cu)
list(TRANSFORM XXHASH_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE xxhash_includes)
# -Os, because the driver's compile time is part of a machine's first snapshot.
add_custom_command(
  OUTPUT kernels_ptx.c
  COMMAND ${SF_CLANG} -x cuda -std=c++17 --cuda-device-only --cuda-gpu-arch=sm_60
          -nocudainc -nocudalib --cuda-path=${PROJECT_BINARY_DIR}/no-toolkit
          -Xclang -target-feature -Xclang +ptx63 -Os -Wall -Wextra $<$<BOOL:${SF_WERROR}>:-Werror>
          -I${PROJECT_SOURCE_DIR}/src ${xxhash_includes} -S ${kernels} -o kernels.ptx
  COMMAND ${CMAKE_COMMAND} -DINPUT=kernels.ptx -DOUTPUT=kernels_ptx.c -DSYMBOL=sf_kernels_ptx
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernels} ${PROJECT_SOURCE_DIR}/src/device/kernel_task.h ${PROJECT_SOURCE_DIR}/src/base/digest.h
          ${PROJECT_SOURCE_DIR}/src/base/finite.h
  COMMAND_EXPAND_LISTS VERBATIM)
