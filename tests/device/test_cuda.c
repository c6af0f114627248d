/* The real device on a stand-in driver, which holds it to cuda.h's rules for threads and graphs. */
#include "base/system.h"
#include "device/cuda_driver.h"
#include "device/device.h"
#include "support/fixture.h"
#include "support/wrap.h"

#include <stdatomic.h>

enum { GPUS = 2, CONTEXT_DEPTH = 4, CUDA_INVALID_CONTEXT = 201 };

/* The address of each stands for its context, and for its streams. */
static char gpus[GPUS];
static _Thread_local void *contexts[CONTEXT_DEPTH];
static _Thread_local int depth, capture_mode;
static atomic_bool blocking_stream_records, graph_invalidated;

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter): the table sets the types */

static int init(unsigned flags)
{
    return 0;
}

static int no_words(int result, const char **text)
{
    return CUDA_INVALID_VALUE;
}

static int get_device(int *handle, int ordinal)
{
    *handle = ordinal;
    return 0;
}

static int no_name(char *text, int size, int handle)
{
    return CUDA_INVALID_VALUE;
}

static int no_version(int *version)
{
    return CUDA_INVALID_VALUE;
}

static int retain_context(void **context, int handle)
{
    *context = &gpus[handle];
    return 0;
}

static int push_context(void *context)
{
    contexts[++depth] = context;
    return 0;
}

static int pop_context(void **context)
{
    *context = contexts[depth--];
    return 0;
}

static int exchange_mode(int *mode)
{
    int before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return 0;
}

static int create_stream(void **stream, unsigned flags)
{
    *stream = contexts[depth];
    return *stream ? 0 : CUDA_INVALID_CONTEXT;
}

static int is_capturing(void *stream, int *status)
{
    *status = 0;
    return !stream && blocking_stream_records ? CUDA_CAPTURE_IMPLICIT : 0;
}

static int use_stream(void *stream)
{
    if (blocking_stream_records && (!stream || capture_mode != CUDA_CAPTURE_MODE_RELAXED))
        graph_invalidated = true;
    return contexts[depth] && (!stream || stream == contexts[depth]) ? 0 : CUDA_INVALID_CONTEXT;
}
/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */

/* NOLINTNEXTLINE(bugprone-reserved-identifier): the linker's name */
WRAP(sf_status, sf_cuda_driver_load, struct sf_cuda_driver *driver)
{
    *driver = (struct sf_cuda_driver){.cuInit = init,
                                      .cuGetErrorString = no_words,
                                      .cuDeviceGet = get_device,
                                      .cuDeviceGetName = no_name,
                                      .cuDeviceGetPCIBusId = no_name,
                                      .cuDriverGetVersion = no_version,
                                      .cuDevicePrimaryCtxRetain = retain_context,
                                      .cuCtxPushCurrent = push_context,
                                      .cuCtxPopCurrent = pop_context,
                                      .cuThreadExchangeStreamCaptureMode = exchange_mode,
                                      .cuStreamCreate = create_stream,
                                      .cuStreamIsCapturing = is_capturing,
                                      .cuStreamQuery = use_stream,
                                      .cuStreamSynchronize = use_stream};
    return SF_OK;
}

/* Returns its argument if all went well, and the thread is as it was. */
static void *use_second_gpu(void *success)
{
    struct sf_device *device;
    int depth_before = depth;
    bool worked = sf_device_get(1, &device) == SF_OK && device->ops->await_copies(device) == SF_OK;
    return worked && depth == depth_before && capture_mode == 0 ? success : NULL;
}

TEST(any_thread_may_call_whatever_its_context_and_harms_no_graph)
{
    pthread_t thread;
    void *result;
    blocking_stream_records = true;
    OK(sf_thread_start(&thread, "errand", use_second_gpu, gpus));
    REQUIRE(pthread_join(thread, &result) == 0 && result);
    push_context(&gpus[0]);
    REQUIRE(use_second_gpu(gpus) && !graph_invalidated);
    pop_context(&result);
}

TEST(the_default_stream_is_left_alone_while_a_stream_that_waits_for_it_records)
{
    struct sf_device *device;
    OK(sf_device_get(0, &device));
    blocking_stream_records = false;
    OK(sf_check_not_recording(device, NULL));
    blocking_stream_records = true;
    FAILS(sf_check_not_recording(device, NULL), SF_INVALID, "graph is being captured");
    REQUIRE(!graph_invalidated);
}

MAIN(ENTRY(any_thread_may_call_whatever_its_context_and_harms_no_graph),
     ENTRY(the_default_stream_is_left_alone_while_a_stream_that_waits_for_it_records))
