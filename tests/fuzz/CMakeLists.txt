# Only the parsers and what they call are compiled. The rest stays undefined, so a target that went on
# to open a directory, a drive or a socket would crash there. A crash at address 0 may also mean that
# a parser has come to call a file which this list lacks.
set(parts
    base/*.c device/region.c block/io.c
    net/address.c net/cipher.c net/key.c net/routes.c net/run_name.c net/wire.c
    volume/audit.c volume/index.c volume/listing.c volume/record.c volume/volume.c volume/remote/*.c
    volume/runs.c volume/mirror/label.c volume/mirror/layout.c volume/mirror/location.c
    volume/raw/entries.c volume/raw/layout.c volume/raw/locate.c volume/raw/mount.c
    volume/raw/ranges.c volume/raw/table.c
    store/commit.c store/manifest.c store/name.c store/pairing.c store/peers.c store/receipt.c
    store/tag_record.c
    store/tensor.c safetensors/dtypes.c safetensors/header.c safetensors/input.c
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

set(wrapped sf_now_seconds sf_sleep sf_random sf_random_secret sf_host_resolve sf_raw_open_disk)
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
target_link_options(fuzz_safetensors PRIVATE LINKER:--wrap=open)
target_link_options(fuzz_raw PRIVATE LINKER:--wrap=aligned_alloc,--wrap=free)
