# The SPDK module, with SPDK and DPDK inside it. It is built only where pkg-config finds them.
set(spdk_release 26.05)
pkg_check_modules(SPDK QUIET spdk_bdev_nvme spdk_bdev_aio spdk_env_dpdk)
pkg_check_modules(SPDK_SYSTEM QUIET spdk_syslibs)
pkg_check_modules(DPDK QUIET libdpdk)
if(NOT SPDK_FOUND OR NOT SPDK_SYSTEM_FOUND OR NOT DPDK_FOUND)
  message(STATUS "Building without SPDK, which pkg-config does not find. See docs/guides/spdk.md")
  return()
endif()

# The module declares a few things that SPDK leaves out of its headers, and changes between releases.
find_file(SPDK_VERSION_HEADER spdk/version.h HINTS ${SPDK_INCLUDE_DIRS} REQUIRED)
file(READ ${SPDK_VERSION_HEADER} header)
string(REGEX MATCH "define SPDK_VERSION_MAJOR[ \t]+([0-9]+).*define SPDK_VERSION_MINOR[ \t]+([0-9]+)"
       match "${header}")
if(NOT "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}" VERSION_EQUAL spdk_release)
  message(STATUS "Building without SPDK: found ${CMAKE_MATCH_1}.${CMAKE_MATCH_2}, need ${spdk_release}")
  return()
endif()

# Drivers register themselves from constructors, so archives are linked whole. They are named here
# because pkg-config adds every driver that SPDK was built with, and each would start and take memory.
set(archives bdev_nvme bdev_aio bdev nvme accel sock keyring dma notify thread trace rpc jsonrpc json
             env_dpdk util log)
list(TRANSFORM archives PREPEND spdk_)
set(optional ${SPDK_LIBRARIES})
list(FILTER optional INCLUDE REGEX "^(rte_|spdk_(rdma_|mlx5|vfio_user))")
list(APPEND archives ${optional})
list(REMOVE_DUPLICATES archives)
list(TRANSFORM archives REPLACE "(.+)" "-l:lib\\1.a")

file(GLOB spdk_sources CONFIGURE_DEPENDS src/block/spdk/*.c)
add_library(stillframe-spdk MODULE ${spdk_sources} src/base/error.c src/base/system.c)
target_include_directories(stillframe-spdk PRIVATE include src)
target_include_directories(stillframe-spdk SYSTEM PRIVATE ${SPDK_INCLUDE_DIRS} ${DPDK_INCLUDE_DIRS})
target_link_directories(stillframe-spdk PRIVATE ${SPDK_LIBRARY_DIRS} ${DPDK_LIBRARY_DIRS}
                        ${SPDK_SYSTEM_STATIC_LIBRARY_DIRS})
target_link_libraries(stillframe-spdk PRIVATE -Wl,--whole-archive ${archives} -Wl,--no-whole-archive
                      -Wl,--as-needed ${SPDK_SYSTEM_STATIC_LIBRARIES} aio Threads::Threads)
set(exports ${PROJECT_SOURCE_DIR}/src/block/spdk/exports.map)
# See src/block/spdk/environment.c for what is wrapped.
target_link_options(stillframe-spdk PRIVATE LINKER:--version-script=${exports}
                    LINKER:--wrap=sigaction LINKER:--wrap=rte_eal_cleanup)
if(NOT SF_SANITIZE)
  target_link_options(stillframe-spdk PRIVATE LINKER:--no-undefined)
endif()
set_target_properties(stillframe-spdk PROPERTIES LINK_DEPENDS ${exports} SKIP_BUILD_RPATH ON)
list(APPEND modules stillframe-spdk)
