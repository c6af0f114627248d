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

file(GLOB sources CONFIGURE_DEPENDS
     src/base/*.c src/device/*.c src/link/*.c src/block/*.c src/volume/*.c src/volume/*/*.c
     src/store/*.c src/tier/*.c src/snapshot/*.c)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(src/base/digest_avx2.c src/base/planes_avx2.c
                              PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")
endif()
set_source_files_properties(src/base/planes.c PROPERTIES COMPILE_OPTIONS -O3)
add_library(core OBJECT ${sources} kernels_ptx.c)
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

file(GLOB run_sources CONFIGURE_DEPENDS src/run/*.c)
add_library(supervisor OBJECT ${run_sources})
target_link_libraries(supervisor PUBLIC core)

file(GLOB exchange_sources CONFIGURE_DEPENDS src/exchange/*.c)
add_library(exchange OBJECT ${exchange_sources})
target_link_libraries(exchange PUBLIC core)

if(RDMA_FOUND)
  set(modules stillframe-rdma)
  add_library(stillframe-rdma MODULE src/link/rdma/verbs.c)
  target_include_directories(stillframe-rdma PRIVATE include src)
  target_link_libraries(stillframe-rdma PRIVATE PkgConfig::RDMA Threads::Threads)
endif()
include(cmake/spdk.cmake)

file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
add_executable(cli ${cli_sources})
set_target_properties(cli PROPERTIES OUTPUT_NAME stillframe)
target_link_libraries(cli PRIVATE exchange supervisor server core)

if(SKBUILD)
  install(TARGETS stillframe cli ${modules} DESTINATION stillframe)
else()
  include(cmake/install.cmake)
  add_executable(codec_driver EXCLUDE_FROM_ALL bench/codec_driver.c)
  target_link_libraries(codec_driver PRIVATE core)
  add_executable(scale_driver EXCLUDE_FROM_ALL bench/scale_driver.c)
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
