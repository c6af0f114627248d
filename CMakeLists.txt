cmake_minimum_required(VERSION 3.18)
file(STRINGS include/stillframe.h version REGEX "define SF_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(stillframe VERSION ${version} LANGUAGES NONE)

option(SF_TESTS "Build the C tests and the example" OFF)
option(SF_FUZZ "Build the fuzzers, which needs clang" OFF)
option(SF_WERROR "Treat warnings as errors" OFF)
set(SF_SANITIZE "" CACHE STRING "A value for -fsanitize, such as address,undefined")

include(cmake/dependencies.cmake)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wvla -Wstrict-prototypes -Wmissing-prototypes
                    $<$<BOOL:${SF_WERROR}>:-Werror>)
if(SF_SANITIZE)
  add_compile_options(-fsanitize=${SF_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SF_SANITIZE})
endif()

include(cmake/kernels.cmake)

set(folders base device net block volume volume/* store shm ranks plan capture restore save save/* checkpointer)
list(TRANSFORM folders REPLACE "(.+)" "src/\\1/*.c")
file(GLOB sources CONFIGURE_DEPENDS ${folders})
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(src/base/digest_avx2.c src/base/planes_avx2.c
                              PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")
endif()
set_source_files_properties(src/base/planes.c PROPERTIES COMPILE_OPTIONS -O3)
# The script is built in, so that it is there wherever the library is.
set(ask_botocore ${PROJECT_SOURCE_DIR}/src/volume/s3/ask_botocore.py)
add_custom_command(
  OUTPUT ask_botocore.c
  COMMAND ${CMAKE_COMMAND} -DINPUT=${ask_botocore} -DOUTPUT=ask_botocore.c -DSYMBOL=sf_ask_botocore
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${ask_botocore} VERBATIM)
add_library(core OBJECT ${sources} kernels_ptx.c ask_botocore.c)
target_include_directories(core PUBLIC include src ${XXHASH_INCLUDE_DIRS})
target_link_libraries(core PUBLIC PkgConfig::URING PkgConfig::JANSSON PkgConfig::ZSTD PkgConfig::OPENSSL
                      Threads::Threads m ${CMAKE_DL_LIBS})

add_library(stillframe SHARED)
target_link_libraries(stillframe PRIVATE core)
target_include_directories(stillframe INTERFACE include)
target_link_options(stillframe PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(stillframe PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

file(GLOB server_sources CONFIGURE_DEPENDS src/server/*.c)
add_library(server OBJECT ${server_sources})
target_link_libraries(server PUBLIC core)

file(GLOB supervisor_sources CONFIGURE_DEPENDS src/supervisor/*.c src/supervisor/ring/*.c)
add_library(supervisor OBJECT ${supervisor_sources})
target_link_libraries(supervisor PUBLIC core)

file(GLOB safetensors_sources CONFIGURE_DEPENDS src/safetensors/*.c)
add_library(safetensors OBJECT ${safetensors_sources})
target_link_libraries(safetensors PUBLIC core)

if(RDMA_FOUND)
  set(modules stillframe-rdma)
  add_library(stillframe-rdma MODULE src/net/rdma/verbs.c)
  target_include_directories(stillframe-rdma PRIVATE include src)
  target_link_libraries(stillframe-rdma PRIVATE PkgConfig::RDMA Threads::Threads)
endif()
if(S3_FOUND)
  list(APPEND modules stillframe-s3)
  add_library(stillframe-s3 MODULE src/volume/s3/module/http.c src/volume/s3/module/xml.c)
  target_include_directories(stillframe-s3 PRIVATE include src)
  target_link_libraries(stillframe-s3 PRIVATE PkgConfig::S3)
endif()
include(cmake/spdk.cmake)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(cli ${cli_sources})
set_target_properties(cli PROPERTIES OUTPUT_NAME stillframe)
target_link_libraries(cli PRIVATE safetensors supervisor server core)

if(SKBUILD)
  install(TARGETS stillframe cli ${modules} DESTINATION stillframe)
  install(FILES include/stillframe.h DESTINATION stillframe)
else()
  include(cmake/install.cmake)
  add_executable(codec_driver EXCLUDE_FROM_ALL bench/scenarios/codec_driver.c)
  target_link_libraries(codec_driver PRIVATE core)
  add_library(floor_driver MODULE EXCLUDE_FROM_ALL bench/savers/floor_driver.c)
  target_link_libraries(floor_driver PRIVATE core)
  set_target_properties(floor_driver PROPERTIES PREFIX "" SUFFIX "")
  add_executable(scale_driver EXCLUDE_FROM_ALL bench/scenarios/scale_driver.c)
  target_link_libraries(scale_driver PRIVATE stillframe Threads::Threads)
endif()

if(SF_TESTS)
  add_executable(example examples/train.c)
  target_link_libraries(example PRIVATE stillframe)
  enable_testing()
  add_subdirectory(tests)
endif()
if(SF_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
