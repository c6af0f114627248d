# Only the parsers and what they call are compiled. The rest stays undefined, so a target that went on
# to open a directory, a drive or a socket would crash there. A crash at address 0 may also mean that
# a parser has come to call a file which this list lacks.
set(parts
    base/*.c device/region.c block/io.c
    net/address.c net/cipher.c net/key.c net/routes.c net/run_name.c net/wire.c
    volume/audit.c volume/batch.c volume/index.c volume/listing.c volume/record.c volume/volume.c volume/remote/*.c
    volume/runs.c volume/mirror/label.c volume/mirror/layout.c volume/mirror/location.c
    volume/raw/entries.c volume/raw/layout.c volume/raw/locate.c volume/raw/mount.c
    volume/raw/ranges.c volume/raw/table.c
    store/commit.c store/manifest.c store/name.c store/pairing.c store/peers.c store/receipt.c
    store/catalog.c store/tag_record.c store/tags.c
    store/tensor.c safetensors/dtypes.c safetensors/header.c safetensors/input.c
    safetensors/names.c safetensors/pretrained.c
    server/connection.c server/acceptor.c server/handles.c server/metrics.c
    server/rdma.c server/requests.c server/session.c server/slots.c server/tenants.c
    server/transfer.c server/fair_queue.c server/usage.c server/writers.c)
set(src ${PROJECT_SOURCE_DIR}/src)
list(TRANSFORM parts PREPEND ${src}/)
file(GLOB parts CONFIGURE_DEPENDS ${parts})

add_library(parsers STATIC ${parts} fuzz.c memory_volume.c peer.c)
target_include_directories(parsers PUBLIC .. $<TARGET_PROPERTY:core,INCLUDE_DIRECTORIES>)
target_link_libraries(parsers PUBLIC PkgConfig::JANSSON PkgConfig::ZSTD PkgConfig::OPENSSL Threads::Threads m)
target_compile_options(parsers PUBLIC -U_FORTIFY_SOURCE)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(${src}/base/digest_avx2.c ${src}/base/planes_avx2.c
                              PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

set(wrapped sf_now_seconds sf_wall_time_ms sf_sleep sf_random sf_random_secret sf_host_resolve
            sf_overlap sf_raw_open_disk)
list(TRANSFORM wrapped PREPEND "LINKER:--wrap=")
target_link_options(parsers PUBLIC ${wrapped} LINKER:--unresolved-symbols=ignore-all -no-pie -fsanitize=fuzzer)

# The depth of the stack depends on where it lies, and would make two runs differ.
target_compile_options(parsers PUBLIC -fsanitize=fuzzer-no-link -fno-sanitize-coverage=stack-depth)
# So would the order of threads. A digest has no branch worth finding, and is faster unwatched.
set_property(SOURCE ${src}/volume/remote/queue.c ${src}/block/io.c ${src}/base/system.c
                    ${src}/base/digest.c ${src}/base/digest_avx2.c
             APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
set_property(SOURCE ${src}/base/digest.c ${src}/base/digest_avx2.c
             APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=all)

add_custom_target(fuzzers)
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${targets})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE parsers)
  add_dependencies(fuzzers ${name})
endforeach()

# Gives one target parts of its own, and the names that it stands in for.
function(extend name)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "" "PARTS;WRAPS")
  if(own_PARTS)
    list(TRANSFORM own_PARTS PREPEND ${src}/)
    file(GLOB own_PARTS CONFIGURE_DEPENDS ${own_PARTS})
    target_sources(fuzz_${name} PRIVATE ${own_PARTS})
  endif()
  list(TRANSFORM own_WRAPS PREPEND "LINKER:--wrap=")
  target_link_options(fuzz_${name} PRIVATE ${own_WRAPS})
endfunction()

extend(commit PARTS restore/broadcast.c store/lease.c store/policy.c store/retention.c store/state_keys.c)
extend(text PARTS safetensors/convert.c volume/directory/path.c volume/directory/typed.c WRAPS access)
extend(ranks PARTS ranks/messages.c)
extend(safetensors WRAPS open)
extend(raw WRAPS aligned_alloc free)
extend(s3 PARTS volume/s3/*.c volume/s3/module/*.c volume/directory/directory.c volume/directory/typed.c
       WRAPS sf_module_load sf_s3_workers_add sf_s3_account_remember sf_expand_home pipe2 posix_spawnp waitpid)
target_link_libraries(fuzz_s3 PRIVATE PkgConfig::S3)
extend(supervisor
       PARTS shm/image.c shm/ledger.c shm/meeting.c shm/shm.c shm/view.c volume/memory/*.c
             supervisor/machines.c supervisor/peers.c supervisor/rank_entries.c supervisor/signals.c
             supervisor/ring/copies.c supervisor/ring/offer.c supervisor/ring/pins.c
             supervisor/ring/ring.c supervisor/ring/served.c
       WRAPS sf_shm_free_range sf_thread_start pthread_join poll)
extend(tree
       PARTS cli/diff_*.c safetensors/arrange.c safetensors/convert.c safetensors/export*.c
             safetensors/leaves.c safetensors/tiles.c safetensors/wholes.c
       WRAPS sf_tiles_copy)
