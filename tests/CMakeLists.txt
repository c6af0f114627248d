# The linker routes these through support/, which passes them on unless a test injects a fault.
set(wrapped sf_device_get sf_device_in_use io_uring_queue_init io_uring_submit openat mkdir fallocate fdatasync fsync
            renameat2 linkat unlinkat pwrite pread fdopendir sf_engine_open sf_thread_start sf_sleep
            sf_random sf_memory_map ftruncate sf_watchdog_open utimensat sf_cpu_sample_under
            sf_serve_control)
list(TRANSFORM wrapped PREPEND "LINKER:--wrap=")

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(support OBJECT ${support_sources})
target_include_directories(support PUBLIC .)
target_link_libraries(support PUBLIC server core PkgConfig::CMOCKA PkgConfig::XXHASH)
# Fortified calls go to other symbols, past the wrappers.
target_compile_options(core PUBLIC -U_FORTIFY_SOURCE)

add_library(loopback-nic MODULE rigs/loopback_nic.c)
target_include_directories(loopback-nic PRIVATE ../include ../src)
target_compile_definitions(support PRIVATE LOOPBACK_NIC="$<TARGET_FILE:loopback-nic>")

foreach(source rdma/saver.c rigs/rank.c)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE support server core)
  target_link_options(${name} PRIVATE ${wrapped})
endforeach()

set(threaded test_encryption test_keyless test_room_and_stamps test_first_step
             test_tree test_team test_incremental test_volume test_capture test_checkpointer test_io_faults test_remote test_gpudirect
             test_protocol test_fair_queue test_mirror test_raw test_disk test_writers test_watchdog
             test_peers test_memory test_read_ahead test_scale)
# `make check` leaves these campaigns out.
set(slow test_histories test_mirror test_incremental test_io_faults test_kills test_remote test_capture test_damage
         test_shorten)
file(GLOB test_sources CONFIGURE_DEPENDS */test_*.c)
foreach(source ${test_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE support server core)
  target_link_options(${name} PRIVATE ${wrapped})
  add_dependencies(${name} loopback-nic)
  if(source MATCHES "/supervisor/[^/]*$")
    target_link_libraries(${name} PRIVATE supervisor)
  endif()
  if(source MATCHES "/safetensors/[^/]*$")
    target_link_libraries(${name} PRIVATE safetensors)
  endif()
  if(name STREQUAL test_cuda)
    target_link_options(${name} PRIVATE LINKER:--wrap=sf_cuda_driver_load)
  endif()
  if(source MATCHES "/rdma/[^/]*$")
    # tests/rdma runs it in a VM. It exports functions that stand in front of libibverbs'.
    set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON)
    continue()
  endif()
  if(source MATCHES "/s3/[^/]*$")
    # tests/python/s3 runs it beside a server.
    continue()
  endif()
  add_test(NAME ${name} COMMAND ${name})
  if(name IN_LIST threaded)
    set_property(TEST ${name} APPEND PROPERTY LABELS threaded)
  endif()
  if(name IN_LIST slow)
    set_property(TEST ${name} APPEND PROPERTY LABELS slow)
  endif()
endforeach()
# The longest start first, so that none ends alone.
set_tests_properties(test_histories test_mirror test_incremental test_io_faults PROPERTIES COST 100)
