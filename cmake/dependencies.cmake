# Finds what the build needs, and names all that is missing at once, with the command to install it.
macro(note_missing what apt dnf)
  list(APPEND missing "${what}")
  string(APPEND apt_packages " ${apt}")
  string(APPEND dnf_packages " ${dnf}")
endmacro()

# Without pkg-config no library can be looked for, so each is named.
macro(require prefix module apt dnf)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${prefix} IMPORTED_TARGET ${module})
  endif()
  if(NOT PKG_CONFIG_FOUND OR NOT ${prefix}_FOUND)
    note_missing(${module} ${apt} ${dnf})
  endif()
endmacro()

find_program(SF_ANY_CC NAMES cc gcc clang)
if(SF_ANY_CC OR CMAKE_C_COMPILER OR NOT "$ENV{CC}" STREQUAL "")
  enable_language(C)
  find_package(Threads REQUIRED)
else()
  note_missing("a C compiler" "gcc libc6-dev" gcc)
endif()

find_program(SF_CLANG NAMES clang clang-21 clang-20 clang-19 clang-18 clang-17 clang-16 clang-15 clang-14)
if(NOT SF_CLANG)
  note_missing("clang (for the GPU kernels)" clang clang)
endif()

find_package(PkgConfig)
if(NOT PKG_CONFIG_FOUND)
  note_missing("pkg-config (which would look for the rest)" pkg-config pkgconf-pkg-config)
endif()
require(URING liburing liburing-dev liburing-devel)
require(JANSSON jansson libjansson-dev jansson-devel)
require(XXHASH libxxhash libxxhash-dev xxhash-devel)
require(ZSTD libzstd>=1.4 libzstd-dev libzstd-devel)
require(OPENSSL openssl>=3 libssl-dev openssl-devel)
if(SF_TESTS)
  require(CMOCKA cmocka libcmocka-dev libcmocka-devel)
endif()

if(missing)
  list(JOIN missing ", " missing)
  message(FATAL_ERROR "Cannot build stillframe without ${missing}. As root, run one of:\n"
                      "  apt-get install${apt_packages}\n" "  dnf install${dnf_packages}\n")
endif()

pkg_check_modules(RDMA IMPORTED_TARGET librdmacm libibverbs>=1.13)
if(NOT RDMA_FOUND)
  message(WARNING "Building without RDMA. For it, as root, run one of:\n"
                  "  apt-get install librdmacm-dev libibverbs-dev\n" "  dnf install rdma-core-devel\n")
endif()

pkg_check_modules(S3 IMPORTED_TARGET libcurl>=7.62 expat libdeflate)
if(NOT S3_FOUND)
  message(WARNING "Building without s3://. For it, as root, run one of:\n"
                  "  apt-get install libcurl4-openssl-dev libexpat1-dev libdeflate-dev\n"
                  "  dnf install libcurl-devel expat-devel libdeflate-devel\n")
endif()
